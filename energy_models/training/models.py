"""A task's models as flat dicts of arrays, which is what is optimised, sharded and stored."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from energy_models.errors import InputError
from energy_models.training.task import Facts, Task


class Weights(NamedTuple):
    """A model's arrays by dotted path: those that the optimiser moves, and the others."""

    params: dict[str, Array]
    state: dict[str, Array]


class Models:
    """The models of a run: one for each fold and candidate.

    Several train side by side under `vmap`, their arrays stacked on a leading axis with the
    candidates of a fold together. A lone model's arrays have no such axis.
    With `like`, each fold has one model, of that module's structure.
    """

    def __init__(self, task: Task, facts: Facts, folds: int, like: nnx.Module | None = None) -> None:
        self.task, self.facts, self.folds = task, facts, folds
        self.candidates = list(task.candidates()) if like is None else [{}]
        self.count = folds * len(self.candidates)
        self.shape = () if self.count == 1 else (self.count,)
        if len(self.candidates) > 1 and task.select is None:
            raise InputError("a task with several candidates needs `select`, the validation score to choose by")
        abstract = nnx.eval_shape(lambda: task.build(facts, nnx.Rngs(0))) if like is None else like
        self._graph, *self._templates = nnx.split(abstract, nnx.Param, ...)
        self._has_own_eval = type(abstract).eval is not nnx.Module.eval  # which may change arrays too
        self.one = self.split(abstract)
        self.parameters = sum(math.prod(value.shape) for value in self.one.params.values())
        self.split_axes = {
            ".".join(map(str, path)): variable.split_axis + len(self.shape)
            for path, variable in nnx.to_flat_state(self._templates[0])
            if hasattr(variable, "split_axis")
        }

    def split(self, model: nnx.Module) -> Weights:
        """One model's arrays."""
        return Weights(*map(_by_path, nnx.split(model, nnx.Param, ...)[1:]))

    def merge(self, weights: Weights, *, training: bool = False) -> Any:
        """The model that has these arrays."""
        states = [
            jax.tree.unflatten(structure, [arrays[name] for name in names])
            for (structure, names), arrays in zip(self._layouts, weights, strict=True)
        ]
        if not training and not self._has_own_eval:
            return nnx.merge(self._evaluating_graph, *states)
        model: Any = nnx.merge(self._graph, *states)
        if not training:
            model.eval()
        return model

    # A run with callbacks merges after every step, so what does not depend on the arrays is found once.
    @functools.cached_property
    def _layouts(self) -> list[tuple[Any, list[str]]]:
        return [(jax.tree.structure(template), list(_by_path(template))) for template in self._templates]

    @functools.cached_property
    def _evaluating_graph(self) -> Any:
        model = self.merge(self.one, training=True)
        model.eval()
        return nnx.split(model, nnx.Param, ...)[0]

    def initialise(self, key: PRNGKeyArray, fold_inputs: Sequence[Mapping[str, Any]]) -> Weights:
        """Fresh weights, given each `Fold.inputs`. The candidates of a fold start from the same random numbers."""

        def build(key: PRNGKeyArray, inputs: dict[str, Any]) -> Weights:
            return self.split(self.task.build(self.facts, nnx.Rngs(key), **inputs))

        inputs = [{**of_fold, **candidate} for of_fold in fold_inputs for candidate in self.candidates]
        if not self.shape:
            return build(key, inputs[0])
        keys = self.by_model(jax.random.split(key, self.folds))
        return jax.vmap(build)(keys, jax.tree.map(lambda *values: np.stack(values), *inputs))

    def each(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """A function of one model's values, applied to all."""
        return jax.vmap(fn) if self.shape else fn

    def by_model(self, by_fold: Any) -> Any:
        """Values with a leading axis of folds, as `each` takes them."""
        index = np.repeat(np.arange(self.folds), len(self.candidates)) if self.shape else 0
        return jax.tree.map(lambda values: values[index], by_fold)

    def pick(self, weights: Weights, index: int) -> Weights:
        """One model's weights, from those of all."""
        return jax.tree.map(lambda values: values[index], weights) if self.shape else weights

    def chosen(self, metric: np.ndarray | None) -> np.ndarray:
        """For each fold, the index of the model with the best validation metric."""
        first = np.arange(self.folds) * len(self.candidates)
        return first if metric is None else first + np.reshape(metric, (self.folds, -1)).argmax(-1)

    @functools.cached_property
    def abstract(self) -> Weights:
        """The shapes of all the weights."""
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((*self.shape, *a.shape), a.dtype), self.one)

    def where(self, better: Array, new: Weights, old: Weights) -> Weights:
        """`new` for the models that are `better`, and `old` for the rest."""
        return self.each(lambda flag, *both: jax.tree.map(functools.partial(jnp.where, flag), *both))(better, new, old)


def shape_difference(there: dict[str, Array], here: dict[str, Array]) -> str | None:
    """In words, the first array that two models do not share in the same shape."""
    shapes = [{name: value.shape for name, value in arrays.items()} for arrays in (there, here)]
    for name, _ in sorted(shapes[0].items() ^ shapes[1].items()):
        return f"{name} is {shapes[0].get(name, 'absent')} there, and {shapes[1].get(name, 'absent')} here"
    return None


def _by_path(state: nnx.State) -> dict[str, Any]:
    # Only the keys of containers count, so names do not depend on how Flax wraps a value.
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        name = ".".join(str(key.key) for key in path if isinstance(key, jax.tree_util.DictKey))
        # A variable may hold several arrays, as a tuple does. They are told apart by their order.
        twins = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(1)))
        arrays[next(twin for twin in twins if twin not in arrays)] = leaf
    return arrays
