"""The shapes and colours of objects, and the sets of them that splits use."""

import numpy as np
from jaxtyping import Bool, Int

KNOWN = 16
"""So many shapes and colours are for training. Four more of each are out of distribution."""
FEATURES = ("shape", "colour")
COLOURS = np.array([
    (233, 30, 99), (156, 39, 176), (103, 58, 183), (63, 81, 181), (3, 169, 244), (0, 188, 212), (0, 150, 136),
    (76, 175, 80), (139, 195, 74), (205, 220, 57), (255, 235, 59), (255, 152, 0), (255, 87, 34), (121, 85, 72),
    (158, 158, 158), (120, 144, 156), (103, 110, 0), (255, 155, 238), (145, 0, 0), (194, 188, 255),
], np.float32)  # fmt: skip

# Our own, not the paper's. Each has a pixel in each corner ninth, so it reaches four patches at any jitter.
_DRAWINGS = """
###### ###### ##..## ..##.. .####. ##..## ###### ###### ##..## ######
###### #....# ##..## .####. ##..## ###### ###### .####. ##..## ##....
###### #....# ..##.. ###### #....# ###### ..##.. ..##.. ###### ##....
###### #....# ..##.. ###### #....# ###### ..##.. ..##.. ###### ##....
###### #....# ##..## .####. ##..## ###### ###### .####. ##..## ##....
###### ###### ##..## ..##.. .####. ##..## ###### ###### ##..## ######

#....# ###### ###### .#..#. #....# ###### #....# ###### ###### ##..##
##..## ....## #....# ###### #....# ...### ##...# #.##.# ...... #....#
###### ....## #....# .#..#. #....# ..###. ###..# #.##.# ###### ......
###### ....## #....# .#..#. #....# .###.. #..### #.##.# ###### ......
##..## ....## ###### ###### ###### ###... #...## #.##.# ...... #....#
#....# ###### #....# .#..#. ###### ###### #....# #.##.# ###### ##..##
"""
SHAPES = np.concatenate(
    [
        np.array([[list(cell) for cell in row.split()] for row in rows.splitlines()]).swapaxes(0, 1) == "#"
        for rows in _DRAWINGS.strip().split("\n\n")
    ]
)
SMALLEST = SHAPES.shape[-1]


def shape_masks(side: int) -> Bool[np.ndarray, "20 side side"]:
    """The shapes, resized by nearest neighbours."""
    nearest = ((np.arange(side) + 0.5) * SMALLEST / side).astype(int)
    return SHAPES[:, nearest[:, None], nearest]


def object_set(name: str) -> Int[np.ndarray, "objects 2"]:
    """Rows of (shape, colour). "seen" has two shapes for each colour, and "compositional" the other fourteen."""
    shape, colour = np.indices((len(SHAPES), len(COLOURS))).reshape(2, -1)
    old_shape, old_colour, seen = shape < KNOWN, colour < KNOWN, (shape - colour) % KNOWN >= KNOWN - 2
    chosen = {
        "all": old_shape & old_colour,
        "seen": old_shape & old_colour & seen,
        "compositional": old_shape & old_colour & ~seen,
        "new_shapes": ~old_shape & old_colour,
        "new_colours": old_shape & ~old_colour,
        "new_both": ~old_shape & ~old_colour,
    }[name]
    return np.stack([shape, colour], axis=1)[chosen]
