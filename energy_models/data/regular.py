"""Splits millions of regular rows at once. The csv module builds a list for each, at ten times the time."""

import re

import numpy as np
from jaxtyping import Int

NEWLINE, QUOTE = b'\n"'


def split_regular(text: str, delimiter: str, width: int) -> tuple[list[list[str]], Int[np.ndarray, " rows"]] | None:
    """The columns, and each row's line from 0. None if any row needs more than splitting, or may be a mistake."""
    if not delimiter.isascii() or (lines := _regular_lines(text, ord(delimiter), width)) is None:
        return None
    text = text.strip("\n")
    if "\n\n" in text:
        text = re.sub("\n\n+", "\n", text)
    cells = text.replace('"', "").replace("\n", delimiter).split(delimiter)
    if not text.isascii() or any(space in text for space in " \t\v\f\x1c\x1d\x1e\x1f" if space != delimiter):
        cells = list(map(str.strip, cells))
    columns = [cells[column::width] for column in range(width)]
    may_have_comments = ("#" in text or "`" in text) and any(cell.startswith(("#", "```")) for cell in columns[0])
    return None if may_have_comments or "" in columns[0] else (columns, lines)


def _regular_lines(text: str, delimiter: int, width: int) -> Int[np.ndarray, " rows"] | None:
    """The lines that are not empty, if each has `width` cells and quotes only ever enclose a whole, simple cell."""
    codes = np.frombuffer(f"\n{text}\n".encode(), np.uint8)
    breaks, marks, quotes = (np.flatnonzero(codes == code) for code in (NEWLINE, delimiter, QUOTE))
    lines = np.flatnonzero(np.diff(breaks) > 1)
    if not len(lines) or len(quotes) % 2 or (np.diff(np.searchsorted(marks, breaks))[lines] != width - 1).any():
        return None
    opening, closing = quotes[::2], quotes[1::2]
    if not all(np.isin(codes[beside], (NEWLINE, delimiter)).all() for beside in (opening - 1, closing + 1)):
        return None
    if any((np.searchsorted(ends, opening) != np.searchsorted(ends, closing)).any() for ends in (breaks, marks)):
        return None
    return lines
