"""What a descent returns."""

import enum
from dataclasses import dataclass

import jax
from jaxtyping import Array, Bool, Float, Int, PyTree


class Status(enum.IntEnum):
    """Why a descent ended."""

    STEP_LIMIT = 0
    """It took all its steps."""
    CONVERGED = 1
    """It met `tol`, or the step rule found that rounding hides any further fall."""
    STALLED = 2
    """The gradient promised a fall that no step delivered: it is wrong or NaN, or the state is at a kink.
    With `implicit`, also a search that rounding stopped short of `tol`."""
    NON_FINITE = 3
    """The energy or the state became NaN or infinite."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Descent:
    """The outcome of `descend`, as a pytree. After an early stop the curves hold their last value.

    `jax.vmap` puts its axes in front of every field. With `groups`, every field but `state`,
    `activation` and `records` has one entry per group, on an axis before the steps.

    Attributes:
        state: The last x.
        activation: The last g.
        energy: The total energy at x0 and after each step.
        terms: The same for each named term. A scalar energy is the one term "energy".
        step_sizes: The size of each step; 0 after a stop.
        evaluations: How often each step evaluated the energy, with or without its gradient; 0 after a stop.
        steps_taken: The number of steps before the stop.
        status: A `Status`.
        resolution: For each step, the rise that rounding alone could show; see `check_monotone`.
        promised: False where theory promises no descent, even for small steps: after an edit, under
            a rule that says so, with an activation of no known Lagrangian, or when `clamp` fixes a
            part of what the activation couples.
        records: What `record` returned, stacked on a leading axis; otherwise None.
    """

    state: PyTree
    activation: PyTree
    energy: Float[Array, "*batch steps+1"]
    terms: dict[str, Float[Array, "*batch steps+1"]]
    step_sizes: Float[Array, "*batch steps"]
    evaluations: Int[Array, "*batch steps"]
    steps_taken: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    resolution: Float[Array, "*batch steps"]
    promised: Bool[Array, "*batch"]
    records: PyTree

    def __repr__(self) -> str:
        from energy_models.core import display  # which needs this class

        return display.descent_text(self)

    def _repr_html_(self) -> str:
        from energy_models.core import display

        return display.descent_html(self)
