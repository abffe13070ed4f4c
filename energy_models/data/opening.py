"""Opens images that are stored as bytes in an .npz file."""

import dataclasses
import hashlib
import io
import os

import numpy as np
from etils import epath

from energy_models.data.source import Dataset, Example, Source

FASHION_MNIST_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


@dataclasses.dataclass
class _Images:
    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Example:
        return {key: value[0] for key, value in self.take(np.array([index])).items()}

    def take(self, indices: np.ndarray) -> Example:
        return {"image": self.images[indices] / np.float32(255), "label": self.labels[indices].astype(np.int32)}


def open_images(
    source: str | os.PathLike[str], *, size: int | None = None, channels: int | None = None
) -> Dataset:
    content = epath.Path(source).read_bytes()
    arrays = np.load(io.BytesIO(content))
    splits: dict[str, Source] = {}
    for name in ("train", "test"):
        images = arrays[f"{name}_images"]
        splits[name] = _Images(images.reshape(*images.shape[:3], -1), arrays[f"{name}_labels"])
    classes = tuple(map(str, range(int(arrays["train_labels"].max()) + 1)))
    shape = splits["train"][0]["image"].shape
    return Dataset("arrays", splits, classes, shape, hashlib.sha256(content).hexdigest())


def fashion_mnist() -> Dataset:
    sample = open_images(epath.Path(__file__).parent / "samples" / "fashion_mnist.npz")
    return dataclasses.replace(sample, classes=FASHION_MNIST_CLASSES)
