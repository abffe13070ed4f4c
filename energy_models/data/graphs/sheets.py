"""A table whose columns are claimed one by one for their roles. Those that are left are features."""

import warnings
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from energy_models.data import columns, numerals, splits, tables
from energy_models.data.graphs import features, headers, masks
from energy_models.data.graphs.features import Coded, Features
from energy_models.data.tables import Table
from energy_models.errors import InputError

MAX_CATEGORIES = 256
CATEGORY_WORDS = ("label", "labels", "type", "relation", "category", "kind")  # numbers in such columns are codes
NAME_KEYS = ("name", "title", "displayname")
ADVICE = "If the column is not a feature, name it in --ignore-columns."


class Sheet:
    def __init__(self, table: Table, ignored: Sequence[str]) -> None:
        self.table, self.name = table, table.name
        self.taken = {column for name in ignored for column in columns.matching(table, name)}

    def __len__(self) -> int:
        return len(self.table.lines)

    def where(self, row: int) -> str:
        return self.table.line(row)

    def coded(self, column: int) -> Coded:
        return Coded.of(self.table.columns[column])

    def claim(self, groups: Sequence[Sequence[str]], what: str) -> int | None:
        """The one free column with a usual name."""
        return self._only(columns.usual(self.table, groups, self.taken), what)

    def claim_label(self, name: str | None, groups: Sequence[Sequence[str]]) -> int | None:
        if name:
            return self._only(columns.matching(self.table, name), "label")
        found = columns.usual(self.table, groups, self.taken)
        # Gephi's Label is a caption.
        captions = [at for at in found if self.table.header[at] == "Label" and _are_captions(self.coded(at))]
        if captions and (others := columns.usual(self.table, groups, {*self.taken, *captions})):
            found = others
        return self._only(found, "label")

    def _only(self, found: list[int], what: str) -> int | None:
        self.taken.update(found)
        return columns.only(self.table, found, what, "--ignore-columns")

    def claim_splits(self) -> Bool[np.ndarray, "1 3 n"] | None:
        """From a column of "train", "val" and "test", or from a column of true and false for each."""
        found = [self.claim([names], "mask") for names in masks.MASK_NAMES]
        given = [None if column is None else self._mask(column)[None] for column in found]
        for column in sorted(set(self.table.find(headers.SPLIT_NAMES)) - self.taken):
            cells = self.coded(column)
            names = [splits.split_named(text) for text in cells.texts]
            if not any(names) and tables.key(self.table.header[column]) != "split":
                continue
            for code, text in enumerate(cells.texts):
                if not names[code] and text.casefold() not in {*numerals.MISSING, "none"}:
                    where = self.table.where(cells.first_row(code), column)
                    raise InputError(f"{where}: {text!r} is not train, val or test. {ADVICE}")
            self.taken.add(column)
            if any(names):
                given = [np.array([name == split for name in names])[cells.codes][None] for split in splits.SPLITS]
        return masks.stacked(given, self.name, self.where)

    def _mask(self, column: int) -> Bool[np.ndarray, " n"]:
        cells = self.coded(column)
        plain, true = [columns.plain(text) for text in cells.texts], {"1", *columns.POSITIVE_WORDS}
        for code, text in enumerate(plain):
            if text not in {"", "0", *true, *columns.NEGATIVE_WORDS}:
                raise InputError(f"{self.table.where(cells.first_row(code), column)}: {text!r} is not true or false.")
        return np.array([text in true for text in plain])[cells.codes]

    def features(self, *, in_network: bool) -> Features:
        """Categories first and then numbers, as in the TU format."""
        table, parts, numeric = self.table, [], []
        for column, title in list(enumerate(table.header))[table.first_named :]:
            key = tables.key(title)
            if column in self.taken or headers.is_row_id(title) or key in NAME_KEYS:
                continue
            if not title:
                raise InputError(f"{table.where(0, column)}: the column has no name. Name it or remove it.")
            cells = self.coded(column)
            if _says_nothing(key, cells, in_network) or (title == "Label" and _are_captions(cells)):
                continue
            is_category = title.replace(" ", "_").lower().rpartition("_")[2] in CATEGORY_WORDS
            if not is_category and _are_numbers(cells):
                numeric.append(column)
            elif len(cells.texts) > MAX_CATEGORIES or (len(self) >= 10 and len(cells.texts) > 0.9 * len(self)):
                self._warn(column, f"is left out, as its {len(cells.texts):,} different texts are too many categories")
            else:
                parts.append(features.one_hot(cells, title, self.name))
                self._warn_of_spellings(column, cells)
        features.check_room(self.name, len(self), len(numeric))
        values = table.numbers(numeric, ADVICE)
        for column, series in zip(numeric, values.T, strict=True):
            if columns.counts_rows(series):
                self._warn(column, "is read as a feature, but counts the rows")
        parts.append(features.real(values, self.where, [table.header[column] for column in numeric]))
        return features.joined(parts, len(self), self.name)

    def warn_of_labels(self, owners: Int[np.ndarray, " rows"] | None = None) -> None:
        """A second label would give the answer away. In a set of graphs, that is one that is the same within each."""
        names = headers.NODE_LABELS[0] if owners is None else (*headers.GRAPH_LABELS[0], *headers.GRAPH_LABELS[1])
        for column in columns.usual(self.table, [names], self.taken):
            cells = self.coded(column)
            if owners is None:
                is_label = not _are_captions(cells)
            else:
                is_label = len(np.unique(owners * len(cells.texts) + cells.codes)) == len(np.unique(owners))
            if is_label and len(cells.texts) > 1:
                self._warn(column, "is read as a feature, but looks like the label")

    def _warn_of_spellings(self, column: int, cells: Coded) -> None:
        """They are not merged, since Co is not CO."""
        if pair := columns.lookalikes(cells.texts):
            self._warn(
                column, f"has {pair[0]!r} and {pair[1]!r} as two categories", "If they are one, spell them alike."
            )

    def _warn(self, column: int, what: str, advice: str = ADVICE) -> None:
        warnings.warn(f"{self.name}: column {self.table.header[column]!r} {what}. {advice}", stacklevel=2)


def _are_captions(cells: Coded) -> bool:
    distinct, rows = len(cells.texts), len(cells.codes)
    return cells.texts == [""] or distinct == rows or (distinct > 3 and 2 * distinct > rows)


def _says_nothing(key: str, cells: Coded, in_network: bool) -> bool:
    """Columns that exporters add by themselves."""
    if cells.texts == [""] or (key == "type" and {text.lower() for text in cells.texts} <= {"directed", "undirected"}):
        return True
    if key == "weight":
        return all(features.number(text) == 1 for text in cells.texts)
    # In a set of graphs, a lone category must keep its name, to be matched with another file's.
    return in_network and len(cells.texts) == 1 and key in ("relation", "type", "edgetype", "nodetype", "kind")


def _are_numbers(cells: Coded) -> bool:
    """Whether most cells are. The others are then mistakes to report, not categories."""
    counts = np.bincount(cells.codes)[:1000]
    kinds = [
        0
        if text.casefold() in numerals.MISSING
        else -1
        if np.isnan(numerals.parse_number(text.strip("%$€£ "))[0])
        else 1
        for text in cells.texts[:1000]
    ]
    return 1 in kinds and int(counts @ kinds) >= 0
