"""Recognises the layouts of graphs, without reading more than that takes."""

import dataclasses
import functools
import os
from collections.abc import Callable

from etils import epath

from energy_models.data import limits, matlab
from energy_models.data.archives import open_archive
from energy_models.data.blobs import Blob, decompressed, is_remote, open_blob
from energy_models.data.files import Files, Folder
from energy_models.data.graphs import matrices, stores, tu
from energy_models.data.graphs.datasets import Request
from energy_models.data.source import Dataset
from energy_models.errors import InputError


@dataclasses.dataclass(frozen=True)
class Layout:
    description: str
    read: Callable[[Request], Dataset]

    def refusal(self, name: str, wanted: str) -> str:
        return (
            f"{name}: holds {self.description}, not {wanted}. "
            "Graphs are for open_graphs and open_network, and the tasks et-graphs and et-anomaly."
        )


def at_path(name: str) -> Layout | None:
    if name.startswith(("http://", "https://")):
        raise InputError(f"{name}: web addresses are not read. Download the file and give its path.")
    if name.startswith("tfds:"):
        return None
    with limits.reading(name, "path"):
        path = epath.Path(name).expanduser()
        if not name or not path.exists():
            raise InputError(f"{name or repr(name)}: no such file or folder.")
        if path.is_dir():
            return in_files(Folder(path))
    if not is_remote(path) and not os.path.isfile(path):
        raise InputError(f"{name}: is a pipe or a device. Save its content to a file.")
    blob = decompressed(open_blob(path))
    return in_files(files) if (files := open_archive(blob)) else in_file(blob)


def in_files(files: Files) -> Layout | None:
    """A folder or an archive, which may be an .npz file."""
    if sets := tu.find_sets(files):
        return Layout("graphs in the TU format", functools.partial(tu.read_tu, files, sets))
    if layout := _in_store(stores.numpy_store(files)):
        return layout
    return None


def in_file(blob: Blob) -> Layout | None:
    """A MATLAB file, or one of several text files that lie side by side."""
    if matlab.is_matlab(blob.read(0, matlab.HEADER_BYTES)):
        return _in_store(stores.matlab_store(blob))
    return None


def _in_store(store: stores.Store) -> Layout | None:
    if not matrices.holds_graph(store):
        return None
    description = "graphs as arrays" if store.find(matrices.OWNERS) else "a network of nodes and edges"
    return Layout(description, functools.partial(matrices.read_store, store))
