"""What the training loop needs to know about an experiment."""

import dataclasses
import inspect
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, PRNGKeyArray

from energy_models.data import Dataset, Subset, open_images, take
from energy_models.errors import InputError
from energy_models.training.about import About
from energy_models.training.averaging import WeightAverage
from energy_models.training.batches import Augmentation, Packer, at_most
from energy_models.training.copies import Copies, clusters, hashed, is_large, keys, without_copies
from energy_models.training.early_stopping import EarlyStopping
from energy_models.training.fingerprints import Fingerprints, PartlySeen, among, fingerprint_each
from energy_models.training.folds import hold_out
from energy_models.training.official_splits import labelled_only
from energy_models.training.optimizer import AdamW
from energy_models.training.settings import require_range

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Facts = dict[str, Any]
Scores = dict[str, float]

ENERGY_CURVES = "energy_curves"
_LOGGED = frozenset(
    {"step", "loss", "gradient_norm", "rose", "non_finite", "worst_rise", "promised", "stalled", ENERGY_CURVES}
)


@dataclass(frozen=True)
class Fold:
    """One division of the data into indexable sources.

    `inputs` are arrays for this fold's `Task.build`, and `others` any further sources for `Task.study`.
    `copies` is what the audit has counted.
    """

    train: Any
    validation: Any
    test: Any
    _: KW_ONLY
    inputs: Mapping[str, Any] = field(default_factory=dict)
    others: Mapping[str, Any] = field(default_factory=dict)
    copies: Copies = field(default_factory=Copies)

    @classmethod
    def given(cls, data: Dataset) -> Self:
        """The data's own splits, with None for one that it lacks."""
        return cls(data.splits["train"], data.splits.get("validation"), data.splits.get("test"))

    def holding_out(self, split: str, held: Bool[np.ndarray, " examples"]) -> Self:
        """With the marked training examples as its "validation" or "test" data."""
        masks = {"train": ~held, split: held}
        parts: Any = {name: Subset(self.train, np.flatnonzero(mask)) for name, mask in masks.items()}
        return dataclasses.replace(self, **parts)

    def capped(self, count: int) -> Self:
        """With at most `count` validation and test examples; 0 means all."""
        return dataclasses.replace(self, validation=at_most(self.validation, count), test=at_most(self.test, count))


@dataclass(frozen=True, kw_only=True)
class Task:
    """An experiment. Subclass it as a frozen dataclass and write `build` and `loss`; the rest is optional.

    The fields are the settings: they go to `config.toml`, and become flags on the command line.
    """

    short_name: ClassVar[str | None] = None
    """A built-in task's name. Any other is known as "module:Class"."""
    select: ClassVar[str | None] = None
    """A validation score to maximise, or with a leading "-" to minimise. The weights that were best
    by it are kept, and it picks among `candidates`. Without it the last weights are kept."""
    curves: ClassVar[tuple[str, ...]] = ()
    """Metrics of `loss` that the report draws beside it."""
    fits_baselines: ClassVar[bool] = True
    """`baselines` needs training data. If not, it also stands beside the scores on data that has only a test part."""
    uses_labels: ClassVar[bool] = True
    """An example's "label", if it has one, is the class to predict. So a scored split must have training's classes."""
    whole_batch: ClassVar[bool] = False
    """`loss` gets the whole batch even with `accumulate`, and passes that number to `em.nn.in_parts`. Set it if the
    loss is no plain mean over the examples. Otherwise the loop calls `loss` on each part, and takes the mean."""

    free_on_resume: ClassVar[frozenset[str]] = frozenset(
        {"data", "steps", "checkpoint_every", "model_shards", "workers", "tensorboard"}
    )
    """The settings that may differ when a run resumes. The data is compared by its digest, and steps may only grow."""
    weight_sources: ClassVar[tuple[str, ...]] = ("start_from",)
    """The settings that name where the first weights lie. Once there is a checkpoint, those folders may move."""

    data: str | None = None
    """A path, or tfds:NAME."""
    steps: int = 1000
    """Optimiser updates. A larger number extends a finished run."""
    batch_size: int = 32
    """Examples per update, over all devices and hosts."""
    seed: int = 0
    """For the initial weights, the order of the data and all noise."""
    start_from: str | None = None
    """A run of the same model, whose weights are the start. A baseline starts from that run's baseline."""
    optimizer: AdamW = field(default_factory=AdamW)
    early_stopping: EarlyStopping = field(default_factory=EarlyStopping)
    weight_average: WeightAverage = field(default_factory=WeightAverage)
    accumulate: int = 1
    """Compute each batch in this many parts, to save memory. The gradient is the whole batch's."""
    eval_every: int = 500
    """Steps between scores on the validation data."""
    eval_examples: int = 0
    """The most validation and test examples to score; 0 for all."""
    checkpoint_every: int = 500
    """Steps between checkpoints."""
    model_shards: int = 1
    """Devices over which heads and memories are spread. The others share the batch."""
    workers: int = 2
    """Threads that read and augment ahead of the device."""
    tensorboard: bool = False
    """Also log for TensorBoard, which needs the extra of that name."""

    def __post_init__(self) -> None:
        for kind in type(self).__mro__[: type(self).__mro__.index(Task)]:
            declared = {name for name, hint in inspect.get_annotations(kind).items() if "ClassVar" not in str(hint)}
            if not vars(kind).get("__dataclass_fields__") and (declared or vars(kind).keys() & vars(self).keys()):
                raise InputError(f"{kind.__name__} has settings, so it needs @dataclass(frozen=True, kw_only=True)")
        require_range(self, "steps batch_size accumulate eval_every checkpoint_every model_shards workers", 1)
        for name, group in (("early_stopping", EarlyStopping), ("weight_average", WeightAverage)):
            if not isinstance(getattr(self, name), group):
                raise InputError(f"{name} must be an em.{group.__name__}, got {getattr(self, name)!r}")
        require_range(self, "eval_examples", 0)
        require_range(self, "seed", 0, 2**31 - 1)
        if self.batch_size % self.accumulate:
            raise InputError(f"accumulate must divide batch_size, {self.batch_size}, got {self.accumulate}")

    def build(self, facts: Facts, rngs: nnx.Rngs) -> nnx.Module:
        """A new model. `Fold.inputs` and a candidate's values come as further keywords, which need defaults."""
        raise NotImplementedError(f"{type(self).__name__} needs a method build(self, facts, rngs)")

    def loss(self, model: Any, batch: Any, key: PRNGKeyArray) -> Array | tuple[Array, dict[str, Any]]:
        """The batch's mean loss, alone or with a dict of metrics. `Descent`s among those are checked."""
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(self, model, batch, key)")

    def open_data(self, facts: Facts | None = None) -> Any:
        """The task's own data, in any form that `em.fit` takes but a path. By default the images at `self.data`.

        `facts` are given when it must fit a trained model.
        """
        if self.data is None:
            raise InputError("this task has no data of its own: pass --data, or give em.fit a source")
        return open_images(self.data)

    def conform(self, data: Dataset, facts: Facts) -> Dataset:
        """Data to evaluate on, with its classes, columns or symbols numbered as the trained model's were."""
        return data

    def split(self, data: Dataset) -> Sequence[Fold]:
        """The folds, whose models train side by side. By default one, from the data's own splits.

        A missing test or validation split is a tenth of the training data, up to 1,000 examples. Copies of an example
        stay together, as does a group, and the run of `start_from` was trained on none of them. A split that the data
        gives loses the examples that have a copy, or one of their group, in the training data.
        """
        data = labelled_only(data) if self.uses_labels else data
        given = Fold.given(data)
        together = np.arange(len(given.train))
        if data.needs_audit and data.audit == "full":
            data = data if data.hashes is not None else dataclasses.replace(data, hashes={})
            (given,) = without_copies(self, data, [given], content=(content := not is_large(data)))
            together = clusters(keys(self, data, given.train, content=content))
        missing = [name for name in ("test", "validation") if name not in data.splits]
        for number, name in enumerate(missing):
            rest, seen = given.train, None
            if isinstance(data, PartlySeen):
                seen = among(hashed(self, data, rest), data.seen)
            held = hold_out(together, min(max(len(rest) // 10, 1), 1000), name, len(missing) - number, seen)
            given, together = given.holding_out(name, held), together[~held]
        return [given.capped(self.eval_examples)]

    def test_source(self, data: Dataset) -> Any:
        """What a trained model is scored on in other data than its own: the test split, or else all of it."""
        data = labelled_only(data) if self.uses_labels else data
        return at_most(data.splits.get("test", data.splits["train"]), self.eval_examples)

    def example_identity(self, example: Any) -> Any:
        """The arrays by which an example is known again in other data. Leave out what may change, such as padding.

        By default all but its "label", which other data may number differently.
        """
        unlabelled = isinstance(example, Mapping) and len(example) > 1
        return {name: value for name, value in example.items() if name != "label"} if unlabelled else example

    def fingerprints(self, source: Any) -> Fingerprints:
        """Hashes of each example. One that shares any with the training data does not count as held out."""
        return fingerprint_each(source, self.example_identity, self.workers)

    def hashes_each_example(self) -> bool:
        """Whether an example has one fingerprint, which is the same in whatever source it lies."""
        return type(self).fingerprints is Task.fingerprints

    def without_examples(self, source: Any, seen: Bool[np.ndarray, " examples"]) -> Any:
        """The source without the examples that are marked, in the order of `fingerprints`."""
        if isinstance(source, Subset):
            return Subset(source.source, source.indices[~seen])
        return Subset(source, np.flatnonzero(~seen))

    def describe(self, data: Dataset, fold: Fold) -> Facts:
        """What `build` must know about the data, as JSON. It is stored, so a run loads without its data."""
        shape = jax.tree.map(lambda values: list(values.shape[1:]), take(fold.train, np.arange(1)))
        return {"shape": shape, "classes": list(data.classes)}

    def candidates(self) -> Sequence[Mapping[str, float]]:
        """Values for `build` to try side by side on every fold. `select` picks one for each fold."""
        return [{}]

    def augmentation(self) -> Augmentation | None:
        """A random change to a training example, `fn(example, numpy_generator)`, run ahead of the device."""
        return None

    def packer(self, facts: Facts) -> Packer | None:
        """For examples of unequal size: `fn(lists, slots)`, from lists of up to `slots` examples to packs.

        It returns arrays with one row for each list, in as few distinct shapes as it can. A batch is then
        a stack of packs, one for each device, and `score` gets and gives the axes (packs, slots).
        """
        return None

    def score(self, model: Any, batch: Any, keys: PRNGKeyArray) -> dict[str, Any]:
        """Arrays with one entry per example, for `summarise`, and any `Descent`s to check.

        `keys` has one key per example, the same in every run. The default is each example's loss and metrics.
        """

        def one(model: Any, example: Any, key: PRNGKeyArray) -> dict[str, Any]:
            loss, metrics = with_metrics(self.loss(model, jax.tree.map(lambda a: a[None], example), key))
            return {"loss": loss, **metrics}

        # Each example gets its own copy of the model, whose state its loss may change.
        graph, state = nnx.split(model)
        return jax.vmap(lambda *inputs: one(nnx.merge(graph, state, copy=True), *inputs))(batch, keys)

    def summarise(self, values: Mapping[str, np.ndarray]) -> Scores:
        """A split's scores from what `score` gave for all its examples. By default, the means."""
        return {name: float(np.mean(value, dtype=float)) for name, value in values.items()}

    def baselines(self, fold: Fold, facts: Facts) -> Mapping[str, Scores]:
        """The test scores of methods that need no training loop."""
        return {}

    def rivals(self) -> Mapping[str, "Task"]:
        """Baselines that need training. Each gets the same data, and a run folder under `baselines/`."""
        return {}

    def about(self) -> About:
        """The model, data, scores and baselines in words, for the report."""
        return About()

    def count_examples(self, source: Any) -> int:
        """The size of one of a fold's sources, in the unit that `About.examples` names."""
        return len(source)

    def flops(self, model: Any) -> int | None:
        """The operations in one prediction, for `results.json`; None if they are not counted."""
        return None

    def study(self, models: Sequence[Any], folds: Sequence[Fold]) -> Mapping[str, Any]:
        """What `results.json` has under "study", from every fold's model."""
        return {}

    def findings(self, study: Mapping[str, Any]) -> Sequence[str]:
        """What the result of `study` shows, as paragraphs for the report."""
        return ()

    def study_figures(self, study: Mapping[str, Any]) -> Mapping[str, "Figure"]:
        """Figures of the result of `study`, which the report shows after `figures`."""
        return {}

    def files(self, models: Sequence[Any], folds: Sequence[Fold]) -> Mapping[str, str]:
        """Text files for the run folder, by name, from every fold's model."""
        return {}

    def figures(self, model: Any, fold: Fold) -> Mapping[str, "Figure"]:
        """Figures of the first fold's model, by file name. A figure's label is its caption in the report."""
        return {}

    def unused_settings(self) -> dict[str, str]:
        """The settings that the others leave without effect, each with its condition, such as "without masks".

        `em.fit` refuses one that differs from its default, unless a baseline uses it.
        """
        return {}

    def with_descent(self, *, steps: int | None, rule: str | None, restarts: int | None) -> "Task":
        """The task whose model descends in another way, for `Run.evaluate`. The weights stay the stored ones.

        Args:
            steps: The length of each descent, or None to keep it.
            rule: "fixed", "backtracking", "accelerated" or "lbfgs", or None to keep it.
            restarts: The number of starts, of which the lowest final energy wins, or None to keep it.
        """
        asked = {"--descent-steps": steps, "--rule": rule, "--restarts": restarts}
        if flags := [flag for flag, value in asked.items() if value is not None]:
            raise InputError(f"this model of {task_name(self)} cannot honour {' or '.join(flags)}.")
        return self

    def migrate_settings(self, table: dict[str, Any]) -> dict[str, Any]:
        """A recipe of format 1 under today's names. `table` is a copy of its nested tables, and may be changed."""
        return table

    def former_defaults(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """What a migrated recipe of format 1 means by leaving a setting out, where that is not today's default.

        The result is nested like `table`, and "None" stands for None.
        """
        return {}

    def defaults_until_format_2(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that formats 1 and 2 had and today's has not, under dotted names such as "model.dim".

        `table` has the settings that the recipe states. For format 1, `former_defaults` has the last word.
        """
        return {}

    def base_scores(self, folds: Sequence[Fold]) -> Mapping[str, Any] | None:
        """For a task that improves on a trained model: its `Run.scores`, which are stored as the baseline "base"."""
        return None

    def baseline_start(self, name: str) -> str | None:
        """The baseline of `start_from` whose weights this task's baseline starts from, or None for its main model."""
        return name

    def with_absolute_paths(self) -> Self:
        """With absolute paths, so that a run can be scored and resumed from any folder."""
        return dataclasses.replace(self, data=absolute(self.data), start_from=absolute(self.start_from))

    def build_optimizer(self, own: optax.GradientTransformation | None = None) -> optax.GradientTransformation:
        """What updates the weights. `own` is the optimiser that was passed to `em.fit`."""
        return own or self.optimizer.build(self.steps)

    def initial_model(self, facts: Facts, fold: Fold, start: Any) -> nnx.Module | None:
        """A model whose arrays replace those of the same name before the first step. `start` is `start_from`'s."""
        return None

    def require_trainable(self, fold: Fold) -> None:
        """Refuse a fold that cannot be trained on."""
        if not all(map(len, (fold.train, fold.validation, fold.test))):
            raise InputError("the training, validation and test data each need at least one example")


def absolute(path: str | None) -> str | None:
    """A local path in full. Anything else stays as it is."""
    local = path is not None and os.path.exists(os.path.expanduser(path))
    return os.path.abspath(os.path.expanduser(path or "")) if local else path


def task_name(task: Task) -> str:
    """The name under which a run records its task. A subclass does not inherit a built-in name."""
    kind = type(task)
    return vars(kind).get("short_name") or f"{kind.__module__}:{kind.__qualname__}"


def about_task(task: Task) -> About:
    """`Task.about`, in which the score that `select` names is better in the direction that it selects."""
    about = task.about()
    if not isinstance(about, About):
        raise InputError(f"about must return an em.About, got {type(about).__name__}")
    if task.select is None:
        return about
    key = task.select.removeprefix("-")
    label = dataclasses.replace(about.label(key), better="higher" if key == task.select else "lower")
    return about.updated(labels={key: label})


def main_score(task: Task, scores: Mapping[str, Any]) -> str | None:
    """The key of the score that a run is judged by: the one that `select` names, or else the first."""
    selected = (task.select or "").removeprefix("-")
    return selected if selected in scores else next(iter(scores), None)


def is_built_in(task: Task | type) -> bool:
    """Whether this very class, and not only a base of it, is one of the library's tasks."""
    return bool(vars(task if isinstance(task, type) else type(task)).get("short_name"))


def ranking(task: Task, scores: Mapping[str, Any]) -> str | None:
    """The score by which models are compared, with a leading "-" if lower is better.

    It is the one that `select` names, or else the first whose direction `Task.about` gives.
    """
    label = about_task(task).label
    directed = ("-" * (label(key).better == "lower") + key for key in scores if label(key).better)
    return task.select or next(directed, None)


def keeps_best(task: Task) -> bool:
    """Whether a run is scored by the weights that were best on validation data, and not by its last."""
    return bool(task.select or task.early_stopping.patience)


def has_weight_source(task: Task) -> bool:
    """Whether the task starts from weights that are not random."""
    return any(operator.attrgetter(name)(task) is not None for name in task.weight_sources)


def with_metrics(result: Any) -> tuple[Array, dict[str, Any]]:
    """What `Task.loss` returned, as a scalar and a dict."""
    loss, metrics = result if isinstance(result, tuple) else (result, {})
    if np.shape(loss) != () or not isinstance(metrics, Mapping):
        raise InputError(
            "loss must return a scalar, or a scalar and a dict of metrics, "
            f"got shape {np.shape(loss)} and {type(metrics).__name__}"
        )
    if taken := sorted(_LOGGED & metrics.keys()):
        raise InputError(f"the training loop logs its own {taken[0]!r}; give your metric another name")
    return loss, dict(metrics)
