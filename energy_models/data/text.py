"""Small files, and text as editors and spreadsheets save it."""

import codecs
import os
import re
import unicodedata

from energy_models.data import limits
from energy_models.data.blobs import located
from energy_models.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060\xad]")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    """A whole file of at most `limit` bytes."""
    file = located(os.fspath(path))
    with limits.reading(os.fspath(path), "file"):
        if file.is_dir():
            raise InputError(f"{path}: is a folder, and a file was expected.")
        if (size := file.stat().length) > limit:
            raise InputError(f"{path}: has {size:,} bytes, and the limit is {limit:,}.")
        return file.read_bytes()


def decode(content: bytes, name: str | os.PathLike[str]) -> str:
    """Text from UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends as "\\n"."""
    marked = [encoding for mark, encoding in _MARKS if content.startswith(mark)]
    if not marked and content[:2].count(0) == 1:  # UTF-16 without a mark, starting in ASCII
        marked = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError as error:
            if encoding == "utf-8-sig" and _is_mostly_utf8(content):  # as Windows-1252, every accent would be garbled
                line = error.object.count(b"\n", 0, error.start) + 1
                raise InputError(f"{name}, line {line}: is UTF-8 that is cut short, damaged or mixed here.") from None
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    raise InputError(f"{name}: is not text in UTF-8, UTF-16 or Windows-1252.")


def _is_mostly_utf8(content: bytes) -> bool:
    """Whether the sound characters beyond ASCII, which Windows-1252 hardly ever forms, match the faults in number."""
    sound = content.decode("utf-8", "ignore")
    return len(sound) - len(sound.encode("ascii", "ignore")) >= len(content.decode("utf-8", "replace")) - len(sound)


def readable(name: str) -> str:
    """A file's name with any bytes that are not UTF-8 spelled out, as no page or figure can hold them."""
    return name if name.isascii() else name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def visible(text: str) -> str:
    """Without the marks that pasting leaves and an editor does not show."""
    text = _COLOUR.sub("", text)
    if text.isascii():
        return text
    return re.sub("[\xa0\u2009\u202f]", " ", _INVISIBLE.sub("", unicodedata.normalize("NFC", text)))
