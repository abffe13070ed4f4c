"""Momentum under which the energy never rises."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from energy_models.core.backtracking import Backtracking, largest_step
from energy_models.core.compilation import as_argument
from energy_models.core.problem import Point, Problem
from energy_models.core.result import Status
from energy_models.core.rules import Step
from energy_models.core.skipping import if_any
from energy_models.core.validation import require_positive_number

_CREEP = 1 / 2000  # once a limit is known, a faster growth would soon cost the momentum


class _Memory(NamedTuple):
    size: Float[Array, "*groups"]
    plain: PyTree
    """Where the last step would have led without momentum."""
    streak: Int[Array, "*groups"]
    limit_met: Bool[Array, "*groups"]


@dataclass(frozen=True, eq=False)
class Accelerated:
    """A step rule with Nesterov's momentum, under which the energy never rises. After k successes in a row,

        y' = x − α ∂E/∂g,    x' = y' + k / (k + 1) · (y' − y)

    If x' would not lower the energy, the momentum is dropped and `Backtracking` takes the step, from
    α/2. α doubles until the first such failure, and creeps up afterwards. A successful step costs one
    evaluation, which the next step reuses.

    Under a layer norm without `decay`, a momentum step keeps each token's mean and spread, which leaves g
    as it is. A plain descent lets x grow, and so slows down as if its step were shrinking.

    Args:
        initial: The first size to try.
        max_step: The largest size, as in `Backtracking`.
    """

    initial: Float[ArrayLike, ""] = 1.0
    _: KW_ONLY
    max_step: Float[ArrayLike, ""] = 1e8
    promises_descent = True
    looks_ahead = True

    def __post_init__(self) -> None:
        require_positive_number("Accelerated's initial step", self.initial)
        require_positive_number("Accelerated's max_step", self.max_step)
        vars(self).update(initial=as_argument(self.initial))

    def init(self, problem: Problem, x: PyTree) -> _Memory:
        zeros = jnp.zeros(problem.examples.shape, jnp.int32)
        return _Memory(jnp.full(zeros.shape, self.initial, problem.dtype), x, zeros, zeros > 0)

    def step(self, problem: Problem, point: Point, carry: _Memory, t: Array, key: PRNGKeyArray | None) -> Step:
        examples, size = problem.examples, jnp.minimum(carry.size, largest_step(problem, self.max_step))

        def level(x: PyTree) -> PyTree:
            return problem.keep_clamped(x if problem.decay else problem.activation.rescale(x, point.x), point.x)

        def extrapolate(new: Array, old: Array) -> Array:
            return (new + examples.spread(carry.streak / (carry.streak + 1), new) * (new - old)).astype(new.dtype)

        plain = level(problem.move(point, size))
        proposal = problem.at(level(jax.tree.map(extrapolate, plain, carry.plain)))
        fell = (proposal.energy < point.energy) & jnp.isfinite(proposal.energy) & examples.finite(proposal.x)
        # The loop shows a stopped example no slope, and it must not call its whole batch to a search.
        failed = ~fell & ~(examples.largest(point.gradient) == 0)

        def search() -> tuple[Point, Array, Array, Array]:
            slope = examples.select(failed, point.gradient, jax.tree.map(jnp.zeros_like, point.gradient))
            step = Backtracking(max_step=self.max_step).step(problem, point._replace(gradient=slope), size / 2, t, key)
            found = problem.at(step.x)
            # The value that the search accepted, with the derivative of this evaluation.
            energy = jnp.asarray(step.energy) + (found.energy - jax.lax.stop_gradient(found.energy))
            return found._replace(energy=energy), jnp.asarray(step.size), jnp.int32(step.status), step.evaluations + 1  # type: ignore[return-value]

        at_rest = (point, jnp.zeros_like(size), jnp.full_like(carry.streak, Status.CONVERGED), 0 * carry.streak)
        found, found_size, status, evaluations = if_any(failed, search, at_rest)

        reached, size = problem._choose(fell, proposal, found), jnp.where(fell, size, found_size)
        growth = jnp.where(fell & ~carry.limit_met, 2, 1 + _CREEP * carry.streak).astype(size.dtype)
        memory = _Memory(
            size=growth * size,
            plain=examples.select(fell, plain, reached.x),
            streak=jnp.where(fell, carry.streak + 1, 1),
            limit_met=carry.limit_met | ~fell,
        )
        status = jnp.where(fell, Status.STEP_LIMIT, status)
        return Step(reached.x, size, memory, status, evaluations=1 + jnp.where(failed, evaluations, 0), point=reached)
