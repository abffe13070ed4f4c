"""Turns an edge list as people write it into the one form that models and digests see."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int, Shaped

from energy_models.errors import InputError

Where = Callable[[int], str]  # a row's place in its file, for messages


def checked_ends(ends: Shaped[np.ndarray, "L 2"], count: int, where: Where, first: int = 0) -> Int[np.ndarray, "L 2"]:
    """Indices from 0, of `count` nodes that the list numbers from `first`."""
    if ends.size and ends.dtype.kind not in "iuf":
        raise InputError(f"{where(0)}: the ends of an edge must be whole numbers, not {ends.dtype}.")
    with np.errstate(invalid="ignore"):
        indices = ends.astype(np.int64)
    wrong = (indices != ends) | (indices < first) | (indices >= first + count)
    if wrong.any():
        row, end = divmod(int(wrong.argmax()), 2)
        raise InputError(
            f"{where(row)}: an edge to node {str(ends[row, end]).removesuffix('.0')}, which does not exist. "
            f"The nodes are numbered from {first} to {first + count - 1}."
        )
    return indices - first


def tidy(
    ends: Int[np.ndarray, "L 2"], features: Float[np.ndarray, "L A"], count: int
) -> tuple[Int[np.ndarray, " E"], Int[np.ndarray, " E"], Float[np.ndarray, "E A"]]:
    """Senders, receivers and features: both directions, once each, without loops, by receiver and then sender.

    An edge that is listed several times gets the largest value of each feature. That joins one-hot rows into a
    multi-hot one, and depends neither on the order of the list nor on how often a row is repeated.
    """
    kept = ends[:, 0] != ends[:, 1]
    one, other = ends[kept, 0].astype(np.int64), ends[kept, 1].astype(np.int64)
    keys, features = _sorted(np.minimum(one, other) * count + np.maximum(one, other), features[kept])
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    keys = keys[starts]
    features = np.maximum.reduceat(features, starts) if features.size else features[starts]
    mirrored = keys % count * count + keys // count
    keys, features = _sorted(np.concatenate([keys, mirrored]), np.concatenate([features, features]))
    return (keys % count).astype(np.int32), (keys // count).astype(np.int32), features


def _sorted(
    keys: Int[np.ndarray, " L"], features: Float[np.ndarray, "L A"]
) -> tuple[Int[np.ndarray, " L"], Float[np.ndarray, "L A"]]:
    if not features.size:  # several times faster than finding the order
        return np.sort(keys), features
    order = np.argsort(keys)
    return keys[order], features[order]
