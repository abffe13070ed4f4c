"""Finds the rows that one table's ids name in another."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from energy_models.data.graphs.features import Coded, spelled


def matched(known: Sequence[str], wanted: Coded) -> Int[np.ndarray, " rows"]:
    """Each row's place in `known`, or −1.

    Ids are text, so 007 and 7 can be two nodes. But pandas and spreadsheets turn 007 into 7 and 7 into 7.0, so an id
    that is not there matches the one of equal value, if there is just one.
    """
    exact = {text: code for code, text in enumerate(known)}
    places = [exact.get(text, -1) for text in wanted.texts]
    if -1 in places:
        by_value: dict[str, int] = {}
        for code, text in enumerate(map(spelled, known)):
            by_value[text] = -1 if text in by_value else code
        places = [
            by_value.get(spelled(text), -1) if at < 0 else at for text, at in zip(wanted.texts, places, strict=True)
        ]
    return np.array(places, np.int64)[wanted.codes]


@dataclasses.dataclass(frozen=True)
class NodeIds:
    """The node table's ids. With `owners`, they need only differ within a graph."""

    ids: Coded
    owners: Int[np.ndarray, " n"] | None

    def repeat(self) -> tuple[int, int] | None:
        """The first row that repeats an earlier row's id, and that earlier row."""
        _, first, inverse = np.unique(self._keys(self.ids.codes, self.owners), return_index=True, return_inverse=True)
        rows = np.flatnonzero(first[inverse] != np.arange(len(inverse)))
        return (int(rows[0]), int(first[inverse[rows[0]]])) if len(rows) else None

    def rows(self, wanted: Coded, owners: Int[np.ndarray, " rows"] | None = None) -> Int[np.ndarray, " rows"]:
        """The node that each wanted id names, or −1."""
        codes = matched(self.ids.texts, wanted)
        if self.owners is None:
            row_of = np.full(len(self.ids.texts) + 1, -1)
            row_of[self.ids.codes] = np.arange(len(self.ids.codes))
            return row_of[codes]
        own, keys = self._keys(self.ids.codes, self.owners), self._keys(codes, owners)
        order = np.argsort(own)
        rows = order[np.searchsorted(own[order], keys).clip(max=len(own) - 1)]
        return np.where((own[rows] == keys) & (codes >= 0), rows, -1)

    def _keys(self, codes: Int[np.ndarray, " rows"], owners: Int[np.ndarray, " rows"] | None) -> np.ndarray:
        return codes if owners is None else owners * len(self.ids.texts) + codes
