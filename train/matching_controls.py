"""Match-to-sample without the pixels: the positive controls of `rmts`, on the same scenes.

energy-models train train.matching_controls:Attributes --out runs/attributes
energy-models train train.matching_controls:Tokens --out runs/tokens

An object is its shape and its colour, each as one of 20 channels. `Attributes` joins the four objects into one token,
which makes the model an MLP. `Tokens` gives each its own, so that attention has to bring a pair together.
Add --same-share 0.5 for the paper's balanced training scenes.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

import energy_models as em
from energy_models.data.scenes import SHAPES, labels
from energy_models.data.source import Columns

TWO_LAYERS = dataclasses.replace(em.tasks.MatchToSample().model, depth=2)


@dataclass(frozen=True, kw_only=True)
class Tokens(em.tasks.MatchToSample):
    tokens: ClassVar[int] = 4

    def open_data(self, facts: Any = None) -> em.data.Dataset:
        scenes: Any = super().open_data({"patch_size": 8})  # of scenes that are never drawn
        splits = {name: self.described(source.objects) for name, source in scenes.splits.items()}
        shape = splits["test"][0]["image"].shape
        return dataclasses.replace(scenes, splits=splits, shape=shape, digest=f"{scenes.digest}-{self.tokens}")

    def described(self, objects: np.ndarray) -> Any:
        """From the shapes and colours (N, 4, 2), images of one row with a pixel for each token."""
        images = np.eye(len(SHAPES), dtype=np.float32)[objects].reshape(len(objects), 1, self.tokens, -1)
        patches = np.broadcast_to(np.arange(4)[:, None] % self.tokens, (len(objects), 4, 1))
        features = {"shape": objects[..., 0], "colour": objects[..., 1], "patches": patches}
        return Columns({"image": images, "label": labels(objects), **features})

    def patch_size(self) -> int:
        return 1

    def about(self) -> em.About:
        return super().about().updated(data="the shapes and colours of generated objects")

    def figures(self, model: Any, fold: Any) -> dict[str, Any]:
        return {}  # there are no pictures to show


@dataclass(frozen=True, kw_only=True)
class Attributes(Tokens):
    tokens = 1

    batch_size: int = 128  # at 32, with the task's model and optimiser, it stays at chance
    optimizer: em.AdamW = field(default_factory=em.AdamW)
    model: em.tasks.ClassifierSettings = TWO_LAYERS
    disentangle: float = 0.0
    pipeline: float = 0.0
