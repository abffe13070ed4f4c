"""The named arrays of an .npz or MATLAB file, behind one interface."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from energy_models.data import limits, matlab, npy
from energy_models.data.blobs import Blob
from energy_models.data.files import Files
from energy_models.data.sparse import Sparse
from energy_models.errors import InputError

CSR_PARTS = ("shape", "indptr", "indices", "data")


@dataclasses.dataclass(frozen=True)
class Store:
    """Arrays load when asked for, so one that is not needed, such as a pickled list of names, does no harm."""

    name: str
    loaders: dict[str, Callable[[], Any]]
    is_matlab: bool = False

    def find(self, names: Sequence[str]) -> str | None:
        """The key that is the earliest of `names`, in any case."""
        return next((key for name in names for key in self.loaders if key.lower() == name), None)

    def describe(self, key: str) -> str:
        return f"{self.name}, {key}"

    def matrix(self, key: str) -> np.ndarray | Sparse:
        value = self.loaders[key]()
        if isinstance(value, list):  # MATLAB's text, alone or in cells
            texts = [cell[0] if isinstance(cell, list) and len(cell) == 1 else cell or "" for cell in _no_arrays(value)]
            value = np.array(texts) if all(isinstance(text, str) for text in texts) else None
        if not isinstance(value, np.ndarray | Sparse) or (isinstance(value, np.ndarray) and not _is_plain(value)):
            raise InputError(f"{self.describe(key)}: must be an array of real numbers or of strings.")
        return value

    def array(self, key: str) -> np.ndarray:
        value = self.matrix(key)
        if isinstance(value, np.ndarray):
            return value
        limits.check_size(self.describe(key), 4 * math.prod(value.shape), limits.MAX_FEATURE_BYTES)
        return value.dense()


def _no_arrays(cells: list[Any]) -> list[Any]:
    return [[str(item) for item in cell.flat[:2]] if isinstance(cell, np.ndarray) else cell for cell in cells]


def _is_plain(array: np.ndarray) -> bool:
    return array.dtype.kind in "biufSU" and array.ndim > 0


def matlab_store(blob: Blob) -> Store:
    limits.check_size(blob.name, blob.size, limits.MAX_GRAPH_MATLAB_BYTES)
    variables = matlab.read_variables(blob.read(0, blob.size), blob.name)
    return Store(blob.name, {key: functools.partial(variables.get, key) for key in variables}, is_matlab=True)


def numpy_store(files: Files) -> Store:
    """`adj_indptr`, `adj_indices` and their kin become one sparse matrix, `adj`."""
    loaders: dict[str, Callable[[], Any]] = {}
    for index, path in enumerate(files.paths):
        if path.lower().endswith(".npy"):
            key = files.base_name(index)[:-4]
            loaders[key] = functools.partial(_twice if key in loaders else _load, files, index)
    for key in [key for key in loaders if key.endswith(("_indptr", ".indptr"))]:
        prefix = key.removesuffix("indptr")
        parts = {part: loaders.pop(prefix + part) for part in CSR_PARTS if prefix + part in loaders}
        loaders[prefix[:-1]] = functools.partial(_load_sparse, f"{files.name}, {prefix[:-1]}", parts)
    return Store(files.name, loaders)


def _load(files: Files, index: int) -> np.ndarray:
    limits.check_size(files.describe(index), files.size(index), limits.MAX_FEATURE_BYTES)
    with limits.reading(files.describe(index), ".npy file"):
        return npy.whole(npy.read_npy(files.blob(index)))


def _twice(files: Files, index: int) -> None:
    raise InputError(f"{files.name}: holds several files named {files.base_name(index)}. Give the folder of one graph.")


def _load_sparse(name: str, parts: dict[str, Callable[[], np.ndarray]]) -> Sparse:
    if "indices" not in parts:
        raise InputError(f"{name}: a sparse matrix needs its indices beside its indptr.")
    starts, columns = parts["indptr"](), parts["indices"]()
    with limits.reading(name, "sparse matrix"):
        shape = parts["shape"]().tolist() if "shape" in parts else [len(starts) - 1] * 2
        values = parts["data"]() if "data" in parts else np.ones(len(columns), bool)
        return Sparse.from_compressed_rows(shape, starts, columns, values)
