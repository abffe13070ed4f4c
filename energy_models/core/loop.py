"""The one descent loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from energy_models.core.compilation import trace
from energy_models.core.problem import Point, Problem, require_like
from energy_models.core.recomputing import recomputed
from energy_models.core.recording import Record, start_records, update_records
from energy_models.core.result import Descent, Status
from energy_models.core.rules import StepRule
from energy_models.core.skipping import if_any

_RUNNING = int(Status.STEP_LIMIT)  # what an example reports if nothing stops it


class _Progress(NamedTuple):
    x: PyTree
    carry: PyTree
    status: Int[Array, "*groups"]
    steps_taken: Int[Array, "*groups"]
    accepted_energy: Float[Array, "*groups"]
    """The energy at x as the rule measured it, or NaN."""
    point: Point | None
    """The whole evaluation of x, under a rule that looks ahead."""


class _Reading(NamedTuple):
    """One entry of the curves."""

    energy: Array
    terms: dict[str, Array]
    magnitude: Array


@dataclass(frozen=True, eq=False)
class Loop:
    """The options of one descent, already checked; see `descend`."""

    problem: Problem
    rule: StepRule
    steps: int
    tol: Float[ArrayLike, ""] | None
    key: PRNGKeyArray | None
    record: Record | None
    edit: Callable[[PyTree, Int[Array, ""]], PyTree] | None
    recompute: bool

    def run(self, x0: PyTree) -> Descent:
        """Scan over the steps. `lax.while_loop` would stop as early, but has no reverse derivative."""
        shape = self.problem.examples.shape
        zero = jnp.zeros(shape, jnp.int32)
        unmeasured = jnp.full(shape, jnp.nan, self.problem.dtype)
        ahead = self.problem.at(x0) if getattr(self.rule, "looks_ahead", False) and self.edit is None else None
        start = _Progress(x0, self.rule.init(self.problem, x0), zero + _RUNNING, zero, unmeasured, ahead)
        times = jnp.arange(self.steps)
        advance = self._stepper(start, jax.ShapeDtypeStruct((), times.dtype))

        def body(carried: tuple[_Progress, PyTree], t: Array) -> tuple[tuple[_Progress, PyTree], Any]:
            progress, outputs = advance(carried[0], t)
            return (progress, update_records(self.record, carried[1], progress.x, t + 1)), outputs

        first = (start, start_records(self.record, x0, self.steps))
        (end, records), (readings, sizes, evaluations) = jax.lax.scan(body, first, times)
        return self._summarise(x0, end, readings, sizes, evaluations, records)

    def _stepper(self, start: _Progress, time: jax.ShapeDtypeStruct) -> Callable[[_Progress, Array], Any]:
        traced_once, (_, outputs, stops) = trace(self._advance, start, time)

        def advance(progress: _Progress, t: Array) -> Any:
            if stops is None:
                return traced_once(progress, t)[:2]
            idle = (progress, jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), outputs))
            return if_any(progress.status == _RUNNING, lambda: traced_once(progress, t)[:2], idle)

        return recomputed(advance, self.steps) if self.recompute else advance

    def _advance(self, progress: _Progress, t: Array) -> tuple[_Progress, tuple[_Reading, Array, Array], Array | None]:
        """One step, its entries for the curves, and which examples moved (None if all always do)."""
        problem, examples = self.problem, self.problem.examples
        point = self._evaluate(progress, gradient=True)
        status = self._status_at(point, progress.status)
        # A stopped example shows the rule no slope, so that it cannot prolong its batch's search.
        slope = examples.select(status == _RUNNING, point.gradient, jax.tree.map(jnp.zeros_like, point.gradient))
        key = None if self.key is None else jax.random.fold_in(self.key, t)
        step = self.rule.step(problem, point._replace(gradient=slope), progress.carry, t, key)
        require_like("the step rule", step.x, point.x)
        x = problem.keep_clamped(step.x, point.x)

        if step.status is not None:
            # The graver verdict wins: a state on level ground meets `tol`, and may be stalled all the same.
            verdict = jnp.maximum(status, step.status)
            status = jnp.where(progress.status == _RUNNING, verdict, status).astype(status.dtype)
        moved = status == _RUNNING
        accepted = progress.accepted_energy
        if step.energy is not None and self.edit is None:
            accepted = jax.lax.stop_gradient(jnp.where(moved, step.energy, point.energy))
        stops = self.tol is not None or step.status is not None
        if stops:
            x = examples.select(moved, x, point.x)
        size = jnp.where(moved, step.size, 0).astype(problem.dtype)
        if self.edit is not None:  # an edit can wake a state at rest, so such a run never stops
            x, stops = self.edit(x, t + 1), False
            status, moved = progress.status, jnp.ones_like(moved)
            require_like("edit", x, point.x)
        x = jax.tree.map(lambda new, old: new.astype(old.dtype), x, point.x)
        ahead = None if progress.point is None or step.point is None else problem._choose(moved, step.point, point)
        after = _Progress(x, step.carry, status, progress.steps_taken + moved, accepted, ahead)
        evaluations = jnp.where(progress.status == _RUNNING, step.evaluations + (ahead is None), 0).astype(jnp.int32)
        return (
            after,
            (_Reading(point.energy, point.terms, point.magnitude), size, evaluations),
            moved if stops else None,
        )

    def _evaluate(self, progress: _Progress, *, gradient: bool) -> Point:
        if progress.point is not None:
            return progress.point
        point = self.problem.at(progress.x, gradient=gradient)
        # The value that the rule accepted, with the derivative of this evaluation.
        accepted = progress.accepted_energy + (point.energy - jax.lax.stop_gradient(point.energy))
        return point._replace(energy=jnp.where(jnp.isnan(accepted), point.energy, accepted))

    def _status_at(self, point: Point, status: Array) -> Array:
        if self.tol is None:
            return status
        at_rest = self.problem.residual(jax.lax.stop_gradient(point)) <= self.tol
        verdict = jnp.where(
            jnp.isfinite(point.energy), jnp.where(at_rest, Status.CONVERGED, _RUNNING), Status.NON_FINITE
        )
        return jnp.where(status == _RUNNING, verdict, status).astype(status.dtype)

    def _summarise(
        self, x0: PyTree, end: _Progress, readings: _Reading, sizes: Array, evaluations: Array, records: PyTree
    ) -> Descent:
        last = self._evaluate(end, gradient=self.tol is not None)
        before_stop = jnp.arange(self.steps + 1) < end.steps_taken[..., None]

        def curve(along: Array, final: Array) -> Array:
            along = jnp.concatenate([jnp.moveaxis(along, 0, -1), final[..., None]], axis=-1)
            return jnp.where(before_stop, along, final[..., None])

        energy, terms, magnitude = jax.tree.map(curve, readings, _Reading(last.energy, last.terms, last.magnitude))
        finite = jnp.all(jnp.isfinite(energy), axis=-1) & self.problem.examples.finite(end.x)
        status = jnp.where(finite, self._status_at(last, end.status), Status.NON_FINITE)
        return Descent(
            state=last.x,
            activation=last.g,
            energy=energy,
            terms=terms,
            step_sizes=jnp.moveaxis(sizes, 0, -1),
            evaluations=jnp.moveaxis(evaluations, 0, -1),
            steps_taken=end.steps_taken,
            status=status.astype(jnp.int32),
            resolution=self.problem.rounding * jnp.maximum(magnitude[..., :-1], magnitude[..., 1:]),
            promised=self.problem._provably_descends(x0) & self.rule.promises_descent & (self.edit is None),
            records=records,
        )
