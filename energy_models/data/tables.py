"""Delimited tables with a header, as spreadsheets, pandas, R and people save them."""

import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from energy_models.data.regular import split_regular
from energy_models.data.text import decode
from energy_models.errors import InputError

DELIMITERS = ",;\t|"
HEAD_BYTES = 1 << 16
SAMPLED_ROWS = 60
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"})

_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060\xad]")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
SIGNS = str.maketrans("−–‐‑－＋．，０１２３４５６７８９", "-----+.,0123456789")
_PLAIN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([., '’])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 may be above a thousand or below two

Row = tuple[int, list[str]]


@dataclasses.dataclass(frozen=True)
class Table:
    """Cells as text, without padding. `lines` has the line on which each row starts; an unnamed column's name is ""."""

    name: str
    header: list[str]
    columns: list[Sequence[str]]
    lines: Sequence[int] | Int[np.ndarray, " rows"]
    delimiter: str

    def where(self, row: int, column: int) -> str:
        return f"{self.name}, line {self.lines[row]}, column {self.header[column] or column + 1!r}"

    def find(self, names: Collection[str]) -> list[int]:
        """The columns with any of these names, whatever their case and punctuation."""
        keys = {key(name) for name in names}
        return [column for column, name in enumerate(self.header) if key(name) in keys]

    def numbers(self, columns: Sequence[int], advice: str = "") -> Float[np.ndarray, "rows columns"]:
        """Finite numbers. `advice` ends the message about a cell that is none."""
        values = np.empty((len(self.lines), len(columns)))
        marks: dict[int, set[str]] = {}
        for at, column in enumerate(columns):
            cells = self.columns[column]
            try:
                values[:, at] = [float(cell) for cell in cells]
                plain = np.isfinite(values[:, at]).all() and "_" not in "".join(cells)  # float() takes 1_2 for 12
            except ValueError:
                plain = False
            if plain:
                marks[column] = {"."} if any("." in cell and not _EITHER.fullmatch(cell) for cell in cells) else set()
                continue
            parsed = [parse_number(cell) for cell in cells]
            values[:, at], marks[column] = [value for value, _ in parsed], {mark for _, mark in parsed if mark}
            for row in np.flatnonzero(~np.isfinite(values[:, at]))[:1]:
                fault = "is a missing value" if cells[row].casefold() in MISSING else "is not a finite number"
                raise InputError(f"{self.where(row, column)}: {cells[row][:60]!r} {fault}. {advice}".strip())
        overall = set().union(*marks.values()) or (set() if self.delimiter == ";" else {"."})
        for at, column in enumerate(columns):
            for row in self._thousands(column, marks[column] or overall):
                values[row, at] = round(1000 * values[row, at])
        return values

    def _thousands(self, column: int, decimal: set[str]) -> Iterator[int]:
        """The rows in which 1,234 or 1.234, so far read as a fraction, is above a thousand. Other cells must tell."""
        text = "".join(self.columns[column])
        doubtful = {mark for mark in ".," if decimal != {mark} and mark in text}
        cells = [_ascii(cell) for cell in self.columns[column]] if doubtful else []
        grouping = {match[1] for cell in cells if (match := _GROUPED.fullmatch(cell)) and not _EITHER.fullmatch(cell)}
        for row, cell in enumerate(cells):
            if (match := _EITHER.fullmatch(cell)) and match[1] in doubtful:
                if match[1] not in grouping - decimal:
                    raise InputError(
                        f"{self.where(row, column)}: in {cell!r}, {match[1]!r} could mark decimals or thousands. "
                        "Save the table with commas between columns, decimal points and no thousands separators."
                    )
                yield row


def _ascii(cell: str) -> str:
    return cell if cell.isascii() else cell.translate(SIGNS)


def key(name: str) -> str:
    """What "Bag ID", "bag_id" and "bag.id" share."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def parse_number(cell: str) -> tuple[float, str]:
    """The value, NaN for no number, and the decimal mark if the cell alone proves it."""
    cell = _ascii(cell)
    if len(cell) > 400:  # bounds the patterns' backtracking
        return np.nan, ""
    if _PLAIN.fullmatch(cell):
        mark = "" if _EITHER.fullmatch(cell) else "," if "," in cell else "." if "." in cell else ""
        return float(cell.replace(",", ".")), mark
    if match := _GROUPED.fullmatch(cell):
        return float(cell.replace(match[1], "").replace(",", ".")), match[2] or ""
    return np.nan, ""


def is_table(head: bytes) -> bool:
    """Whether a file's first `HEAD_BYTES` are delimited text, in any encoding that `decode` reads."""
    text = head.replace(b"\0", b"")
    if text.lstrip().startswith((b"{", b"<")):  # JSON and XML have commas too
        return False
    is_text = 4 * len(text) >= len(head) and not re.search(rb"[\x01-\x08\x0e-\x19]", text[:64])
    controls = len(re.findall(rb"[\x01-\x08\x0e-\x19]", text))  # letters beyond Latin in UTF-16 give a few
    marked = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    return (marked or (is_text and controls <= 1 + len(text) // 50)) and any(
        text.count(delimiter) >= 3 for delimiter in DELIMITERS.encode()
    )


def visible(text: str) -> str:
    """Without the marks that pasting leaves and an editor does not show."""
    text = _COLOUR.sub("", text)
    if text.isascii():
        return text
    return re.sub("[\xa0\u2009\u202f]", " ", _INVISIBLE.sub("", unicodedata.normalize("NFC", text)))


def read_table(content: bytes, name: str, expected: Collection[str] = ()) -> Table:
    """Parses a table. `expected` names of columns help to tell the header from titles above it."""
    return parse_table(visible(decode(content, name)), name, expected)


def parse_table(text: str, name: str, expected: Collection[str] = ()) -> Table:
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*\n', text, re.IGNORECASE):
        delimiter, text = declared[1], text[declared.end() - 1 :]
    else:
        delimiter = max(DELIMITERS, key=lambda candidate: _fit(text[: 16 * HEAD_BYTES], candidate))
    if cut := text.find("\n", 16 * HEAD_BYTES) + 1:  # a long table: its start shows the layout
        with contextlib.suppress(InputError):  # the cut may be the cause; if not, the full reading reports it
            top = _parse(text[:cut], delimiter, name, expected)
            if (rest := split_regular(text[cut:], delimiter, len(top.header))) and top.header[-1] not in rest[0][-1]:
                for cells, first in zip(rest[0], top.columns, strict=True):
                    cells[:0] = first
                lines = np.concatenate([top.lines, rest[1] + text.count("\n", 0, cut) + 1])
                return Table(name, top.header, list(rest[0]), lines, delimiter)
    return _parse(text, delimiter, name, expected)


def _parse(text: str, delimiter: str, name: str, expected: Collection[str]) -> Table:
    rows = list(_rows(text, delimiter, name))
    start = _find_header(rows, {key(column) for column in expected}, name)
    header = rows[start][1]
    rows = [row for row in rows[start + 1 :] if row[1] != header]  # joined files repeat their header
    if not rows:
        raise InputError(f"{name}: has no rows below its header.")
    if all(_width(cells) == len(header) + 1 for _, cells in rows) and len({row[1][0] for row in rows}) == len(rows):
        header = ["", *header]  # R's write.table gives its row names no heading
    header = [header[0].removeprefix("#").strip() or header[0], *header[1 : _width(header)]]  # np.savetxt adds a #
    for line, cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"{name}, line {line}: has {_width(cells)} values, starting with {cells[0][:60]!r}, and the header "
                f"names {len(header)} columns. Every column needs a name, and a value with {delimiter!r} needs quotes."
            )
    columns = zip(*(cells for _, cells in rows), strict=False)
    kept = [(title, cells) for title, cells in zip(header, columns, strict=False) if title or any(cells)]
    return Table(name, [title for title, _ in kept], [cells for _, cells in kept], [row[0] for row in rows], delimiter)


def _rows(text: str, delimiter: str, name: str) -> Iterator[Row]:
    """Every row that is neither empty nor a comment, with its line."""
    line = 1
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for raw in reader:
            # A quote that never closes swallows the rows below it.
            if reader.line_num > line and any(
                cell.count(delimiter) >= max(2, len(raw) - 1) for cell in raw if "\n" in cell
            ):
                raise csv.Error("a quote is not closed")
            cells = [cell.strip() for cell in raw]
            if any(cells) and not (cells[0].startswith(("#", "```")) and not any(cells[1:])):
                yield line, cells
            line = reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise InputError(f"{name}, line {line}: cannot be read as a table: {error}.") from None


def _fit(text: str, delimiter: str) -> float:
    """How often the delimiter occurs in rows of the usual length. Commas count half, as numbers have them too."""
    lengths: collections.Counter[int] = collections.Counter()
    with contextlib.suppress(InputError):  # the full reading reports it
        for _, cells in itertools.islice(_rows(text, delimiter, ""), SAMPLED_ROWS):
            lengths[len(cells)] += 1
    return max((count * (length - 1) for length, count in lengths.items()), default=0) / (2 if delimiter == "," else 1)


def _width(cells: list[str]) -> int:
    return next((len(cells) - at for at, cell in enumerate(reversed(cells)) if cell), 0)


def _find_header(rows: list[Row], expected: set[str], name: str) -> int:
    """The first row with the most expected names or, if none has any, the first that is mostly filled."""
    if not rows:
        raise InputError(f"{name}: the file is empty.")
    sample = [[cell for cell in cells if cell] for _, cells in rows[:SAMPLED_ROWS]]
    usual = collections.Counter(map(len, reversed(sample))).most_common(1)[0][0]
    scores = [(len(expected.intersection(map(key, cells))), 2 * len(cells) > usual) for cells in sample]
    start = scores.index(max(scores))
    for (line, _), cells in zip(rows[:start], sample, strict=False):
        if len(cells) >= usual and 2 * sum(bool(np.isfinite(parse_number(cell)[0])) for cell in cells) >= len(cells):
            raise InputError(f"{name}, line {line}: holds numbers, above the header on line {rows[start][0]}.")
    return start
