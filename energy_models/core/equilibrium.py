"""Implicit gradients: the derivative of a state at rest, from the condition that holds it there.

If F(x, θ) = 0 at rest, then dx = −(∂F/∂x)⁻¹ ∂F/∂θ dθ, which costs one matrix-free linear solve.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg, gmres
from jaxtyping import Array, Bool, PyTree

from energy_models.core.problem import Problem
from energy_models.core.result import Descent, Status
from energy_models.core.validation import concrete

_KRYLOV_VECTORS, _MAX_PRODUCTS = 40, 2000

Linear = Callable[[PyTree], PyTree]


class NotConverged(RuntimeError):
    """An implicit gradient was asked of a state that is not at rest."""


def with_implicit_gradient(problem: Problem, x0: PyTree, run: Descent, tol: Any) -> Descent:
    """A run that is a constant, with its end made differentiable in `x0` and in all that the energy uses."""
    end = run.state
    zeros = jax.tree.map(jnp.subtract, end, end)  # unlike zeros_like, batched under vmap, which custom_root needs
    short = (run.status == Status.CONVERGED) & ~(jax.lax.stop_gradient(problem.residual(problem.at(end))) <= tol)
    status = jnp.where(short, Status.STALLED, run.status).astype(run.status.dtype)

    def free(v: PyTree) -> PyTree:
        # Without decay, nothing holds the length or the mean of a normalised token: only its g is at rest.
        return problem.keep_clamped(v if problem.decay else problem.activation.tangent(end, v), zeros)

    def state(shift: PyTree) -> PyTree:
        return problem.keep_clamped(jax.tree.map(jnp.add, end, free(shift)), x0)

    def force(shift: PyTree) -> PyTree:
        if problem.decay:
            return problem.at(state(shift)).gradient
        return free(jax.grad(lambda x: problem.energy(x).sum())(state(shift)))

    def tangent_solve(linear: Linear, b: PyTree) -> PyTree:
        def solve(matvec: Linear, b: PyTree) -> PyTree:
            return _solve(problem, matvec, b, status == Status.CONVERGED)

        return jax.lax.custom_linear_solve(linear, b, solve, solve)

    shift = jax.lax.custom_root(force, zeros, lambda _, zeros: zeros, tangent_solve)
    last = problem.at(state(shift), gradient=False)
    # x is left unprojected: a cotangent on its length, which has no limit, leaves the system unsolved, and so NaN.
    x = problem.keep_clamped(jax.tree.map(jnp.add, end, shift), x0)
    after_stop = jnp.arange(run.energy.shape[-1]) >= run.steps_taken[..., None]

    def curve(values: Array, final: Array) -> Array:
        return values + jnp.where(after_stop, (final - jax.lax.stop_gradient(final))[..., None], 0)

    energy, terms = jax.tree.map(curve, (run.energy, run.terms), (last.energy, last.terms))
    return dataclasses.replace(run, state=x, activation=last.g, energy=energy, terms=terms, status=status)


def require_rest(run: Descent) -> Descent:
    """Raise `NotConverged` if the run is being differentiated, and is known not to have converged."""
    status = concrete(run.status)
    differentiated = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(run.state))
    if differentiated and status is not None and (status != Status.CONVERGED).any():
        reasons = ", ".join(Status(value).name for value in np.unique(status) if value != Status.CONVERGED)
        raise NotConverged(
            f"an implicit gradient needs a state at rest, but the descent ended with {reasons}. Try more steps, "
            "step=em.Accelerated(), a larger tol or float64, or differentiate the steps with implicit=False."
        )
    return run


def _solve(problem: Problem, matvec: Linear, b: PyTree, at_rest: Bool[Array, "*groups"]) -> PyTree:
    """A⁻¹ b; NaN for an example that is not at rest, or whose system has no solution."""
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(b))

    def norm(tree: PyTree) -> Array:
        return jnp.sqrt(problem.examples.sum(jax.tree.map(jnp.square, tree)))

    if problem.decay:
        restarts = _MAX_PRODUCTS // _KRYLOV_VECTORS
        x, _ = gmres(matvec, b, tol=eps**0.75, restart=_KRYLOV_VECTORS, maxiter=restarts, solve_method="incremental")
    else:  # a Hessian, so symmetric
        x, _ = cg(matvec, b, tol=eps**0.75, maxiter=_MAX_PRODUCTS)
    solved = norm(jax.tree.map(jnp.subtract, matvec(x), b)) <= eps**0.4 * jnp.linalg.norm(norm(b).ravel())
    return problem.examples.select(at_rest & solved, x, jax.tree.map(lambda a: jnp.full_like(a, jnp.nan), x))
