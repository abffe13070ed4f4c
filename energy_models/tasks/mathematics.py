"""`math`: an Abstractor answers mathematics questions, character by character."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool

from energy_models.data import Dataset, take
from energy_models.data.questions import ALPHABET, UnknownTopic, open_questions, spell
from energy_models.errors import InputError
from energy_models.nn import Seq2Seq
from energy_models.problems.files import ReadsText
from energy_models.reports.tables import csv_text
from energy_models.tasks.models.relational import SequenceSettings
from energy_models.tasks.objectives.sequences import OnSequences
from energy_models.training.batches import at_most, chunks
from energy_models.training.optimizer import AdamW
from energy_models.training.report_labels import About
from energy_models.training.settings import require_range
from energy_models.training.task import Facts, Fold, Study

_SHOWN_ANSWERS = 100


@dataclass(frozen=True, kw_only=True)
class Mathematics(OnSequences, ReadsText):
    """Answer mathematics questions character by character. Without --data, on small generated problems."""

    short_name = "math"
    entry = "character"

    steps: int = 3000
    """Optimiser updates. A larger number extends a finished run."""
    eval_every: int = 1000
    """Steps between scores on the validation data."""
    optimizer: AdamW = field(default_factory=lambda: AdamW(learning_rate=3e-3, muon=3.0))
    model: SequenceSettings = field(
        default_factory=lambda: SequenceSettings(hidden=128, architecture="d", symbols="retrieved")
    )
    topics: tuple[str, ...] = ()
    """The files to read, such as algebra__linear_1d, or of linear, sequence, derivative and expansion. Default: all."""
    longest_question: int = 0
    """Leave out questions of more characters; 0 keeps all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "longest_question", 0)

    def about(self) -> About:
        goal = "answer mathematics questions, character by character"
        return super().about().updated(goal=goal, data="small generated problems", examples="questions")

    def open_data(self, facts: Facts | None = None) -> Dataset:
        if self.data is None:
            print("No --data was given, so the problems are generated.", file=sys.stderr)
        try:
            return open_questions(self.data, self.topics, self.longest_question, encoding=self.encoding)
        except UnknownTopic:
            if facts is None:
                raise
            # Other data to score has its own topics.
            return open_questions(self.data, (), self.longest_question, encoding=self.encoding)

    def conform(self, data: Dataset, facts: Facts) -> Dataset:
        if self.model.symbols == "learned" and self.model.kind != "transformer" and data.shape[0] > facts["length"]:
            raise InputError(
                f"the model has symbols for questions of {facts['length']} characters, not {data.shape[0]}"
            )
        return data

    def build(self, facts: Facts, rngs: nnx.Rngs) -> Seq2Seq:
        return super().build(facts | {"matched": True}, rngs)

    def example_identity(self, example: Any) -> Any:
        return np.trim_zeros(example["source"], "b")

    def describe(self, data: Dataset, fold: Fold) -> Facts:
        length = take(fold.train, np.arange(1))["source"].shape[1]
        sizes = {"length": length, "inputs": len(ALPHABET), "outputs": len(ALPHABET)}
        return {**sizes, "tokens": True, "topics": list(data.classes)}

    def study(self, models: Sequence[Seq2Seq], folds: Sequence[Fold]) -> Study:
        """Some test questions with the model's answers, as a file."""
        batch = next(chunks(at_most(folds[0].test, _SHOWN_ANSWERS), _SHOWN_ANSWERS))
        given = np.asarray(models[0].generate(batch["source"], batch["target"].shape[1], valid=self.valid(batch)))
        columns = {"question": batch["source"], "answer": batch["target"], "model": given}
        return Study(files={"answers.csv": csv_text({name: map(spell, rows) for name, rows in columns.items()})})

    def valid(self, batch: Any) -> Bool[Array, "B N"]:
        return batch["source"] > 0

    def scored(self, batch: Any) -> Bool[Array, "B T"]:
        """An answer's characters, and its end mark."""
        return jnp.arange(batch["target"].shape[1]) <= (batch["target"] > 0).sum(-1, keepdims=True)
