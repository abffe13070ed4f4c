"""Turns labels as people store them into class numbers from 0."""

import numpy as np
from jaxtyping import Int

from energy_models.errors import InputError

MAX_CLASS_NUMBER = 100_000  # larger labels are identifiers, not positions in a list of classes


def as_text(values: np.ndarray) -> np.ndarray:
    return np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values.astype(str)


def encode_labels(
    stored: dict[str, tuple[str, np.ndarray]], names: tuple[str, ...]
) -> tuple[dict[str, Int[np.ndarray, " N"]], tuple[str, ...]]:
    """Each split's class numbers, and the classes' names.

    Args:
        stored: For each split that has labels, its file's name and the labels.
        names: The classes' names, if the data gives them.
    """
    if not stored:
        return {}, ()
    flat = {split: _flat(name, labels) for split, (name, labels) in stored.items()}
    values = np.unique(np.concatenate(list(flat.values())))
    if len({labels.dtype.kind for labels in flat.values()}) > 1:
        raise InputError(f"{next(iter(stored.values()))[0]}: some splits' labels are text and some numbers.")
    is_text = values.dtype.kind == "U"
    if names:
        classes = list(names) if is_text else list(range(len(names)))
    elif not is_text and values[0] >= 0 and values[-1] < MAX_CLASS_NUMBER:
        # Keeping the numbers lets a file that lacks some classes agree with the one a model was trained on.
        one_hot_widths = [labels.shape[1] for _, labels in stored.values() if labels.ndim == 2]
        classes = list(range(max([values[-1] + 1, *one_hot_widths])))
    else:
        classes = values.tolist()

    number_of = {value: number for number, value in enumerate(classes)}
    encoded = {}
    for split, labels in flat.items():
        present, positions = np.unique(labels, return_inverse=True)
        if unknown := [value for value in present.tolist() if value not in number_of]:
            raise InputError(f"{stored[split][0]}: label {unknown[0]!r} is none of the {len(classes)} classes.")
        encoded[split] = np.array([number_of[value] for value in present.tolist()], np.int32)[positions]
    return encoded, names or tuple(map(str, classes))


def _flat(name: str, labels: np.ndarray) -> np.ndarray:
    """One whole number or string for each example."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return as_text(labels)
    if labels.dtype.kind in "buif":
        with np.errstate(invalid="ignore"):
            whole = labels.astype(np.int64)
        if labels.ndim == 1 and (whole == labels).all():
            return whole
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (whole.sum(axis=1) == 1).all():
            return whole.argmax(axis=1)
    raise InputError(
        f"{name}: its labels ({labels.dtype}, shape {labels.shape}) are not one class for each example. "
        "Use whole numbers, strings or one-hot rows."
    )
