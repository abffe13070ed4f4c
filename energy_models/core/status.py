"""Why a descent ended, and how it is differentiated."""

import enum


class Status(enum.IntEnum):
    """Why a descent ended."""

    STEP_LIMIT = 0
    """It took all its steps."""
    CONVERGED = 1
    """It met `tol`. Without `tol`, a search reached a minimum as nearly as the rounding of the gradient allows."""
    STALLED = 2
    """The rule can take no further step, though `tol` is not met or the state is no smooth minimum. The gradient is
    wrong or NaN, the state is at a kink, the energy is too ill-conditioned, or rounding is too coarse."""
    NON_FINITE = 3
    """The energy or the state became NaN or infinite."""


class Derivative(enum.IntEnum):
    """Which derivative an example of a descent gets."""

    NONE = 0
    """The descent is a search that is not being differentiated. A search finds out only when it is."""
    STEPS = 1
    """The exact derivative of the steps that were taken, with their sizes held constant."""
    STABILISED = 2
    """An approximation of that: some steps are differentiated as several shorter ones, which are stable."""
    IMPLICIT = 3
    """The derivative of the minimum, by implicit differentiation."""
    UNDEFINED = 4
    """NaN, because `implicit=True` was asked of a descent that did not converge."""
