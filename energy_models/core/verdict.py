"""The last word on a descent: whether rounding explains a rise, and whether a search stopped at a minimum.

Most descents need neither question answered, so outside `jit` that code is compiled only when one does.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from energy_models.core.batching import any_in_batch
from energy_models.core.compilation import shared, trace
from energy_models.core.linear import conjugate_gradients
from energy_models.core.loop import Ending, Loop
from energy_models.core.problem import Point, Problem
from energy_models.core.result import Descent
from energy_models.core.rises import Rises, least_resolution
from energy_models.core.small_programs import as_one_kernel
from energy_models.core.status import Status

_NEWTON_ITERATIONS, _NEWTON_RESIDUAL = (16, 256), 1e-4
_PROMISED_FALL = 16
"""In units of the rounding noise."""
_LEAST_MOVE = 256
"""In units in the last place of the state. Where the least energy is 0, even a few of them change it severalfold."""
_LARGEST_CONDITION = 3e4
"""Beyond this, a long Newton step may be only the noise of the gradient along a level direction."""
_PROBES = tuple(2.0**-power for power in range(3, 9))


class Doubts(NamedTuple):
    """What is still to be settled about a descent. Each flag is one answer for the whole batch."""

    rises: Rises | None
    magnitude: Float[Array, "*groups steps"]
    rose: Bool[Array, ""] | None
    gave_up: Bool[Array, ""] | None

    @classmethod
    def of(cls, loop: Loop, ending: Ending) -> Self:
        status, rises = ending.run.status, ending.rises
        is_unverified = loop.rule.searches and loop.tol is None and loop.edit is None
        rose = None if rises is None else any_in_batch(rises.absolute.climb > 0)
        gave_up = any_in_batch(status == Status.CONVERGED) if is_unverified else None
        return cls(rises, ending.magnitude, rose, gave_up)


def concluded(problem: Problem, run: Descent, doubts: Doubts) -> Descent:
    """The run with its final `resolution` and `status`."""
    inputs = (problem, doubts.rises, doubts.magnitude)
    resolution = _if_needed(doubts.rose, _measured, run.resolution, *inputs)
    status = _if_needed(doubts.gave_up, _verified, run.status, problem, run.state, run.steps_taken)
    return dataclasses.replace(run, resolution=resolution, status=status)


def _if_needed(needed: Array | None, improve: Callable[..., Array], value: Array, *inputs: PyTree) -> Array:
    if needed is None or not (isinstance(needed, jax.core.Tracer) or needed):
        return value
    value, inputs = jax.lax.stop_gradient((value, inputs))
    if not isinstance(needed, jax.core.Tracer):
        return improve(value, *inputs)
    return jax.lax.cond(needed, lambda: improve(value, *inputs), lambda: value)


@shared
def _measured(least: Array, problem: Problem, rises: Rises, magnitude: Array) -> Float[Array, "*groups steps"]:
    return jnp.maximum(least, as_one_kernel(Rises.resolution, rises, problem, magnitude))


@shared
def _verified(status: Int[Array, "*groups"], problem: Problem, x: PyTree, steps: Array) -> Int[Array, "*groups"]:
    gave_up = status == Status.CONVERGED
    # Conjugate gradients need fewer iterations than any descent, so this bound keeps the check the cheaper of the two.
    iterations = jnp.clip(steps // 2, *_NEWTON_ITERATIONS)
    return jnp.where(gave_up & as_one_kernel(_stopped_short, problem, x, gave_up, iterations), Status.STALLED, status)


def _stopped_short(
    problem: Problem, x: PyTree, wanted: Bool[Array, "*groups"], iterations: Array
) -> Bool[Array, "*groups"]:
    """Whether there is evidence that `x` is no smooth minimum. Any of three will do:

    - The gradient and its curvature promise a fall far above the rounding noise, which no step delivered. So the
      gradient is wrong, the state is on a kink, or the largest step is too small.
    - A Newton step would move g by over 1.5 √ε of its size, along a direction that is clearly curved.
    - It would do so along a nearly level direction, in which the slope persists, and so is not noise.
    """
    examples, dtype = problem.examples, problem.dtype
    point = problem.at(x)
    slope = problem.slope(point)
    downhill, steepest = examples.normalised(slope)
    curvature = _curvature(problem, x, slope)
    solution = conjugate_gradients(
        examples, curvature, downhill, wanted, _NEWTON_RESIDUAL * examples.norm(downhill), iterations, definite=True
    )
    square, stiffness = examples.inner(downhill, downhill), solution.first_curvature

    unit = jnp.maximum(examples.largest(x), 1)
    length = jnp.where(stiffness > 0, jnp.minimum(steepest / stiffness, unit), unit)
    noise = (steepest * length * square / 2 / _PROMISED_FALL).astype(dtype)
    is_long = length > _LEAST_MOVE * float(jnp.finfo(dtype).eps) * examples.largest(x)
    noise = jnp.where(wanted & is_long & (noise > least_resolution(point.magnitude)), noise, 0)
    promises_more = noise > problem.resolution(x, noise)

    newton = examples.scale(-steepest, solution.x)
    softness = examples.inner(solution.x, downhill) / examples.inner(solution.x, solution.x)
    is_curved = (softness > 0) & (softness * _LARGEST_CONDITION > stiffness)
    start = examples.inner(slope, newton)

    def persists(fraction: Array) -> Array:
        there = problem.slope(problem.at(examples.add(x, fraction, newton)))
        return jnp.abs(examples.inner(there, newton) / start - (1 - fraction)) < 1 / 4

    is_real = jax.lax.map(persists, jnp.array(_PROBES, start.dtype)).all(0)
    return promises_more | (_is_far(problem, point, newton) & (is_curved | is_real))


def _curvature(problem: Problem, x: PyTree, slope: PyTree) -> Callable[[PyTree], PyTree]:
    """The product with the Hessian. For an energy that has no second derivative, as with a callback, a difference."""
    examples = problem.examples

    def product(v: PyTree) -> PyTree:
        return problem.free(x, jax.vjp(lambda x: problem.slope(problem.at(x)), x)[1](v)[0])

    def difference(v: PyTree) -> PyTree:
        step = 1e-3 * jnp.maximum(examples.largest(x), 1) / examples.largest(v)
        return examples.scale(1 / step, examples.add(problem.slope(problem.at(examples.add(x, step, v))), -1, slope))

    try:
        return trace(product, x)[0]
    except (ValueError, NotImplementedError):
        return difference


def _is_far(problem: Problem, point: Point, move: PyTree) -> Bool[Array, "*groups"]:
    examples, precision = problem.examples, problem.precision()
    change = jax.tree.map(jnp.subtract, problem.activation(examples.add(point.x, 1, move)), point.g)
    largest, size, start = (examples.largest(tree).astype(precision.dtype) for tree in (change, point.g, problem.x0))
    length, norm = (examples.norm(tree).astype(precision.dtype) for tree in (change, point.g))
    # Around a minimum at 0, the gradient is no more precise than the numbers that cancel in it.
    is_resolved = largest > precision**0.75 * jnp.maximum(start, 1)
    return is_resolved & (jnp.fmax(largest / size, length / norm) > 1.5 * jnp.sqrt(precision))
