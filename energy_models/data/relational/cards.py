"""The game SET: 81 cards, and triples of them."""

import itertools

import numpy as np
from jaxtyping import Bool, Float, Int

from energy_models.data.source import Dataset
from energy_models.data.wrapping import Columns

ATTRIBUTES: Int[np.ndarray, "81 4"] = np.array(list(itertools.product(range(3), repeat=4)), np.int32)
"""Each card's number, colour, fill and shape."""

_SETS = {"train": 700, "validation": 100, "test": 280}
_COLOURS = np.array([(213, 94, 0), (0, 114, 178), (0, 158, 115)], np.float32) / 255


def is_set(triples: Int[np.ndarray, "*B 3"]) -> Bool[np.ndarray, "*B"]:
    """Whether each attribute is the same on all three cards, or different on all."""
    return (ATTRIBUTES[triples].sum(-2) % 3 == 0).all(-1)


def set_triples() -> Dataset:
    """The 1,080 sets and as many other triples. No three cards occur twice, in whatever order.

    An example has the "cards", their "label", and "same": for each pair of cards, which attributes agree.
    """
    rng = np.random.default_rng(4)
    triples = rng.permuted(rng.permutation(np.array(list(itertools.combinations(range(81), 3)), np.int32)), axis=1)
    bounds = np.cumsum(list(_SETS.values()))
    sets, others = (np.split(triples[is_set(triples) == label], bounds) for label in (True, False))
    splits = {}
    for number, name in enumerate(_SETS):
        cards = rng.permutation(np.concatenate([sets[number], others[number]]))
        same = ATTRIBUTES[cards] == ATTRIBUTES[np.roll(cards, 1, axis=1)]
        splits[name] = Columns({"cards": cards, "same": same.astype(np.float32), "label": np.int32(is_set(cards))})
    return Dataset("generated", dict(splits), ("no set", "set"), (3,), "set-1")


def draw_cards() -> Float[np.ndarray, "81 48 32 3"]:
    """One to three diamonds, ovals or bars, in one of three colours: open, striped or solid."""
    down, across = np.mgrid[:48, :32] - np.reshape([23.5, 15.5], (2, 1, 1))
    images = np.ones((81, 48, 32, 3), np.float32)
    for image, (number, colour, fill, shape) in zip(images, ATTRIBUTES, strict=True):
        for centre in 15 * (np.arange(number + 1) - number / 2):
            reach = np.linalg.norm([(down - centre) / 6.5, across / 13], (1, 2, np.inf)[shape], axis=0)
            inside = (False, across % 4 < 1, True)[fill]
            image[(reach <= 1) & ((reach > 0.75) | inside)] = _COLOURS[colour]
    return images
