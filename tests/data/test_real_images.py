"""Public data sets in `$ENERGY_MODELS_DATA/images/`, where that is set."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

from energy_models.data import open_images, take

ROOT = os.environ.get("ENERGY_MODELS_DATA")
pytestmark = pytest.mark.skipif(not ROOT, reason="ENERGY_MODELS_DATA is not set")

CIFAR = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
PETS = ("Abyssinian", "Bengal", "american_bulldog")
EXPECTED = {
    "cifar-10-binary-subset.tar.gz": ("cifar-10", {"train": 4000, "test": 1000}, CIFAR, 32),
    "cifar10-jpeg.tar.xz": ("image-folder", {"train": 50_000, "test": 10_000}, CIFAR, 32),
    "oxford-iiit-pet-3breeds.tar.gz": ("oxford-pets", {"train": 302, "test": 298}, PETS, 64),
    "pets-class-folders.tar.gz": ("image-folder", {"train": 60}, PETS, 64),
}


@pytest.fixture(scope="module")
def opened():
    return functools.cache(lambda name: open_images(Path(ROOT, "images", name)))


def everything(source):
    return take(source, np.arange(len(source)))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_counts(opened, name):
    kind, splits, classes, side = EXPECTED[name]
    data = opened(name)
    assert (data.kind, data.summary()["splits"], data.classes) == (kind, splits, classes)
    for source in data.splits.values():
        batch = take(source, np.linspace(0, len(source) - 1, 10).astype(int))
        assert batch["image"].shape == (10, side, side, 3)


def test_every_pet_photo_decodes(opened):
    for name, per_class in (("oxford-iiit-pet-3breeds.tar.gz", 200), ("pets-class-folders.tar.gz", 20)):
        labels = np.concatenate([everything(source)["label"] for source in opened(name).splits.values()])
        assert np.bincount(labels).tolist() == [per_class] * 3


@pytest.mark.slow
def test_the_two_copies_of_cifar_agree(opened):
    binary = everything(opened("cifar-10-binary-subset.tar.gz").splits["test"])
    counts = np.bincount(binary["label"])
    assert (counts.min(), counts.max()) == (86, 112)
    jpeg_cats = take(opened("cifar10-jpeg.tar.xz").splits["test"], np.arange(3000, 4000))["image"]
    cat = binary["image"][binary["label"] == CIFAR.index("cat")][0]
    assert ((jpeg_cats - cat) ** 2).mean(axis=(1, 2, 3)).min() < 0.003
