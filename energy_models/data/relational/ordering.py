"""Random objects in a hidden order: pairs to compare, and sequences to sort."""

import numpy as np
from jaxtyping import Float, Int

from energy_models.data.source import Dataset, Example
from energy_models.data.wrapping import Columns

LENGTH = 10
_PAIRS = {"train": 2015, "validation": 605, "test": 1412}
_SEQUENCES = {"train": 10_000, "validation": 500, "test": 2_000}
_PERMUTED = (2, 0, 3, 1)


def ordered_pairs() -> Dataset:
    """All 4,032 pairs of 64 objects, labelled 1 if the first comes first. A pair's reverse may be in another split."""
    rng = np.random.default_rng(2)
    objects = rng.standard_normal((64, 32), np.float32)
    pairs = rng.permutation(np.argwhere(~np.eye(64, dtype=bool)))
    parts = np.split(pairs, np.cumsum(list(_PAIRS.values()))[:-1])
    splits = {
        name: Columns({"objects": objects[part], "label": np.int32(part[:, 0] < part[:, 1])})
        for name, part in zip(_PAIRS, parts, strict=True)
    }
    return Dataset("generated", dict(splits), ("later", "earlier"), (2, 32), "order-1")


def sorting(*, permuted: bool = False) -> Dataset:
    """Ten of 48 objects (a, b), to be ranked by a and then by b. `permuted` changes the order of the four a's."""
    rng = np.random.default_rng(3)
    first, second = rng.standard_normal((4, 4), np.float32), rng.standard_normal((12, 8), np.float32)
    first = first[list(_PERMUTED)] if permuted else first
    objects = np.concatenate([first.repeat(12, axis=0), np.tile(second, (4, 1))], axis=1)
    splits = {
        name: Sequences(objects, np.random.default_rng((3, permuted, n)).random((count, 48)).argsort()[:, :LENGTH])
        for n, (name, count) in enumerate(_SEQUENCES.items(), 1)
    }
    digest = f"sort-1{'-permuted' * permuted}"
    return Dataset("generated", dict(splits), tuple(map(str, range(LENGTH))), (LENGTH, 12), digest)


class Sequences:
    """Examples {"source", "target"}: objects, and their places from the lowest rank to the highest."""

    def __init__(self, objects: Float[np.ndarray, "48 12"], ranks: Int[np.ndarray, "count 10"]) -> None:
        self.objects, self.ranks = objects, ranks

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, index: int) -> Example:
        return self.take(np.asarray(index))

    def take(self, indices: Int[np.ndarray, "*B"]) -> Example:
        ranks = self.ranks[indices]
        return {"source": self.objects[ranks], "target": ranks.argsort().astype(np.int32)}
