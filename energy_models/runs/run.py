"""Opening a run folder."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath

from energy_models.data import Dataset
from energy_models.data.wrapping import as_dataset
from energy_models.errors import InputError
from energy_models.nn import ImageCompleter, load_et_checkpoint
from energy_models.tasks.lookup import find_task
from energy_models.training.checkpoints import Best, Checkpoints
from energy_models.training.devices import Devices
from energy_models.training.folder import RunFolder
from energy_models.training.metrics import read_metrics
from energy_models.training.models import Models, Weights
from energy_models.training.recipes import FORMAT, stored_task
from energy_models.training.scoring import Scorer, descent_verdict, over_folds
from energy_models.training.task import Facts, Fold, Task, task_name

Model = TypeVar("Model")


class Run:
    """A run folder, finished or not, as `em.fit` and `em.load` return it. Files are read on first use.

    Attributes:
        path: The folder.
        task: The task, with the run's settings.
    """

    def __init__(self, folder: RunFolder, task: Task) -> None:
        self._folder, self._manifest = folder, folder.manifest()
        self.path: epath.Path = folder.path
        self.task = task

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, task={task_name(self.task)!r})"

    @property
    def results(self) -> dict[str, Any] | None:
        """The content of `results.json`, or None until the run has finished."""
        return self._folder.results()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`, one for each step."""
        return read_metrics(self._folder)

    @property
    def model(self) -> Any:
        """The trained model, in evaluation mode; with cross-validation, the first fold's."""
        return self.models[0]

    @functools.cached_property
    def models(self) -> tuple[Any, ...]:
        """The trained model of each fold."""
        models, (_, weights, merit) = self._models, self._restored
        local = self._devices.to_local(weights)
        return tuple(models.merge(models.pick(local, index)) for index in models.chosen(merit))

    def evaluate(self, data: Any = None) -> dict[str, Any]:
        """Score the newest checkpoint on test data, in the layout of `results.json`. Nothing is written.

        Args:
            data: A path or source, as for `fit`. The default is the run's own. Other data is scored on
                its test split, or as a whole if it has none;
                only in the first case are baselines fitted to it.
        """
        dataset = self.task.conform(self._open(data), self._manifest.facts)
        step, weights, merit = self._restored
        folds, can_fit_baselines = self._folds_of(dataset)
        scores = test_results(Scorer(self._models, self._devices), weights, merit, folds)
        baselines = baseline_results(self.task, folds, self._manifest.facts) if can_fit_baselines else {}
        if self.task._continues and dataset.digest == self._manifest.digest:
            baselines["base"] = (self._folder.read_json("base.json") or {}).get("test", {})
        for name, task in self.task.rivals().items():
            folder = rival_folder(self._folder, name)
            if folder.results() is not None:
                baselines[name] = Run(folder, task).evaluate(dataset)["test"]
        return {"format": FORMAT, "task": task_name(self.task), "steps": step, **scores, "baselines": baselines}

    def _open(self, data: Any) -> Dataset:
        manifest = self._manifest
        if isinstance(data, str | os.PathLike):
            return as_dataset(dataclasses.replace(self.task, data=os.fspath(data)).open_data(manifest.facts))
        if data is not None:
            return as_dataset(data)
        if manifest.own_data:
            raise InputError(f"{self.path}: was trained on data passed from Python, so name the data to score")
        dataset = as_dataset(self.task.open_data(manifest.facts))
        if dataset.digest != manifest.digest:
            raise InputError(
                f"{self.task.data}: has changed since {self.path} was trained. To score it anyway, name it as the data."
            )
        return dataset

    def _folds_of(self, data: Dataset) -> tuple[Sequence[Fold], bool]:
        count = self._manifest.folds
        if data.digest == self._manifest.digest or (count == 1 and "test" in data.splits):
            return self.task.split(data), True
        return [Fold(None, None, self.task.test_source(data))] * count, False

    @functools.cached_property
    def _models(self) -> Models:
        return Models(self.task, self._manifest.facts, self._manifest.folds)

    @functools.cached_property
    def _devices(self) -> Devices:
        return Devices()

    @functools.cached_property
    def _restored(self) -> tuple[int, Weights, np.ndarray | None]:
        """The newest checkpoint's step, the weights to use, and each model's validation merit."""
        weights, shape = self._models.abstract, self._models.shape
        best = Best(weights, *(jax.ShapeDtypeStruct(shape, kind) for kind in (np.float32, np.int32)))  # type: ignore[arg-type]
        like = {"best": best} if self.task.select else {"weights": weights}
        if self._folder.checkpoints.exists():
            with Checkpoints(self._folder.checkpoints, read_only=True) as checkpoints:
                if checkpoints.latest is not None:
                    items = checkpoints.restore(self._devices.place(like, {}))
                    return checkpoints.latest, *weights_to_use(items.get("weights"), items.get("best"))
        raise InputError(f"{self.path}: has no checkpoint yet.")


def load(run: str | os.PathLike[str], *, task: Task | type[Task] | None = None) -> Run:
    """Open a run folder. Its data is not needed.

    Args:
        run: The folder, local or `gs://`.
        task: The class of your own task. By default the module that `config.toml` names is imported.
    """
    folder = RunFolder(run)
    folder.manifest()
    name, table = folder.recipe()
    return Run(folder, stored_task(task or find_task(name), table))


def load_completer(path: str | os.PathLike[str]) -> ImageCompleter:
    """The model of an image-completion run, or of the authors' checkpoint file."""
    if epath.Path(path).expanduser().is_file():
        return load_et_checkpoint(path)
    return load_model(path, ImageCompleter, "complete images")


def load_model(path: str | os.PathLike[str], kind: type[Model], purpose: str) -> Model:
    """A run's model, which must be of a kind that serves a command's purpose."""
    run = load(path)
    if not isinstance(run.model, kind):
        raise InputError(f"{path}: is a run of {task_name(run.task)}, whose model does not {purpose}.")
    return run.model


def rival_folder(folder: RunFolder, name: str) -> RunFolder:
    """Where a trained baseline keeps its own run."""
    return RunFolder(folder.path / "baselines" / name)


def weights_to_use(last: Any, best: Best | None) -> tuple[Weights, np.ndarray | None]:
    """The best weights and their merits if the task selects, else the last weights."""
    return (last, None) if best is None else (best.weights, np.asarray(best.merit))


def test_results(scorer: Scorer, weights: Weights, merit: np.ndarray | None, folds: Sequence[Fold]) -> dict[str, Any]:
    """The test scores of each fold's chosen model, and the verdict on their descents."""
    models = scorer.models
    chosen, values = models.chosen(merit), scorer.values(weights, [fold.test for fold in folds])
    scores = [scorer.scores(values[index]) for index in chosen]
    sources = {id(fold.test): fold.test for fold in folds}  # seeds share theirs
    results: dict[str, Any] = {"test": over_folds(scores), "test_examples": sum(map(len, sources.values()))}
    if verdict := descent_verdict([values[index] for index in chosen], [id(fold.test) for fold in folds]):
        results["descent"] = verdict
    if models.shape:
        picks = (models.candidates[index % len(models.candidates)] for index in chosen)
        results["folds"] = [
            score | ({"chosen": dict(pick)} if pick else {}) for score, pick in zip(scores, picks, strict=True)
        ]
    return results


def baseline_results(task: Task, folds: Sequence[Fold], facts: Facts) -> dict[str, Any]:
    """The test scores of the baselines that need no training loop."""
    by_fold = [task.baselines(fold, facts) for fold in folds]
    return {name: over_folds([fold[name] for fold in by_fold]) for name in by_fold[0]}
