"""The step rule of the Epanechnikov energy."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from energy_models.core.problem import Point, Problem
from energy_models.core.rules import Step
from energy_models.core.status import Status
from energy_models.core.validation import require_positive_number
from energy_models.energies.modern import neighbourhood


@dataclass(frozen=True, eq=False)
class MeanShift:
    """x ← x + share · (c − x), where c is the mean of the n patterns within √(2/β) of x.

    This is a gradient step of size share · Z/n on `epanechnikov`, whose logarithm's argument is Z. It
    descends for 0 < share < 2. With no pattern in reach the state stays, and the status is stalled.
    """

    patterns: Float[ArrayLike, "M D"]
    beta: Float[ArrayLike, ""]
    _: KW_ONLY
    share: Float[ArrayLike, ""] = 1.0
    mask: Bool[ArrayLike, " M"] | None = None
    promises_descent = True

    def __post_init__(self) -> None:
        require_positive_number("share", self.share)

    def init(self, problem: Problem, x: Array) -> None:
        return None

    def step(self, problem: Problem, point: Point, carry: None, t: Array, key: Any) -> Step:
        density, count, mean = neighbourhood(point.x, self.patterns, self.beta, self.mask)
        divisor = jnp.maximum(count, 1)
        # In this form a full step lands on the mean exactly.
        x = mean + (1 - self.share) * (point.x.astype(mean.dtype) - mean)
        x = problem.keep_clamped(x.astype(point.x.dtype), point.x)
        status = jnp.where((x == point.x).all(), Status.CONVERGED, Status.STEP_LIMIT)
        return Step(x, self.share * density / divisor, status=jnp.where(count == 0, Status.STALLED, status))
