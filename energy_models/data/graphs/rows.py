"""The text files of the TU format: rows of numbers without a header."""

import contextlib
import dataclasses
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


def read_text(files: Files, index: int) -> str:
    """A graph's text file, which may be compressed."""
    name = files.describe(index)
    limits.check_size(name, files.size(index), limits.MAX_GRAPH_TEXT_BYTES)  # before an archive unpacks it
    return visible(decode(unpacked(files.blob(index), limits.MAX_GRAPH_TEXT_BYTES), name))


@dataclasses.dataclass(frozen=True)
class Rows:
    """Blank lines and `#` comments are no rows. A row's line is looked for only when a message needs it."""

    name: str
    text: str

    def __post_init__(self) -> None:
        if "#" in self.text and (match := re.search(r"#(N/A|[A-Z/0]+[!?])", self.text)):  # it would pass as a comment
            line = self.text.count("\n", 0, match.start()) + 1
            raise InputError(f"{self.name}, line {line}: {match[0]!r} is a spreadsheet's error, not a value.")

    def where(self, row: int) -> str:
        line, _ = next(itertools.islice(self._filled(self.text), max(row, 0), None), (1, ""))
        return f"{self.name}, line {line}"

    def check_length(self, count: int, expected: int, reason: str) -> None:
        if count != expected:
            fault = f"row {expected + 1:,} is one too many" if count > expected else f"ends after {count:,} rows"
            raise InputError(f"{self.where(min(count - 1, expected))}: {fault}, as {reason}.")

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
        return [Coded.of(column) for column in values.T]

    def _spaced(self) -> str:
        """With spaces between the values. Between semicolons or tabs, a comma is a decimal mark."""
        text = numerals.in_ascii(self.text)
        if ";" in text or "\t" in text:
            text = re.sub(r"(?m)^(?=.*\d[;\t] *[-+\d]).*", lambda line: re.sub(r"(?<=\d),(?=\d)", ".", line[0]), text)
        return text.translate(str.maketrans(',;"', "   "))

    @staticmethod
    def _filled(text: str) -> Iterator[tuple[int, str]]:
        for line, content in enumerate(io.StringIO(text), 1):
            if re.match(r'[\s,;"]*[^\s,;"#]', content):
                yield line, content.partition("#")[0].strip()
