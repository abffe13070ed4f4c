"""Small files, and text as editors and spreadsheets save it."""

import codecs
import os

from etils import epath

from energy_models.data.blobs import is_remote
from energy_models.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    """A whole file of at most `limit` bytes."""
    try:
        file = epath.Path(path).expanduser()
        if not file.exists():
            raise InputError(f"{path}: no such file.")
        if file.is_dir():
            raise InputError(f"{path}: is a folder, and a file was expected.")
        if not is_remote(file) and not os.path.isfile(file):
            raise InputError(f"{path}: is a pipe or a device. Save its content to a file.")
        if file.stat().length > limit:
            raise InputError(f"{path}: has {file.stat().length:,} bytes, and the limit is {limit:,}.")
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error}") from None


def decode(content: bytes, name: str | os.PathLike[str]) -> str:
    """Text from UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends as "\\n"."""
    marked = [encoding for mark, encoding in _MARKS if content.startswith(mark)]
    if not marked and content[:2].count(0) == 1:  # UTF-16 without a mark, starting in ASCII
        marked = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    raise InputError(f"{name}: is not text in UTF-8, UTF-16 or Windows-1252.")
