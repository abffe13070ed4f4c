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

from energy_models.data.numerals import parse_columns, parse_number
from energy_models.data.regular import split_regular
from energy_models.data.text import decode, visible
from energy_models.errors import InputError

DELIMITERS = ",;\t|"
HEAD_BYTES = 1 << 16
SAMPLED_ROWS = 60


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
        return f"{self.line(row)}, column {self.header[column] or column + 1!r}"

    def line(self, row: int) -> str:
        return f"{self.name}, line {self.lines[row]}"

    @property
    def first_named(self) -> int:
        """The first column with a name. Any before it is an index."""
        return next(column for column, title in enumerate(self.header) if title)

    def find(self, names: Collection[str]) -> list[int]:
        """The columns with any of these names, whatever their case and punctuation."""
        keys = {key(name) for name in names}
        return [column for column, name in enumerate(self.header) if key(name) in keys]

    def numbers(self, columns: Sequence[int], advice: str = "") -> Float[np.ndarray, "rows columns"]:
        """Finite numbers. `advice` ends the message about a cell that is none."""
        cells = [self.columns[column] for column in columns]
        # Semicolons are what spreadsheets write where the comma marks decimals.
        usual = "" if self.delimiter == ";" else "."
        return parse_columns(cells, len(self.lines), usual, lambda row, at: self.where(row, columns[at]), advice)


def key(name: str) -> str:
    """What "Bag ID", "bag_id" and "bag.id" share."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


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
