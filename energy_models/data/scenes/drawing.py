"""Where objects stand on the grid of patches, and the pictures of them."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from energy_models.data.scenes.objects import COLOURS, SMALLEST, shape_masks
from energy_models.data.source import Example
from energy_models.errors import InputError

MAX_SIDE = 1024


@dataclass(frozen=True)
class Grid:
    """A square image of patches, in which an object owns a cell of `span` × `span` of them."""

    image_size: int
    patch_size: int
    span: int

    def __post_init__(self) -> None:
        if min(self.patch_size, self.span) < 1 or self.image_size % self.patch_size or self.image_size > MAX_SIDE:
            raise InputError(
                f"the patch size must divide the image size, which is at most {MAX_SIDE:,}; "
                f"got {self.patch_size} and {self.image_size}"
            )
        if self.side < SMALLEST:
            raise InputError(f"an object's cell of {self.cell} pixels is too small to tell shapes apart; it needs 7")
        if self.columns < 2 * self.span:
            raise InputError(f"a row of {self.columns} patches has no room for two objects of {self.span} patches")

    @property
    def columns(self) -> int:
        return self.image_size // self.patch_size

    @property
    def cell(self) -> int:
        return self.span * self.patch_size

    @property
    def side(self) -> int:
        """Of a shape. The rest of its cell is room for jitter."""
        return self.cell - self.cell // 4

    def place(self, rng: np.random.Generator, count: int, display: bool) -> Int[np.ndarray, "count K 2"]:
        """The (row, column) of two cells that share no patch, then if asked those of a pair at the top left."""
        fixed = np.broadcast_to(np.array([[0, 0], [0, self.span]])[: 2 * display], (count, 2 * display, 2))
        corners, clashing = np.concatenate([np.zeros((count, 2, 2), int), fixed], axis=1), np.arange(count)
        while len(clashing):
            corners[clashing, :2] = rng.integers(0, self.columns - self.span + 1, (len(clashing), 2, 2))
            near = np.abs(corners[clashing, :, None] - corners[clashing, None]).max(-1) < self.span
            clashing = clashing[near.sum((1, 2)) > corners.shape[1]]
        return corners

    def patches(self, corners: Int[np.ndarray, "*B 2"]) -> Int[np.ndarray, "*B T"]:
        """The numbers of each cell's patches, row by row."""
        cell = corners[..., None, :] + np.argwhere(np.ones((self.span, self.span)))
        return (cell @ [self.columns, 1]).astype(np.int32)


@dataclass(frozen=True)
class Scenes:
    """Scenes of K = 2 or 4 objects, drawn when they are read. Objects 0 and 1 are a pair, and so are 2 and 3.

    An example has its "image" and "label", and for each object its "shape" (K,), "colour" (K,) and "patches"
    (K, T). "owners" (H, W) is the masks: k + 1 on the pixels of object k, and 0 on the background.
    """

    grid: Grid
    objects: Int[np.ndarray, "N K 2"]
    corners: Int[np.ndarray, "N K 2"]
    seeds: Int[np.ndarray, " N"]
    """For each scene's jitter and noise."""

    @classmethod
    def of(
        cls, grid: Grid, objects: np.ndarray, rng: np.random.Generator, corners: np.ndarray | None = None
    ) -> "Scenes":
        """With fresh noise, and in fresh places unless they are given."""
        corners = grid.place(rng, len(objects), objects.shape[1] == 4) if corners is None else corners
        return cls(grid, objects, corners, rng.integers(0, 2**63, len(objects)))

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, index: int) -> Example:
        return {name: values[0] for name, values in self.take(np.array([index])).items()}

    def take(self, indices: Int[np.ndarray, " B"]) -> Example:
        grid, objects, corners = self.grid, self.objects[indices].astype(np.int32), self.corners[indices]
        images = np.ones((len(indices), grid.image_size, grid.image_size, 3), np.float32)
        owners, masks = np.zeros(images.shape[:3], np.uint8), shape_masks(grid.side)
        for image, owner, features, cells, seed in zip(
            images, owners, objects, corners, self.seeds[indices], strict=True
        ):
            rng = np.random.default_rng(seed)
            places = cells * grid.patch_size + rng.integers(0, grid.cell // 4 + 1, cells.shape)
            noise = rng.standard_normal((len(cells), grid.side, grid.side, 3), np.float32)
            paints = np.floor(np.clip(COLOURS[features[:, 1], None, None] + 10 * noise, 0, 250)) / 255
            for number, ((top, left), mask) in enumerate(zip(places.tolist(), masks[features[:, 0]], strict=True)):
                box = np.s_[top : top + grid.side, left : left + grid.side]
                np.copyto(image[box], paints[number], where=mask[..., None])
                owner[box] = mask * (number + 1)
        described = {"shape": objects[..., 0], "colour": objects[..., 1], "patches": grid.patches(corners)}
        return {"image": images, "label": labels(objects), **described, "owners": owners}


def relations(objects: Int[np.ndarray, "N K 2"]) -> Bool[np.ndarray, "N pairs"]:
    """Whether each pair's objects are the same, in both shape and colour."""
    return (objects[:, 0::2] == objects[:, 1::2]).all(-1)


def labels(objects: Int[np.ndarray, "N K 2"]) -> Int[np.ndarray, " N"]:
    """1 if a lone pair is the same, or if two pairs are both the same or both different."""
    return ((~relations(objects)).sum(1) % 2 == 0).astype(np.int32)
