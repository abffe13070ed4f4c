"""Recognises the layouts of graphs, without reading more than that takes."""

import dataclasses
import functools
from collections.abc import Callable

from etils import epath

from energy_models.data import limits, matlab
from energy_models.data.archives import open_archive
from energy_models.data.blobs import Blob, decompressed, located, open_blob
from energy_models.data.files import Files, Folder
from energy_models.data.graphs import matrices, pairing, stores, tabular, tu
from energy_models.data.graphs.datasets import Request
from energy_models.data.source import Dataset

TU = "graphs in the TU format"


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
    if name.startswith("tfds:"):
        return None
    with limits.reading(name, "path"):
        if (path := located(name)).is_dir():
            return in_files(Folder(path))
    blob = decompressed(open_blob(path))
    return in_files(files) if (files := open_archive(blob)) else in_file(blob)


def in_files(files: Files, *, beside_images: bool = False) -> Layout | None:
    """A folder or an archive, which may be an .npz file."""
    if sets := tu.find_sets(files):
        return Layout(TU, functools.partial(tu.read_tu, files, sets))
    if layout := _in_store(stores.numpy_store(files)):
        return layout
    if layout := _in_tables(files, pairing.find_tables(files, beside_images)):
        return layout
    # CARE-GNN publishes each MATLAB file inside a zip.
    wrapped = [index for index, path in enumerate(files.paths) if path.lower().endswith((".mat", ".npz"))]
    if beside_images or len(wrapped) != 1:
        return None
    blob = files.blob(wrapped[0])
    return _in_store(stores.numpy_store(inner)) if (inner := open_archive(blob)) else in_file(blob)


def in_file(blob: Blob) -> Layout | None:
    """A MATLAB file, or one of several text files that lie side by side."""
    if matlab.is_matlab(blob.read(0, matlab.HEADER_BYTES)):
        return _in_store(stores.matlab_store(blob))
    path = epath.Path(blob.name)
    if not pairing.TABLE_NAME.fullmatch(path.name):
        return None
    files = Folder(path.parent, nested=False)
    if (match := tu.FILE_NAME.fullmatch(path.name)) and (parts := tu.find_sets(files).get(match[1])):
        return Layout(TU, functools.partial(tu.read_tu, files, {match[1]: parts}))
    return _in_tables(files, pairing.find_partners(files, path.name))


def _in_tables(files: Files, found: pairing.Found | None) -> Layout | None:
    if not found:
        return None
    return Layout("a graph's table of nodes or edges", functools.partial(tabular.read_tables, files, found))


def _in_store(store: stores.Store) -> Layout | None:
    if not matrices.holds_graph(store):
        return None
    description = "graphs as arrays" if store.find(matrices.OWNERS) else "a network of nodes and edges"
    return Layout(description, functools.partial(matrices.read_store, store))
