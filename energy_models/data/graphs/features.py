"""Named columns of features, from numbers and from categories."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int, Shaped

from energy_models.data import limits
from energy_models.data.graphs.edges import Where
from energy_models.data.labels import as_text
from energy_models.errors import InputError


@dataclasses.dataclass(frozen=True)
class Features:
    values: Float[np.ndarray, "rows F"]
    names: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Coded:
    """A column of text, in which row `i` holds `texts[codes[i]]`. Rules then run once for each distinct text."""

    texts: list[str]
    codes: Int[np.ndarray, " rows"]

    @classmethod
    def of(cls, cells: Sequence[str] | Shaped[np.ndarray, " rows"]) -> "Coded":
        if isinstance(cells, np.ndarray):
            values, codes = np.unique(cells, return_inverse=True)
            texts = [text.strip() for text in as_text(values).tolist()]
            return cls(texts, codes).renamed(texts)
        first: dict[str, int] = {}  # each text's first row; look-ups take most of a long table's time, so one a cell
        rows = np.fromiter(map(first.setdefault, cells, range(len(cells))), np.int64, len(cells))
        return cls(list(first), (rows == np.arange(len(rows))).cumsum()[rows] - 1)

    def renamed(self, texts: Sequence[str]) -> "Coded":
        """With a new text for each old one. Those that become equal are merged."""
        merged = Coded.of(texts)
        return Coded(merged.texts, merged.codes[self.codes])

    def in_order(self) -> "Coded":
        """Numbers by value and in one spelling, then words by alphabet, so that the order of rows does not matter."""
        same = self.renamed([spelled(text) for text in self.texts])
        texts = sorted(same.texts, key=lambda text: (value if np.isfinite(value := number(text)) else np.inf, text))
        place = {text: code for code, text in enumerate(texts)}
        return Coded(texts, np.array([place[text] for text in same.texts], np.int64)[same.codes])

    def first_row(self, code: int) -> int:
        return int((self.codes == code).argmax())


def number(text: str) -> float:
    """NaN for text that is no number."""
    try:
        return np.nan if "_" in text else float(text.replace("−", "-").replace(",", "."))
    except ValueError:
        return np.nan


def spelled(text: str) -> str:
    """One spelling for 7, 07 and 7.0. Words stay as they are."""
    value = number(text)
    return (str(int(value)) if value.is_integer() else str(value)) if abs(value) < 2**53 else text


def check_room(name: str, rows: int, width: int) -> None:
    if 4 * rows * width > limits.MAX_FEATURE_BYTES:
        raise InputError(
            f"{name}: {rows:,} rows of {width:,} features are past the limit of "
            f"{limits.MAX_FEATURE_BYTES // limits.MIB:,} MiB as float32."
        )


def numbered(width: int) -> tuple[str, ...]:
    return tuple(f"attribute {column + 1}" for column in range(width))


def real(values: Shaped[np.ndarray, "rows F"], where: Where, names: Sequence[str] | None = None) -> Features:
    if values.dtype.kind not in "biuf":
        raise InputError(f"{where(0)}: features must be real numbers, not {values.dtype}.")
    with np.errstate(over="ignore", invalid="ignore"):
        single = values.astype(np.float32, order="C") + np.float32(0)  # −0 becomes 0, for the digest
    if not (finite := np.isfinite(single)).all():
        row, column = divmod(int(finite.argmin()), single.shape[1])
        feature = repr(names[column]) if names else column + 1
        raise InputError(f"{where(row)}: feature {feature} is {values[row, column]}, which is not finite in float32.")
    return Features(single, numbered(single.shape[1]) if names is None else tuple(names))


def one_hot(column: Coded, title: str, name: str) -> Features:
    """A column named `title=text` for each text. An empty cell is in no category."""
    column = column.in_order()
    check_room(name, len(column.codes), len(column.texts))
    values = np.zeros((len(column.codes), len(column.texts)), np.float32)
    values[np.arange(len(values)), column.codes] = 1
    if "" in column.texts:
        values = np.delete(values, column.texts.index(""), axis=1)
    return Features(values, tuple(f"{title}={text}" for text in column.texts if text))


def joined(parts: Sequence[Features], rows: int, name: str) -> Features:
    if len(parts) == 1:
        return parts[0]
    names = tuple(title for part in parts for title in part.names)
    check_room(name, rows, len(names))
    return Features(np.hstack([np.zeros((rows, 0), np.float32), *(part.values for part in parts)]), names)


def or_constant(nodes: Features) -> Features:
    """A model needs something to embed, even where only the structure tells."""
    return nodes if nodes.names else Features(np.ones((len(nodes.values), 1), np.float32), ("constant",))
