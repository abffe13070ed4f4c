"""Sudoku files as they are usually augmented."""

import numpy as np


def shuffled(grids, rng):
    """All the grids under one random symmetry. A blank stays a blank."""
    rows, columns = (np.concatenate([3 * band + rng.permutation(3) for band in rng.permutation(3)]) for _ in range(2))
    moved = np.reshape(grids, (-1, 9, 9))[:, rows][:, :, columns]
    moved = moved.swapaxes(1, 2) if rng.random() < 0.5 else moved
    return np.append(0, 1 + rng.permutation(9)).astype(np.uint8)[moved.reshape(-1, 81)]
