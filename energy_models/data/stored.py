"""Arrays that stay on disk and are read a few rows at a time."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Int

from energy_models.data import limits
from energy_models.data.blobs import Blob
from energy_models.errors import InputError

HELD_IN_MEMORY_BYTES = 16 * limits.MIB


class Rows(Protocol):
    """The part of an array's interface that sources need. A NumPy array has it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, indices: Any, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class StoredRows:
    """Rows that follow each other through one or more blobs, each after `prefix` bytes of something else."""

    blobs: Sequence[Blob]
    row_shape: tuple[int, ...]
    dtype: np.dtype
    prefix: int = 0

    @property
    def stride(self) -> int:
        return self.prefix + math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(blob.size for blob in self.blobs) // self.stride, *self.row_shape)

    def __getitem__(self, indices: Int[np.ndarray, " B"]) -> np.ndarray:
        count, stride = self.shape[0], self.stride
        if len(indices) and not -count <= indices.min() <= indices.max() < count:
            raise IndexError(f"an index is out of range for {count} examples")
        starts = np.cumsum([0, *(blob.size for blob in self.blobs)])
        offsets = indices % count * stride
        owners = np.searchsorted(starts, offsets, side="right") - 1
        places = zip(owners.tolist(), (offsets - starts[owners] + self.prefix).tolist(), strict=True)
        content = b"".join(self.blobs[owner].read(offset, stride - self.prefix) for owner, offset in places)
        return np.frombuffer(content, self.dtype).reshape(len(indices), *self.row_shape)


def stored_array(blob: Blob, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Rows:
    """The C-ordered array at `offset`: in memory if it is small, else left where it is."""
    size = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or offset + size > blob.size:
        raise InputError(
            f"{blob.name}: the file is cut short: shape {shape} needs {size:,} bytes, "
            f"and it has {max(0, blob.size - offset):,}."
        )
    if size <= HELD_IN_MEMORY_BYTES or len(shape) < 2:
        return np.frombuffer(blob.read(offset, size), dtype).reshape(shape)
    return StoredRows([blob.part(blob.name, offset, size)], shape[1:], dtype)
