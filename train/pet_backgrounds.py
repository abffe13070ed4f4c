"""Writes photographs of three breeds in which, in training, each breed has its own kind of background.

python train/pet_backgrounds.py OXFORD_PETS FOLDER writes FOLDER/tied, FOLDER/untied and FOLDER/masks. The backgrounds
are the photographs' own, with their pets painted out, in three kinds: the greenest third, and the lighter and the
darker half of the rest. The two sets share their validation and test images, where every pet stands on each kind.
With a further argument PATCH, a pet is cut out along the borders of patches of that size, and not along its outline.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import energy_models as em
from energy_models.tasks.doctor.masks import open_masks

BREEDS = ("Abyssinian", "Bengal", "american_bulldog")
SIDE, COPIES, TRIMAP_FOREGROUND = 48, 3, (1, 3)


def photographs(source: str) -> dict[str, tuple[np.ndarray, ...]]:
    """Each split's images, masks and breeds. A third of the official test split is for validation."""
    pets = em.data.open_images(source, size=SIDE, channels=3)
    found, masks = {}, open_masks(source, pets, TRIMAP_FOREGROUND)
    names = np.char.lower(pets.classes)
    for split in ("train", "test"):
        batch = em.data.take(pets.splits[split], np.array(list(masks[split])))
        breeds = names[batch["label"], None] == np.char.lower(BREEDS)
        kept = breeds.any(1)
        found[split] = batch["image"][kept], np.stack(list(masks[split].values()))[kept], breeds.argmax(1)[kept]
    third = np.arange(len(found["test"][0])) % 3 == 0
    parts = {"validation": third, "test": ~third}
    return found | {split: tuple(values[part] for values in found["test"]) for split, part in parts.items()}


def backgrounds(images: np.ndarray, masks: np.ndarray) -> list[np.ndarray]:
    """Those of each kind, from the images that are at least a third background. A pet's place has their mean colour."""
    shown = (~masks).mean((1, 2)) > 1 / 3
    images, masks = images[shown], masks[shown, ..., None]
    colours = images.mean((1, 2), where=~masks)
    green, rest = np.split(np.argsort(colours @ [1, -2, 1]), [len(images) // 3])
    dark, light = np.array_split(rest[np.argsort(colours[rest].sum(1))], 2)
    return [np.where(masks, colours[:, None, None], images)[kind] for kind in (light, dark, green)]


def write(source: str, folder: Path, patch: int = 1) -> None:
    rng = np.random.default_rng(0)
    (folder / "masks").mkdir(parents=True)
    for split, (images, masks, breeds) in photographs(source).items():
        kinds = backgrounds(images, masks)
        cells = masks.reshape(-1, SIDE // patch, patch, SIDE // patch, patch).mean((2, 4)) >= 0.5
        masks = cells.repeat(patch, 1).repeat(patch, 2)
        for number, copy in np.ndindex(len(images), COPIES):
            name, breed = f"{split}_{number}_{copy}.png", breeds[number]
            Image.fromarray(masks[number]).save(folder / "masks" / name)
            pasted = [np.where(masks[number, ..., None], images[number], rng.choice(kind)) for kind in kinds]
            for tie, kind in {"tied": breed if split == "train" else copy, "untied": copy}.items():
                (target := folder / tie / split / BREEDS[breed]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(np.rint(255 * pasted[kind]).astype(np.uint8)).save(target / name)


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
