"""Cross-validation."""

import numpy as np
from jaxtyping import Int

from energy_models.errors import InputError

Indices = Int[np.ndarray, " examples"]


def stratified_folds(labels: Indices, folds: int, seed: tuple[int, ...]) -> list[tuple[Indices, Indices, Indices]]:
    """Training, validation and test indices for each fold, with the classes in equal proportions.

    Each part is the test set once. The part after it is its validation set, and the rest train.
    """
    rarest = np.unique(labels, return_counts=True)[1].min()
    if rarest < folds:
        raise InputError(f"{folds} folds need {folds} examples of each class, and the rarest has {rarest}; lower folds")
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    part = np.empty(len(labels), int)
    part[shuffled[np.argsort(labels[shuffled], kind="stable")]] = np.arange(len(labels)) % folds
    distances = [(part - fold) % folds for fold in range(folds)]
    return [(np.flatnonzero(d > 1), np.flatnonzero(d == 1), np.flatnonzero(d == 0)) for d in distances]
