"""`sort-of-clevr`: the image classifiers answer questions about scenes of six coloured shapes."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from energy_models.data import Dataset, Subset, sort_of_clevr
from energy_models.errors import InputError
from energy_models.problems.classification import COUNTED_LABELS, labels_in
from energy_models.tasks.models.classifiers import ClassifierSettings
from energy_models.tasks.objectives.classifying import Classifying
from energy_models.training.optimizer import AdamW
from energy_models.training.report_labels import About, Label
from energy_models.training.task import Facts, Fold, Scores


@dataclass(frozen=True, kw_only=True)
class SortOfClevr(Classifying):
    """Answer questions about generated scenes of six coloured shapes, beside a ViT of equal size."""

    short_name = "sort-of-clevr"

    steps: int = 7000
    """Optimiser updates. A larger number extends a finished run."""
    batch_size: int = 32
    """Questions per update. Their tokens compete to write a workspace's memory."""
    optimizer: AdamW = field(default_factory=lambda: AdamW(muon=3.0))
    model: ClassifierSettings = field(
        default_factory=lambda: ClassifierSettings(
            patch_size=15, dim=64, hidden=128, memories=128, head="mean", norms="all", positions=True
        )
    )
    questions: sort_of_clevr.Questions = "relational"
    """The questions to train and test on."""

    def about(self) -> About:
        asked = {
            "shape": "an object's shape",
            "left": "whether it is on the left",
            "top": "whether it is at the top",
            "nearest": "the nearest object's shape",
            "farthest": "the farthest object's shape",
            "count": "how many have its shape",
        }
        labels = {key: Label(f"accuracy on {what}") for key, what in asked.items()}
        return (
            super()
            .about()
            .updated(
                goal="answer questions about a scene of six coloured shapes",
                data="Sort-of-CLEVR, whose scenes and questions are generated",
                examples="questions",
                labels=labels | {"blind": Label("blind guess", "the commonest answer to each kind of question")},
            )
        )

    def open_data(self, facts: Facts | None = None) -> Dataset:
        self.require_no_data()
        if self.model.pretrained is not None:
            raise InputError("a pretrained model has no place for a question, so sort-of-clevr cannot use one")
        return sort_of_clevr.sort_of_clevr(self.questions)

    def split(self, data: Dataset) -> Sequence[Fold]:
        # The first examples: evenly spaced ones could all be the same question.
        held_out: Any = {name: self._first(data.splits[name]) for name in ("validation", "test")}
        return super().split(dataclasses.replace(data, splits=data.splits | held_out))

    def summarise(self, values: Mapping[str, np.ndarray]) -> Scores:
        correct, kinds = values["accuracy"], values["subtype"]
        by_kind = {sort_of_clevr.SUBTYPES[kind]: float(correct[kinds == kind].mean()) for kind in np.unique(kinds)}
        return {"accuracy": float(correct.mean()), **by_kind}

    def baselines(self, fold: Fold, facts: Facts) -> Mapping[str, Scores]:
        """The commonest answer to each subtype of question, which needs no image."""
        train = Subset(fold.train, np.arange(min(len(fold.train), COUNTED_LABELS)))
        counts = np.zeros((len(sort_of_clevr.SUBTYPES), len(facts["classes"])))
        np.add.at(counts, (labels_in(train, "subtype"), labels_in(train)), 1)
        kinds = labels_in(fold.test, "subtype")
        return {
            "blind": self.summarise({"accuracy": counts.argmax(1)[kinds] == labels_in(fold.test), "subtype": kinds})
        }

    def _first(self, source: Any) -> Subset:
        return Subset(source, np.arange(len(source))[: self.eval_examples or None])
