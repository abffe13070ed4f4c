"""The examples of a text: stretches of its symbols."""

import numpy as np
from jaxtyping import Int

from energy_models.data.characters import Symbols
from energy_models.data.source import Batched, Example
from energy_models.training.fingerprints import PASSAGE, passage_hashes

LONG_REPEAT = 1000
"""A shorter repeat, such as a refrain, belongs to the text."""


def without_long_repeats(symbols: Symbols) -> Symbols:
    """The text with each long passage only where it first stands."""
    hashes = passage_hashes(symbols)
    is_repeat = np.ones(len(hashes), bool)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    runs = np.flatnonzero(np.diff(is_repeat, prepend=False, append=False)).reshape(-1, 2) + np.array([0, PASSAGE - 1])
    kept = np.ones(len(symbols), bool)
    for start, end in runs[runs[:, 1] - runs[:, 0] >= LONG_REPEAT]:
        kept[start:end] = False
    return symbols[kept]


class Windows(Batched):
    """Stretches of `size` symbols from `symbols[start:]`, as {"symbols", "scored"}.

    By default one starts at every place, and all of it is scored. With `stride`, each symbol from
    `start` on is scored in exactly one stretch, which also holds the `size − stride` or more before it.
    """

    def __init__(self, symbols: Symbols, size: int, start: int = 0, stride: int | None = None) -> None:
        self.symbols, self.size, self.start, self.stride = symbols, size, start, stride

    def __len__(self) -> int:
        count = len(self.symbols) - self.start
        return max(count - self.size + 1, 0) if self.stride is None else -(-count // self.stride)

    def take(self, indices: Int[np.ndarray, " B"]) -> Example:
        first = self.start + indices[:, None] * (self.stride or 1)
        end = np.minimum(first + (self.stride or self.size), len(self.symbols))
        places = np.maximum(end - self.size, 0) + np.arange(self.size)
        return {"symbols": self.symbols[places], "scored": (places >= first) & (places < end)}
