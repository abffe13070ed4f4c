"""`classify`: an Associative Transformer, a ViT or an Energy Transformer classifies a user's images."""

from dataclasses import dataclass, field, replace

from energy_models.data import Dataset
from energy_models.errors import InputError
from energy_models.problems.classification import ImageClassification
from energy_models.tasks.objectives.classifying import Classifying
from energy_models.training.optimizer import AdamW
from energy_models.training.task import Facts

_MUON = 3.0


class _DefaultMuon(float):
    """A default that follows `model.pretrained`, unlike a number that the user gave."""


@dataclass(frozen=True, kw_only=True)
class Classify(Classifying, ImageClassification):
    """Classify labelled images, beside a ViT of equal size. Without --data, on generated triangles."""

    short_name = "classify"

    optimizer: AdamW = field(default_factory=lambda: AdamW(learning_rate=2e-3, muon=_DefaultMuon(_MUON)))

    def __post_init__(self) -> None:
        if isinstance(getattr(self.optimizer, "muon", None), _DefaultMuon):
            # Orthogonalising a pretrained model's large matrices makes a step on a CPU three times as long.
            muon = _DefaultMuon(_MUON if getattr(self.model, "pretrained", None) is None else 0)
            object.__setattr__(self, "optimizer", replace(self.optimizer, muon=muon))
        super().__post_init__()

    def open_data(self, facts: Facts | None = None) -> Dataset:
        if facts is None and self.model.pretrained is not None:
            if self.data is None:
                raise InputError("model.pretrained needs images to train on: pass --data")
            architecture, pixels = self.model.checkpoint()
            size, channels = self.image_size or pixels.size, self.channels or architecture.channels
            return self.read_images(self.data, size, channels, self.label_column)
        return super().open_data(facts)
