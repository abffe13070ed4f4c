"""A listing of files that looks the same for a folder and for an archive of it."""

import abc
import array
import os
import unicodedata
from collections.abc import Iterable, Iterator

from etils import epath

from energy_models.data import limits
from energy_models.data.blobs import Blob, is_remote, open_blob
from energy_models.data.decoding import has_image_suffix
from energy_models.data.text import decode, visible

CLUTTER = frozenset({"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r"})


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or one that an operating system left behind."""
    return name.startswith(".") or name.lower() in CLUTTER


def normalised(path: str) -> str:
    """One spelling for accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", path)


class Paths:
    """Strings packed into one buffer: a list would add some 60 bytes to each of a million paths."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._bounds = array.array("q", [0])
        for path in paths:
            self.append(path)

    def append(self, path: str) -> None:
        self._text += path.encode("utf-8", "surrogatepass")
        self._bounds.append(len(self._text))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        return self._text[self._bounds[index] : self._bounds[index + 1]].decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self)))


class Files(abc.ABC):
    """The files in a folder or archive, without clutter. `paths` are relative to it, with forward slashes."""

    def __init__(self, name: str, paths: Paths) -> None:
        self.name = name
        self.paths = paths

    def describe(self, index: int) -> str:
        return f"{self.name}/{self.paths[index]}"

    def base_name(self, index: int) -> str:
        return self.paths[index].rpartition("/")[2]

    def read(self, index: int, limit: int) -> bytes:
        """A whole file, unless it has more than `limit` bytes."""
        size = self.size(index)
        limits.check_size(self.describe(index), size, limit)
        return self.head(index, size)

    def lines(self, index: int) -> list[str]:
        """A text file's lines, without blank ones, however an editor saved it."""
        lines = visible(decode(self.read(index, limits.MAX_TEXT_BYTES), self.describe(index))).split("\n")
        return [line.strip() for line in lines if line.strip()]

    @abc.abstractmethod
    def size(self, index: int) -> int: ...

    @abc.abstractmethod
    def head(self, index: int, count: int) -> bytes:
        """A file's first `count` bytes."""

    @abc.abstractmethod
    def blob(self, index: int) -> Blob:
        """A large file, opened for reading by offset."""


class Folder(Files):
    def __init__(self, root: epath.Path, *, nested: bool = True) -> None:
        name = os.fspath(root)
        with limits.reading(name, "folder"):
            walk = _walk_store(root) if is_remote(root) else _walk_disk(name)
            super().__init__(name, Paths(walk if nested else _top_level(root)))

    def size(self, index: int) -> int:
        path = self.describe(index)
        with limits.reading(path, "file"):
            # epath's stat also looks up the owner and the group, which takes most of its time.
            return epath.Path(path).stat().length if "://" in path else os.path.getsize(path)

    def head(self, index: int, count: int) -> bytes:
        path = self.describe(index)
        with limits.reading(path, "file"), epath.Path(path).open("rb") as file:
            return file.read(count)  # type: ignore[return-value]

    def blob(self, index: int) -> Blob:
        return open_blob(epath.Path(self.describe(index)))


def _top_level(folder: epath.Path) -> Iterator[str]:
    for child in folder.iterdir():
        if not is_clutter(child.name) and (is_remote(folder) or os.path.isfile(child)):
            yield child.name


def _walk_disk(folder: str, prefix: str = "", ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Follows links, since subsets of large data sets are often made of them, but never in a circle."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with limits.reading(folder, "folder"), os.scandir(folder) as listing:
        entries = [entry for entry in listing if not is_clutter(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk_disk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.is_file() or (has_image_suffix(entry.name) and not os.path.exists(entry.path)):
            yield prefix + entry.name  # a dangling link is listed, so that it is named as broken


def _walk_store(folder: epath.Path, prefix: str = "") -> Iterator[str]:
    for child in folder.iterdir():
        if child == folder or is_clutter(child.name):  # stores may list a marker for the folder itself
            continue
        # The suffix saves a request for each image.
        if not has_image_suffix(child.name) and child.is_dir():
            yield from _walk_store(child, f"{prefix}{child.name}/")
        else:
            yield prefix + child.name
