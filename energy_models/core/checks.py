"""Checks that an energy fell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from energy_models.core.problem import ROUNDING_MARGIN
from energy_models.core.result import Descent, Status
from energy_models.core.validation import require_positive


class EnergyRose(AssertionError):
    """An energy rose by more than rounding explains, or stopped being finite."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Monotonicity:
    """The verdict of `check_monotone`, per example. As a whole it is true if every example is ok.

    Attributes:
        ok: The curve is finite and never rose by more than the tolerance.
        worst_rise: The largest rise in one step, or 0. For a creep in which no single step exceeds
            the tolerance, the whole climb. Infinite for a curve that is not finite.
        first_rise: The index t of the first step t → t+1 that failed, or −1.
    """

    ok: Bool[Array, "*batch"]
    worst_rise: Float[Array, "*batch"]
    first_rise: Int[Array, "*batch"]

    def __bool__(self) -> bool:
        return bool(self.ok.all())

    def __repr__(self) -> str:
        from energy_models.core import display  # which needs this class

        return display.verdict_text(self)

    def _repr_html_(self) -> str:
        from energy_models.core import display

        return display.verdict_html(self)


def check_monotone(
    run_or_curves: Descent | Float[ArrayLike, "*batch steps+1"], *, rtol: float | None = None, atol: float | None = None
) -> Monotonicity:
    """Check that no energy curve rises. Steps are on the last axis. Works under `jit`.

    Each energy is compared with the lowest before it, so that a slow creep is caught too:

        E[t+1] − min(E[0], ..., E[t]) ≤ tolerance[t]

    For a `Descent` the default tolerance is its own rounding noise, `run.resolution`:

        (16 ε + ε_low) · (Σ|parts| + ‖g ⊙ ∂E/∂g‖₂)

    at the larger end of the step. The parts are the terms, taken apart at their last sums and
    differences. ε is the machine epsilon of the summed energy, and ε_low that of
    the coarsest floating type inside it. Bare curves get 16 ε |E|, or 2 ε |E| if they are in half
    precision. If `rtol` or `atol` is given, the tolerance is atol + rtol · |E| instead.
    """
    return _compare(run_or_curves, rtol, atol)[0]


def rising_steps(run_or_curves: Descent | Float[ArrayLike, "*batch steps+1"]) -> Bool[Array, "*batch steps"]:
    """The steps that go up and end above the default tolerance, or that are not finite."""
    return _compare(run_or_curves, None, None)[1]


def assert_monotone(
    run: Descent | Sequence[Descent] | Float[ArrayLike, "*batch steps+1"],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise `EnergyRose` unless `check_monotone` passes. The message says where, and what to try.

    A list of runs, as from a model of several blocks, is checked run by run.
    """
    if isinstance(run, Sequence) and run and all(isinstance(one, Descent) for one in run):
        for number, one in enumerate(run):
            try:
                assert_monotone(one, rtol=rtol, atol=atol)
            except EnergyRose as error:
                raise EnergyRose(f"descent {number} of {len(run)}: {error}") from None
        return
    verdict = check_monotone(run, rtol=rtol, atol=atol)  # type: ignore[arg-type]
    if isinstance(verdict.ok, jax.core.Tracer):
        raise TypeError("assert_monotone needs concrete values; under jit or vmap, use check_monotone")
    failed = np.argwhere(~np.asarray(verdict.ok))
    if len(failed):
        example = tuple(map(int, failed[0]))
        message = _explain(run, example, int(verdict.first_rise[example]))
        if example:
            name = example[0] if len(example) == 1 else example
            message = f"example {name} (the first of {len(failed)} in {verdict.ok.size} that fail): {message}"
        raise EnergyRose(message)


def energy_curves(run_or_curves: Any) -> Any:
    """The curves of a run, or the bare curves as an array. NumPy's float64 is kept."""
    if isinstance(run_or_curves, Descent):
        return run_or_curves.energy
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(run_or_curves))
    curves = (jnp if on_device else np).asarray(run_or_curves)
    if curves.dtype.kind in "iu":
        curves = curves.astype(float)
    if curves.ndim == 0 or curves.shape[-1] == 0 or not jnp.issubdtype(curves.dtype, jnp.floating):
        raise ValueError(
            "expected a Descent, or real energies with the steps on the last axis, "
            f"got {type(run_or_curves).__name__} of shape {curves.shape} and type {curves.dtype}"
        )
    return curves


def _compare(run: Any, rtol: float | None, atol: float | None) -> tuple[Monotonicity, Any]:
    curves = energy_curves(run)
    xp: Any = jnp if isinstance(curves, jax.Array) else np
    margin = (ROUNDING_MARGIN if curves.dtype.itemsize >= 4 else 2) * float(jnp.finfo(curves.dtype).eps)
    curves = curves.astype(jnp.promote_types(curves.dtype, np.float32))
    finite = xp.isfinite(curves)
    broken = ~(finite[..., :-1] & finite[..., 1:])
    sound = finite.all(-1)
    if isinstance(run, Descent):
        sound &= run.status != Status.NON_FINITE
    curves = xp.where(finite, curves, 0)

    size = xp.maximum(abs(curves[..., :-1]), abs(curves[..., 1:]))
    if rtol is None and atol is None:
        tolerance = run.resolution if isinstance(run, Descent) else margin * size
    else:
        rtol, atol = (0.0 if value is None else value for value in (rtol, atol))
        require_positive("rtol", rtol, or_zero=True)
        require_positive("atol", atol, or_zero=True)
        tolerance = atol + rtol * size

    lowest = jax.lax.cummin(curves, curves.ndim - 1) if xp is jnp else np.minimum.accumulate(curves, -1)
    rise, climb = xp.diff(curves), curves[..., 1:] - lowest[..., :-1]
    failed = broken | ((rise > 0) & (climb > tolerance))
    ok = sound & ~failed.any(-1)
    crept = ~ok & ~(rise > tolerance).any(-1)
    worst = xp.where(crept, climb.max(-1, initial=0), rise.max(-1, initial=0))
    # If no step failed, only the last state can be at fault.
    last_step = max(failed.shape[-1] - 1, 0)
    first = xp.where(failed, xp.arange(failed.shape[-1]), last_step).min(-1, initial=last_step)
    return Monotonicity(ok, xp.where(sound, worst, xp.inf), xp.where(ok, -1, first)), failed


def _explain(run: Any, example: tuple[int, ...], t: int) -> str:
    def curve(values: Any) -> np.ndarray:
        return np.asarray(values)[example].astype(float)

    energy = curve(energy_curves(run))
    terms = {name: curve(term) for name, term in run.terms.items()} if isinstance(run, Descent) else {}
    end = min(t + 1, len(energy) - 1)
    before, after = energy[t], energy[end]
    if not (np.isfinite([before, after]).all() and after > before):
        culprits = [repr(name) for name, term in terms.items() if not np.isfinite(term[[t, end]]).all()]
        subject = "the state" if np.isfinite([before, after]).all() else "the energy"
        where = f" in term {', '.join(culprits)}" if culprits else ""
        return (
            f"{subject} is not finite at step {t} → {t + 1}{where} (E: {before:.7g} → {after:.7g}). "
            "Try a smaller step or step=em.Backtracking(...), and look for a log, root or division at 0."
        )

    lowest = int(np.argmin(energy[:end]))
    message = f"the energy rose by {after - before:.4g} at step {t} → {end}, from {before:.7g} to {after:.7g}"
    if energy[lowest] < before:
        message += f", which is {after - energy[lowest]:.4g} above its value at step {lowest}"
    if terms:
        name = max(terms, key=lambda name: terms[name][end] - terms[name][t])
        message += f". Term {name!r} rose most, by {terms[name][end] - terms[name][t]:.4g}"
    if isinstance(run, Descent) and not np.asarray(run.promised)[example]:
        return (
            f"{message}. Descent was not promised here: the run was edited, its rule makes no promise, its "
            "activation has no Lagrangian, or clamp fixes part of a normalised token."
        )
    message += (
        ". Try a smaller step, or step=em.Backtracking(...), which never rises. If small steps rise too, "
        "check that the activation comes from a convex Lagrangian (a layer norm's gain must be positive)."
    )
    if after - energy[lowest] < 1e-4 * np.abs(energy[: end + 1]).max():
        message += (
            " A rise this small may be rounding: return parts that cancel as separate terms, and on a TPU "
            "or GPU run under jax.default_matmul_precision('highest')."
        )
    return message
