"""A network's own division of its nodes into training, validation and test sets."""

import numpy as np
from jaxtyping import Bool

from energy_models.data import splits
from energy_models.data.graphs.edges import Where
from energy_models.data.graphs.stores import Store
from energy_models.errors import InputError

MASK_NAMES = tuple(
    tuple(f"{alias}_{word}" for alias, split in splits.ALIASES.items() if split == name for word in ("mask", "masks"))
    for name in splits.SPLITS
)
INDEX_NAMES = tuple(
    tuple(
        form.format(alias)
        for alias, split in splits.ALIASES.items()
        if split == name
        for form in ("{}_idx", "idx_{}", "{}_index", "{}_indices")
    )
    for name in splits.SPLITS
)


def stored_masks(store: Store, count: int) -> Bool[np.ndarray, "S 3 n"] | None:
    found: list[np.ndarray | None] = []
    for mask_names, index_names in zip(MASK_NAMES, INDEX_NAMES, strict=True):
        if key := store.find(mask_names):
            found.append(_masks(store.array(key), count, store.describe(key)))
        elif not store.is_matlab and (key := store.find(index_names)):  # MATLAB's could count from 0 or from 1
            found.append(_from_indices(store.array(key), count, store.describe(key)))
        else:
            found.append(None)
    return stacked(found, store.name, lambda node: f"{store.name}, node {node}")


def stacked(masks: list[Bool[np.ndarray, "S n"] | None], name: str, where: Where) -> Bool[np.ndarray, "S 3 n"] | None:
    """A set that is not given is empty, and one that is given once holds for every split."""
    given = [mask for mask in masks if mask is not None]
    if not given:
        return None
    if len(counts := {len(mask) for mask in given} - {1}) > 1:
        raise InputError(f"{name}: its masks hold different numbers of splits: {sorted(counts)}.")
    full = [np.zeros_like(given[0]) if mask is None else mask for mask in masks]
    together = np.stack(np.broadcast_arrays(*full), axis=1)
    if (shared := (together.sum(axis=1) > 1).any(axis=0)).any():
        raise InputError(f"{where(int(shared.argmax()))}: is in two of the training, validation and test sets.")
    return together


def _masks(array: np.ndarray, count: int, name: str) -> Bool[np.ndarray, "S n"]:
    rows = np.atleast_2d(array)
    rows = rows if rows.shape[-1] == count else rows.T  # PyTorch Geometric has a column for each split
    if rows.shape[1:] != (count,) or not rows.size or rows.dtype.kind in "SU" or not np.isin(rows, (0, 1)).all():
        raise InputError(f"{name}: must be true or false for each of the {count:,} nodes; its shape is {array.shape}.")
    return rows.astype(bool)


def _from_indices(indices: np.ndarray, count: int, name: str) -> Bool[np.ndarray, "1 n"]:
    if indices.dtype.kind == "b":
        return _masks(indices, count, name)
    if indices.ndim != 1 or indices.dtype.kind in "SU" or not np.isin(indices, np.arange(count)).all():
        raise InputError(f"{name}: must be a list of nodes, numbered from 0 to {count - 1}.")
    return np.isin(np.arange(count), indices)[None]
