"""The text files of the TU format: rows of numbers without a header."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from energy_models.data import limits, numerals
from energy_models.data.blobs import unpacked
from energy_models.data.files import Files
from energy_models.data.graphs.features import Coded, number
from energy_models.data.text import decode, visible
from energy_models.errors import InputError

_TOP_ROWS = 12


def read_text(files: Files, index: int) -> str:
    """A graph's text file, which may be compressed."""
    name = files.describe(index)
    limits.check_size(name, files.size(index), limits.MAX_GRAPH_TEXT_BYTES)  # before an archive unpacks it
    return visible(decode(unpacked(files.blob(index), limits.MAX_GRAPH_TEXT_BYTES), name))


class Rows:
    """Blank lines, `#` comments and titles are no rows. A row's line is looked for only when a message needs it."""

    def __init__(self, name: str, text: str) -> None:
        if "#" in text and (match := re.search(r"#(N/A|[A-Z/0]+[!?])", text)):  # it would pass as a comment
            line = text.count("\n", 0, match.start()) + 1
            raise InputError(f"{name}, line {line}: {match[0]!r} is a spreadsheet's error, not a value.")
        if "```" in text or "sep=" in text[:8].lower():
            text = re.sub(r'(?im)^```\w*$|\A"?sep=.*', "", text)
        self.name, self.title_lines = name, self._title_lines(text[: limits.MIB])
        self.text = "\n" * self.title_lines + text.split("\n", self.title_lines)[-1]

    def where(self, row: int) -> str:
        line, _ = next(itertools.islice(self._filled(self.text), max(row, 0), None), (1, ""))
        return f"{self.name}, line {line}"

    def check_length(self, count: int, expected: int, reason: str) -> None:
        if count != expected:
            fault = f"row {expected + 1:,} is one too many" if count > expected else f"ends after {count:,} rows"
            title = f" The text up to line {self.title_lines} was taken for a title." * bool(self.title_lines)
            raise InputError(f"{self.where(min(count - 1, expected))}: {fault}, as {reason}.{title}")

    def numbers(self, width: int | None = None) -> Float[np.ndarray, "rows width"]:
        text = self._spaced()
        if next(self._filled(text), None) is None:
            return np.zeros((0, width or 1))
        with contextlib.suppress(ValueError):
            values = np.loadtxt(io.StringIO(text), ndmin=2)
            if width in (None, values.shape[1]):
                return values
        for line, content in self._filled(text):
            cells = content.split()
            for cell in cells:
                if np.isnan(number(cell)):
                    raise InputError(f"{self.name}, line {line}: {cell[:60]!r} is not a number.")
            if len(cells) != (width := width or len(cells)):
                raise InputError(f"{self.name}, line {line}: has {len(cells)} values, and {width} were expected.")
        raise InputError(f"{self.name}: cannot be read as rows of numbers.")

    def labels(self) -> list[Coded]:
        """Each column of numbers, or one column of words."""
        try:
            values = self.numbers()
        except InputError:
            words = Coded.of([content.strip(' \t,;"') for _, content in self._filled(self.text)])
            is_number = np.array([not np.isnan(number(re.split(r"[\s,;]", word)[0])) for word in words.texts])
            if 2 * is_number[words.codes].sum() > len(words.codes):  # a slip among numbers, not a new category
                raise
            return [words]
        for row in np.flatnonzero(~np.isfinite(values).all(axis=1))[:1]:
            raise InputError(f"{self.where(row)}: the label is missing or not finite.")
        return [Coded.of(column) for column in values.T]

    def _spaced(self) -> str:
        """With spaces between the values. Between semicolons or tabs, a comma is a decimal mark."""
        text = numerals.in_ascii(self.text)
        if ";" in text or "\t" in text:
            text = re.sub(r"(?m)^(?=.*\d[;\t] *[-+\d]).*", lambda line: re.sub(r"(?<=\d),(?=\d)", ".", line[0]), text)
        elif re.search(r"(?m)^-?(?:0|[1-9]\d*),0\d", text) and not re.search(r"[. ]|,.*,", text):
            text = text.replace(",", ".")  # one column, as no whole number is written 05
        return text.translate(str.maketrans(',;"', "   "))

    @classmethod
    def _title_lines(cls, text: str) -> int:
        """The last line of a title or header above the numbers, or 0. Labels that are all words have none."""
        rows = [(line, re.findall(r'[^\s,;"]+', row)) for line, row in itertools.islice(cls._filled(text), _TOP_ROWS)]
        count = next((at for at, (_, cells) in enumerate(rows) if not _is_word(cells[0])), 0)
        if not count or 2 * count > len(rows) or not all(np.isfinite(number(cells[0])) for _, cells in rows[count:]):
            return 0
        # "about 3" is a slip in the first row, unless an empty row sets it apart from the others.
        has_numbers = any(np.isfinite(number(cell)) for _, cells in rows[:count] for cell in cells)
        steps = np.diff([line for line, _ in rows[count - 1 :]])
        return rows[count - 1][0] if not has_numbers or steps[0] > steps.min() else 0

    @staticmethod
    def _filled(text: str) -> Iterator[tuple[int, str]]:
        for line, content in enumerate(io.StringIO(text), 1):
            if re.match(r'[\s,;"]*[^\s,;"#]', content):
                yield line, content.partition("#")[0].strip()


def _is_word(cell: str) -> bool:
    """A lone letter may be a mistyped digit, and "n/a" or "inf" stands for a value."""
    is_value = cell.casefold() in {*numerals.MISSING, "none"} or not np.isnan(number(cell))
    return len(cell) > 1 and cell[0].isalpha() and not is_value
