"""Starting a run from the weights of another."""

from collections.abc import Sequence

import jax
import numpy as np

from energy_models.errors import InputError
from energy_models.runs.run import load
from energy_models.training.folder import RunFolder
from energy_models.training.models import Models, Weights
from energy_models.training.task import Fold, task_name


def stored_weights(path: str, models: Models, digest: str, folds: Sequence[Fold]) -> Weights:
    """A run's weights for each of the new models, fold by fold.

    Its other state comes too, but for random keys, and unless the new task tries candidates, whose values it may hold.
    """
    source = load(path, task=type(models.task) if models.task.name is None else None)
    before, rotating = RunFolder(path).manifest(), len({id(fold.test) for fold in folds}) > 1
    if rotating and before.digest == digest and (source.task.seed, before.folds) != (models.task.seed, len(folds)):
        raise InputError(f"start_from: {path} has other folds of this data, and so was trained on the new test folds.")
    found = [models.split(model) for model in source.models]
    shapes = [{name: value.shape for name, value in weights.params.items()} for weights in (found[0], models.one)]
    if differing := sorted(shapes[0].items() ^ shapes[1].items()):
        name = differing[0][0]
        raise InputError(
            f"start_from: {path} holds another model of {task_name(source.task)}: {name} is "
            f"{shapes[0].get(name, 'absent')} there, and {shapes[1].get(name, 'absent')} here."
        )

    def fitting(weights: Weights) -> Weights:
        state = {
            name: value
            for name, value in weights.state.items()
            if models.candidates == [{}]
            and value.shape == getattr(models.one.state.get(name), "shape", None)
            and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        }
        return Weights(weights.params, state)

    by_fold = [fitting(found[fold % len(found)]) for fold in range(models.folds)]
    return models.by_model(jax.tree.map(lambda *values: np.stack(values), *by_fold))
