"""A line search under which the energy never rises."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from energy_models.core.activations import widen
from energy_models.core.compilation import as_argument
from energy_models.core.problem import Point, Problem
from energy_models.core.recomputing import keep
from energy_models.core.result import Status
from energy_models.core.rules import Step
from energy_models.core.validation import require_positive_number

_GROWTH, _SHRINKAGE = 2.0, 0.25
_REQUIRED_SHARE = 0.1  # of the fall that the gradient predicts
_STALL_MARGIN = 64  # a missed fall this many times the rounding noise is no accident


class _Search(NamedTuple):
    size: Float[Array, "*groups"]
    energy: Float[Array, "*groups"]
    found: Bool[Array, "*groups"]
    searching: Bool[Array, "*groups"]
    from_top: Bool[Array, "*groups"]
    missed_fall: Float[Array, "*groups"]
    trials: Int[Array, "*groups"]


@dataclass(frozen=True, eq=False)
class Backtracking:
    """A step rule under which the energy never rises, whatever `initial` is.

    For each example it takes the first size α, quartering after each failure, for which

        ΔE < 0    and    ΔE ≤ 0.1 · min(0, ⟨∂E/∂g, Δg⟩)

    and starts the next step at 2α. The test uses Δg because under layer norm ∂E/∂g never vanishes.
    When no size up to `max_step` helps, the state stays and the descent ends: converged if the fall
    on offer is lost in rounding, stalled otherwise. Step sizes are constants to `jax.grad`.

    Args:
        initial: The first size to try.
        max_step: The largest size. Under a norm the sizes would otherwise double until x overflows.
            With `decay` the largest is also at most 1, the step that sets x to its input.
    """

    initial: Float[ArrayLike, ""] = 1.0
    _: KW_ONLY
    max_step: Float[ArrayLike, ""] = 1e8
    promises_descent = True

    def __post_init__(self) -> None:
        require_positive_number("Backtracking's initial step", self.initial)
        require_positive_number("Backtracking's max_step", self.max_step)
        vars(self).update(initial=as_argument(self.initial))

    def init(self, problem: Problem, x: PyTree) -> Float[Array, "*groups"]:
        return jnp.full(problem.examples.shape, self.initial, problem.dtype)

    def step(self, problem: Problem, point: Point, carry: Array, t: Array, key: PRNGKeyArray | None) -> Step:
        top = largest_step(problem, self.max_step)
        usable = problem.examples.finite(point.gradient)
        search = _search(problem, *jax.lax.stop_gradient((point, jnp.minimum(carry, top), top, usable)))
        stalled = ~usable | (search.missed_fall > _STALL_MARGIN * problem.rounding * point.magnitude)
        status = jnp.where(search.found, Status.STEP_LIMIT, jnp.where(stalled, Status.STALLED, Status.CONVERGED))
        size, status, energy = keep((jnp.where(search.found, search.size, 0), status, search.energy))
        following = jnp.where(size > 0, _GROWTH * size, top)
        return Step(problem.move(point, size), size, following, status, energy, search.trials)


def largest_step(problem: Problem, max_step: Float[ArrayLike, ""]) -> Float[Array, ""]:
    """With `decay`, a step of 1 already sets x to its input."""
    return jnp.minimum(max_step, 1.0 if problem.decay else jnp.inf).astype(problem.dtype)


def _search(problem: Problem, point: Point, first: Array, top: Array, usable: Array) -> _Search:
    """Shrink from `first` and, if that fails, once more from `top`: `first` may be too small to tell."""
    examples = problem.examples
    invisible = jnp.finfo(problem.dtype).eps * point.magnitude

    def attempt(search: _Search) -> _Search:
        x = problem.move(point, search.size)
        energy = jax.lax.stop_gradient(problem.energy(x))
        g = jax.lax.stop_gradient(problem.activation(x))
        slope = examples.sum(jax.tree.map(lambda d, a, b: d * (widen(a) - b), point.gradient, g, point.g))
        change, predicted = energy - point.energy, jnp.abs(slope)

        helps = change < 0
        if problem.decay:  # a saturated unit has to cross level ground before its g responds
            helps |= examples.largest(jax.tree.map(jnp.subtract, x, point.x)) > 0
        finite = jnp.isfinite(energy) & examples.finite(x)
        found = finite & helps & (change <= _REQUIRED_SHARE * jnp.minimum(slope, 0))

        # The depth of the parabola through this trial: what some smaller step should gain.
        depth = predicted * predicted / (4 * (jnp.abs(change) + predicted))
        exhausted = (finite & (predicted <= invisible)) | ~(search.size * _SHRINKAGE > 0)
        restart = exhausted & ~search.from_top
        tried = _Search(
            size=jnp.where(found, search.size, jnp.where(restart, top, search.size * _SHRINKAGE)),
            energy=jnp.where(found, energy, point.energy),
            found=found,
            searching=~found & (restart | ~exhausted),
            from_top=search.from_top | restart,
            missed_fall=jnp.fmax(search.missed_fall, jnp.where(finite, depth, 0)),
            trials=search.trials + 1,
        )
        return jax.tree.map(lambda new, old: jnp.where(search.searching, new, old), tried, search)

    nothing = jnp.zeros_like(point.energy)
    searching = usable & jnp.isfinite(point.energy)
    start = _Search(first, point.energy, nothing > 0, searching, first >= top, nothing, nothing.astype(jnp.int32))
    return jax.lax.while_loop(lambda search: jnp.any(search.searching), attempt, start)
