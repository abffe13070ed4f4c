"""NumPy's .npy files: alone, in a folder, or in an .npz file, which is a zip archive of them."""

import re

import numpy as np

from energy_models.data import limits
from energy_models.data.arrays import Content, Split, array_dataset
from energy_models.data.blobs import Blob
from energy_models.data.files import Files
from energy_models.data.labels import as_text
from energy_models.data.pixels import Size
from energy_models.data.source import Dataset
from energy_models.data.splits import split_named
from energy_models.data.stored import Rows, stored_array
from energy_models.errors import InputError

MAGIC = b"\x93NUMPY"
MAX_FORTRAN_BYTES = limits.GIB
ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "img"), "image"),
    **dict.fromkeys(("tokens", "token"), "tokens"),
    **dict.fromkeys(("x", "data", "inputs", "features", "arr_0", ""), "examples"),
    **dict.fromkeys(("labels", "label", "y", "targets", "target", "arr_1"), "labels"),
    **dict.fromkeys(("class_names", "label_names", "classes"), "classes"),
}
CONTENTS: dict[str, Content | None] = {"image": "image", "tokens": "tokens", "examples": None}


def read_npy(blob: Blob) -> Rows:
    with limits.reading(blob.name, ".npy file"), blob.stream() as stream:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = header(stream)
        if dtype.hasobject:
            raise InputError(
                f"{blob.name}: holds Python objects. They are never loaded, as unpickling can run code. "
                "Save one array of numbers."
            )
        if not fortran_order:
            return stored_array(blob, stream.tell(), shape, dtype)
        if blob.size > MAX_FORTRAN_BYTES:
            raise InputError(f"{blob.name}: too large for Fortran order. Save np.ascontiguousarray of it.")
        return whole(stored_array(blob, stream.tell(), shape[::-1], dtype)).T


def open_npy(blob: Blob, size: Size | None, channels: int | None) -> Dataset:
    content = CONTENTS.get(_parse_key(blob.name.rpartition("/")[2].partition(".")[0])[1] or "")
    return array_dataset("arrays", {"train": Split(blob.name, read_npy(blob), None, content)}, (), size, channels)


def open_arrays(files: Files, size: Size | None, channels: int | None) -> Dataset | None:
    """Arrays named by role and split, such as `images` or `x_train`. None if there are no arrays."""
    keys = {index: path[:-4] for index, path in enumerate(files.paths) if path.lower().endswith(".npy")}
    if not keys:
        return None
    named: dict[tuple[str, str], int] = {}
    for index, key in keys.items():
        split, role = _parse_key(key)
        if role and named.setdefault((split, role), index) != index:
            raise InputError(f"{files.name}: {keys[named[split, role]]!r} and {key!r} are both {split} {role}.")
    if not any(role in CONTENTS for _, role in named):
        named["train", "examples"] = _only_stack(files, keys)

    found = {}
    for (split, role), index in named.items():
        has_clearer_name = role == "examples" and {(split, "image"), (split, "tokens")} & named.keys()
        if role not in CONTENTS or has_clearer_name:
            continue
        if split in found:
            raise InputError(f"{files.name}: has both images and tokens for {split}. Keep one.")
        labels = named.get((split, "labels"))
        found[split] = Split(
            files.describe(index),
            read_npy(files.blob(index)),
            None if labels is None else whole(read_npy(files.blob(labels))),
            CONTENTS[role],
        )
    names: tuple[str, ...] = ()
    if ("train", "classes") in named:
        blob = files.blob(named["train", "classes"])
        with limits.reading(blob.name, "list of class names"):
            names = tuple(as_text(whole(read_npy(blob)).ravel()).tolist())
    return array_dataset("arrays", found, names, size, channels)


def _parse_key(key: str) -> tuple[str, str | None]:
    """The split and the role of `train_images`, `X_test`, `val/labels` or `tokens`."""
    *folders, stem = key.lower().split("/")
    words = re.split(r"[-_ ]", stem)
    split = next(filter(None, map(split_named, words + folders[-1:])), "train")
    return split, ROLES.get("_".join(word for word in words if not split_named(word)))


def _only_stack(files: Files, keys: dict[int, str]) -> int:
    """Where no name says which array holds the examples: the only one with enough axes."""
    stacks = [index for index in keys if len(read_npy(files.blob(index)).shape) >= 3]
    if len(stacks) != 1:
        listed = ", ".join(list(keys.values())[:10])
        raise InputError(
            f"{files.name}: cannot tell which of its arrays ({listed}) holds images or tokens. "
            'Name it "images" or "tokens", or for splits "train_images", "test_images" and so on.'
        )
    return stacks[0]


def whole(rows: Rows) -> np.ndarray:
    return rows if isinstance(rows, np.ndarray) else rows[np.arange(rows.shape[0])]
