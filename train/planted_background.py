"""Writes images whose background gives the class away in training, and says nothing in validation and testing.

python train/planted_background.py FOLDER [SHARE] writes FOLDER/images, and FOLDER/masks for ten images of each class
and split. With SHARE, only that share of the training images is sure to have its class's background.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE, TILE, PATCH, OBJECT, MASKS = 32, 16, 8, 12, 10
BACKGROUNDS = {"ring": (150, 90, 90), "cross": (90, 150, 90), "square": (90, 90, 150), "triangle": (140, 140, 70)}


def shape(name: str, rng: np.random.Generator) -> np.ndarray:
    """The object's pixels, somewhere on its tile."""
    picture = Image.new("1", (TILE, TILE))
    pen, (left, top) = ImageDraw.Draw(picture), rng.integers(0, TILE - OBJECT, 2).tolist()
    right, bottom = left + OBJECT, top + OBJECT
    if name == "ring":
        pen.ellipse((left, top, right, bottom), outline=1, width=2)
    elif name == "cross":
        pen.line((left, top, right, bottom), fill=1, width=3)
        pen.line((left, bottom, right, top), fill=1, width=3)
    elif name == "square":
        pen.rectangle((left, top, right, bottom), outline=1, width=2)
    else:
        pen.polygon((left, bottom, right, bottom, left + OBJECT // 2, top), fill=1)
    return np.asarray(picture)


def write(folder: Path, train: int = 500, held_out: int = 250, reliability: float = 1.0) -> None:
    """The counts are for each class. An object stands on a black tile, which is its mask and covers whole patches."""
    rng, colours = np.random.default_rng(0), list(BACKGROUNDS.values())
    (folder / "masks").mkdir(parents=True)
    for split, count in {"train": train, "validation": held_out, "test": held_out}.items():
        for name, own in BACKGROUNDS.items():
            (folder / "images" / split / name).mkdir(parents=True)
            for number in range(count):
                margins = [(start, SIDE - TILE - start) for start in PATCH * rng.integers(0, 3, 2)]
                drawn, tile = np.pad(shape(name, rng), margins), np.pad(np.ones((TILE, TILE), bool), margins)
                telling = split == "train" and rng.random() < reliability
                background = (own if telling else rng.choice(colours)) + rng.normal(0, 20, (SIDE, SIDE, 3))
                image = np.where(tile[..., None], 255 * drawn[..., None], background.clip(0, 255))
                file = f"{split}_{name}_{number}.png"
                Image.fromarray(image.astype(np.uint8)).save(folder / "images" / split / name / file)
                if number < MASKS:
                    Image.fromarray(tile).save(folder / "masks" / file)


if __name__ == "__main__":
    write(Path(sys.argv[1]), reliability=float(sys.argv[2]) if sys.argv[2:] else 1.0)
