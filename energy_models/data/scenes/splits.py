"""The data sets: same or different, and relational match-to-sample."""

import zlib
from typing import Literal

import numpy as np
from jaxtyping import Int

from energy_models.data.scenes.drawing import Grid, Scenes
from energy_models.data.scenes.objects import object_set
from energy_models.data.source import Dataset, Source
from energy_models.errors import InputError

MAX_SCENES = 2_000_000
HELD_OUT = 6400
UNFAMILIAR = ("new_shapes", "new_colours", "new_both")


def open_scenes(
    pairs: Literal[1, 2] = 1,
    *,
    image_size: int = 224,
    patch_size: int = 16,
    span: int = 2,
    compositional: bool = False,
    count: int = 6400,
) -> Dataset:
    """Scenes after Lepori et al. (2024). Is one pair of objects the same, or do two pairs have the same relation?

    An example has "image", "label", and for each of its K objects "shape", "colour" and "patches" (K, span²), the
    numbers of its patches row by row. "owners" (H, W) is k + 1 on object k's pixels.

    Args:
        pairs: 1 for same or different, 2 for match-to-sample.
        image_size: The side of an image, in pixels.
        patch_size: The side of a patch.
        span: The patches along the side of an object's cell.
        compositional: Keep to 32 of the 256 objects, and add the split "compositional" of the others.
        count: The training scenes. The other splits have 6,400: "validation", "test", "new_shapes", "new_colours"
            and "new_both".
    """
    if pairs not in (1, 2) or count % 4 or not 0 < count <= MAX_SCENES:
        raise InputError(
            f"pairs must be 1 or 2, and the scenes a multiple of 4 up to {MAX_SCENES:,}; got {pairs}, {count}"
        )
    grid, own = Grid(image_size, patch_size, span), "seen" if compositional else "all"
    sets = dict.fromkeys(("train", "validation", "test"), own)
    sets |= {name: name for name in ("compositional",) * compositional + UNFAMILIAR}
    splits: dict[str, Source] = {}
    for split, name in sets.items():
        rng = np.random.default_rng(zlib.crc32(split.encode()))
        splits[split] = _scenes(grid, object_set(name), pairs, count if split == "train" else HELD_OUT, rng)
    digest = f"scenes-1-{pairs}-{image_size}-{patch_size}-{span}-{own}-{count}"
    return Dataset("generated", splits, ("different", "same"), (image_size, image_size, 3), digest)


def _scenes(grid: Grid, allowed: np.ndarray, pairs: int, count: int, rng: np.random.Generator) -> Scenes:
    different = _different_pairs(allowed, count // 2, rng)
    kept = different[np.arange(len(different)), rng.integers(0, 2, len(different))]
    chosen = np.concatenate([different, np.stack([kept, kept], axis=1)])
    # A pair that is the same stands where a different one does, so that places say nothing of the label.
    corners = np.tile(grid.place(rng, count // 2, pairs == 2), (2, 1, 1))
    if pairs == 2:
        same = np.tile(rng.permutation(count // 2) % 2 == 1, 2)
        chosen = np.concatenate([chosen, _displays(allowed, chosen, same, rng)], axis=1)
    order = rng.permutation(count)
    return Scenes.of(grid, allowed[chosen[order]], rng, corners[order])


def _different_pairs(allowed: np.ndarray, count: int, rng: np.random.Generator) -> Int[np.ndarray, "count 2"]:
    """A third each differ in both features, in shape alone and in colour alone; or one feature would nearly do.

    The first object goes round all, and meets each partner of a kind once before it meets any again.
    """
    differs, numbers = allowed[:, None] != allowed, np.arange(count)
    turns, first = np.divmod(numbers, len(allowed))
    second = np.empty(count, int)
    for kind, pattern in enumerate([(True, True), (True, False), (False, True)]):
        partners = rng.permuted(np.nonzero((differs == pattern).all(-1))[1].reshape(len(allowed), -1), axis=1)
        at = numbers % 3 == kind  # no set's size is a multiple of 3, so each object meets each kind in turn
        second[at] = partners[first[at], turns[at] // 3 % partners.shape[1]]
    return np.stack([first, second], axis=1)


def _displays(allowed: np.ndarray, samples: np.ndarray, same: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each sample, another pair with the given relation."""
    pool = _different_pairs(allowed, max(len(samples), 3 * len(allowed)), rng)
    displays, missing = np.empty_like(samples), np.arange(len(samples))
    while len(missing):
        drawn = rng.choice(pool, len(missing))
        displays[missing] = np.where(same[missing, None], drawn[:, :1], drawn)
        missing = missing[(np.sort(displays[missing]) == np.sort(samples[missing])).all(-1)]
    return displays
