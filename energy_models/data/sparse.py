"""Sparse matrices from files. SciPy's own constructors trust the indices, and crash on damaged ones."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int, Shaped


@dataclasses.dataclass(frozen=True)
class Sparse:
    shape: tuple[int, int]
    rows: Int[np.ndarray, " K"]
    columns: Int[np.ndarray, " K"]
    values: Shaped[np.ndarray, " K"]

    @classmethod
    def from_compressed_rows(
        cls,
        shape: Sequence[int],
        starts: Int[np.ndarray, " rows+1"],
        columns: Int[np.ndarray, " stored"],
        values: Shaped[np.ndarray, " stored"],
    ) -> "Sparse":
        """From CSR arrays. Raises `ValueError` if they disagree."""
        height, width = map(int, shape)
        if starts.dtype.kind not in "iu" or columns.dtype.kind not in "iu" or values.dtype.kind not in "biuf":
            raise ValueError("a sparse matrix needs whole indices and real values")
        if starts.shape != (height + 1,) or min(height, width) < 0 or columns.ndim != 1 or values.ndim != 1:
            raise ValueError("a sparse matrix's arrays do not fit its shape")
        lengths, count = np.diff(starts).astype(np.int64), int(starts[-1])
        if starts[0] != 0 or (starts[1:] < starts[:-1]).any() or count > min(len(columns), len(values)):
            raise ValueError("a sparse matrix's arrays disagree in length")
        columns = columns[:count]
        if count and not 0 <= columns.min() <= columns.max() < width:
            raise ValueError("a sparse matrix has an index outside its shape")
        return cls((height, width), np.repeat(np.arange(height, dtype=np.int32), lengths), columns, values[:count])

    def transposed(self) -> "Sparse":
        return Sparse((self.shape[1], self.shape[0]), self.columns, self.rows, self.values)

    def dense(self) -> Float[np.ndarray, "rows columns"]:
        full = np.zeros(self.shape, np.float32)
        with np.errstate(over="ignore", invalid="ignore"):  # the caller reports what is not finite
            np.add.at(full, (self.rows, self.columns), self.values.astype(np.float32))
        return full
