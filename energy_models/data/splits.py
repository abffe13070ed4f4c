"""The many names that data sets give to their three splits."""

from typing import TypeVar

from energy_models.errors import InputError

T = TypeVar("T")

SPLITS = ("train", "validation", "test")
ALIASES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


def split_named(word: str) -> str | None:
    return ALIASES.get(word.lower())


def in_order(found: dict[str, T], name: str) -> dict[str, T]:
    """Train, validation, test. A lone split is all the data there is, so it is called "train"."""
    if len(found) == 1:
        return {"train": next(iter(found.values()))}
    if "train" not in found:
        raise InputError(f"{name}: has the splits {' and '.join(sorted(found))}, but no train split.")
    return {split: found[split] for split in SPLITS if split in found}
