"""The steps of a run, as its log, its callbacks and its checkpoints consume them."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from energy_models.errors import Interrupted
from energy_models.runs import behaviour
from energy_models.runs.callbacks import Callback, Callbacks
from energy_models.runs.checkpoints import Checkpoints, to_items, to_state
from energy_models.runs.folder import RunFolder
from energy_models.runs.logger import Logger
from energy_models.runs.signals import stop_requests
from energy_models.training.devices import largest_of_hosts
from energy_models.training.loop import State, Trainer
from energy_models.training.precise_updates import PreciseState


class Progress(NamedTuple):
    """A state, and what has ended the run there before its last step, if anything."""

    state: State
    stopped_by: str | None = None


def resume(trainer: Trainer, folder: RunFolder, own_optimizer: Any) -> Progress:
    """The newest checkpoint. A stop holds until the run is given more steps."""
    with Checkpoints(folder.checkpoints, read_only=True) as checkpoints:
        notes = checkpoints.notes()
        state = _restored(trainer, checkpoints, notes)
    behaviour.require_same_behaviour(trainer, state, notes, folder, own_optimizer)
    return Progress(state, notes.get("stopped_by") if notes.get("steps") == trainer.task.steps else None)


def _restored(trainer: Trainer, checkpoints: Checkpoints, notes: dict[str, Any]) -> State:
    items = to_items(trainer.shapes)
    if not behaviour.predates_precise_updates(trainer, notes):
        return to_state(checkpoints.restore(items))
    inner, remainders = items["progress"]["optimizer"]
    items["progress"]["optimizer"] = inner
    items = checkpoints.restore(items)
    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=like.sharding), remainders)
    items["progress"]["optimizer"] = PreciseState(items["progress"]["optimizer"], zeros)
    return to_state(items)


def run_steps(
    trainer: Trainer,
    start: Progress,
    folder: RunFolder,
    functions: Sequence[Callback],
    require_held: Callable[[], None],
) -> Progress:
    """Train to the last step or to a stop. `require_held` raises if this job may no longer write to the folder."""
    task, (state, stopped_by), callbacks = trainer.task, start, Callbacks(trainer, functions)
    with stop_requests() as received, contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(Checkpoints(folder.checkpoints))
        checkpoints.prune()
        if stopped_by:
            return start
        step = saved = int(state.train.step)
        logger = Logger(stack, folder, task, step, require_held)

        def save(step: int, state: State) -> int:
            logger.before_checkpoint(step)
            notes = behaviour.measure(trainer, state) | ({"stopped_by": stopped_by} if stopped_by else {})
            checkpoints.save(step, to_items(state), notes)
            return step

        steps, failure = stack.enter_context(contextlib.closing(trainer.steps(state, received))), None
        for step, state, metrics in steps:
            request = None
            if state.best and task.early_stopping.is_due(step, state.best.step, task.eval_every):
                request = "early stopping"
            try:
                request = callbacks(step, state, metrics) or request
            except Exception as error:  # raised once this step is saved
                failure = error
            if request and step < task.steps:
                stopped_by = request
                if step % task.eval_every:  # the last weights are always validated
                    state, scores = trainer.validate(state, step)
                    metrics |= scores
            logger.add(step, metrics)
            if step % task.checkpoint_every == 0:
                saved = save(step, state)
            if stopped_by or failure:
                break
        if saved != step:
            save(step, state)
        stack.close()  # waits for the last save; a signal that came meanwhile still counts
        if failure:
            failure.add_note(f"A callback failed. Step {step} is saved in {folder.path}, and the same call resumes.")
            raise failure
        if signal := largest_of_hosts(received()):
            done = f"Saved step {step} in {folder.path}" if step else "Stopped before the first step"
            print(f"{done}. The same command resumes.", file=sys.stderr)
            raise Interrupted(128 + signal)
    return Progress(state, stopped_by)
