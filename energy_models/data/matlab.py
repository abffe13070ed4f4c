"""MATLAB files of versions 5 to 7, and the PRTools layout of bags in them.

`scipy.io.loadmat` is not used: one altered byte can make it crash the interpreter, and nothing bounds what it unpacks.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Shaped

from energy_models.data import limits
from energy_models.data.sparse import Sparse
from energy_models.errors import InputError

MAX_UNPACKED_BYTES = 512 * limits.MIB
HEADER_BYTES = 128
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
LAYOUT = "a PRTools dataset or struct with data (instances × features), nlab and ident.milbag"

# The format's codes for how an element is stored, and for the class of an array.
_NUMBERS = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_MATRIX, _COMPRESSED, _UTF8, _UTF16, _UTF32 = range(14, 19)
_CELL, _STRUCT, _OBJECT, _CHAR, _SPARSE = range(1, 6)
_NUMERIC = range(6, 16)
_LOGICAL_FLAG, _COMPLEX_FLAG = 0x200, 0x800


def is_matlab(head: bytes) -> bool:
    return head[124:HEADER_BYTES] in (b"\0\1IM", b"\1\0MI", b"\0\2IM") or head.startswith((b"MATLAB 5.0", HDF5_MAGIC))


def read_variables(content: bytes, name: str) -> dict[str, Any]:
    if content.startswith((b"MATLAB 7.3", HDF5_MAGIC)):
        raise InputError(f"{name}: is HDF5, as MATLAB's -v7.3 is, which is not read. Save it with save(..., '-v7').")
    with limits.reading(name, "MATLAB file"):
        return _variables(content, name)


def read_prtools(content: bytes, name: str) -> tuple[Shaped[np.ndarray, "I F"], list[str], list[str]]:
    """The features, the bag and the label of each instance."""
    variables = read_variables(content, name)
    found = [value for value in variables.values() if isinstance(value, dict) and {"data", "nlab"} <= value.keys()]
    if len(found) != 1:
        held = ", ".join(list(variables)[:8]) or "nothing"
        raise InputError(f"{name}: holds {held}, and exactly one variable must be {LAYOUT}. Or save a CSV table.")
    data, ident = found[0]["data"], found[0].get("ident")
    if not isinstance(data, np.ndarray) or data.ndim != 2 or not data.size:
        raise InputError(f"{name}: data must be a full, real matrix of instances × features.")
    bags = _texts(ident.get("milbag") if isinstance(ident, dict) else None, len(data), f"{name}: ident.milbag")
    codes = _texts(found[0]["nlab"], len(data), f"{name}: nlab")
    classes = dict(zip("12", _class_names(found[0].get("lablist")), strict=True))
    for row, code in enumerate(codes):
        if code not in classes:
            raise InputError(f"{name}, instance {row + 1}: nlab is {code}, and must be 1 (negative) or 2 (positive).")
    return data, bags, [classes[code] for code in codes]


def _class_names(lablist: Any) -> list[str]:
    """`nlab` indexes the first list of names in `lablist`. Names, where there are any, outrank the usual order."""
    nested = isinstance(lablist, list) and lablist and isinstance(lablist[0], list) and len(lablist[0]) == 2
    names = _flat(lablist[0] if nested else lablist) if isinstance(lablist, list) else []
    return names if len(names) == 2 and all(isinstance(name, str) for name in names) else ["negative", "positive"]


def _flat(cells: list[Any]) -> list[Any]:
    """The rows of a char matrix, or the strings and scalars in a cell array. None stands for any other cell."""
    values = [cell.ravel().tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
    return [v if isinstance(v, str) else v[0] if isinstance(v, list) and len(v) == 1 else None for v in values]


def _texts(value: Any, count: int, where: str) -> list[str]:
    values = value.ravel().tolist() if isinstance(value, np.ndarray) else _flat(value) if type(value) is list else []
    if len(values) != count or not all(isinstance(item, str | int | float) for item in values):
        raise InputError(f"{where} must have a number or a string for each of the {count:,} instances.")
    return [str(item).removesuffix(".0") if isinstance(item, float) else str(item) for item in values]


def _variables(content: bytes, name: str) -> dict[str, Any]:
    order = ">" if content[126:HEADER_BYTES] == b"MI" else "<"
    variables, room = {}, MAX_UNPACKED_BYTES
    for kind, body in _elements(memoryview(content)[HEADER_BYTES:], order):
        if kind == _COMPRESSED:
            stream = zlib.decompressobj()
            unpacked = stream.decompress(body, room + 1)
            if (room := room - len(unpacked)) < 0:
                raise InputError(f"{name}: unpacks to more than the limit of {MAX_UNPACKED_BYTES // limits.MIB} MiB.")
            if not stream.eof:
                raise ValueError("it is cut short or damaged")
            kind, body = next(_elements(memoryview(unpacked), order))
        if kind != _MATRIX:
            raise ValueError("it is damaged")
        key, value = _array(body, order)
        variables[key] = value
    return variables


def _elements(content: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """The type and the bytes of each element in a sequence."""
    position = 0
    while position < len(content):
        kind, size = struct.unpack_from(order + "II", content, position)
        start, step = position + 8, 8 + size + (0 if kind == _COMPRESSED else -size % 8)
        if kind >> 16:  # up to four bytes share the tag's eight
            kind, size, start, step = kind & 0xFFFF, kind >> 16, position + 4, 8
        if start + size > min(len(content), position + step):
            raise ValueError("it is cut short or damaged")
        yield kind, content[start : start + size]
        position += step


def _array(content: memoryview, order: str) -> tuple[str, Any]:
    """A name and a value: an array, a `Sparse`, a dict for one struct, a list of cells or of lines, or else None."""
    if not content:
        return "", None
    parts = _elements(content, order)

    def numbers(kind: int, body: memoryview) -> np.ndarray:
        if kind not in _NUMBERS:
            raise ValueError("it is damaged")
        return np.frombuffer(body, order + _NUMBERS[kind])

    flags = int(numbers(*next(parts))[0])
    group, dimensions, name = flags & 0xFF, numbers(*next(parts)), bytes(next(parts)[1]).decode("latin-1")
    shape = dimensions.tolist() if len(dimensions) <= 32 else [0]
    if flags & _COMPLEX_FLAG or math.prod(shape) <= 0:
        return name, None
    if group in _NUMERIC:
        return name, numbers(*next(parts)).reshape(shape, order="F")
    if group == _SPARSE:
        rows, starts, (kind, body) = numbers(*next(parts)), numbers(*next(parts)), next(parts)
        # MATLAB tags a logical matrix's bytes as doubles.
        is_bytes = flags & _LOGICAL_FLAG and len(body) < 8 * int(starts[-1])
        values = np.frombuffer(body, np.uint8) if is_bytes else numbers(kind, body)
        return name, Sparse.from_compressed_rows(shape[::-1], starts, rows, values).transposed()
    if group == _CHAR:
        kind, body = next(parts)
        if kind == _UTF8:
            codes = np.frombuffer(bytes(body).decode().encode("utf-32-le"), "<u4")
        else:
            codes = numbers({_UTF16: 4, _UTF32: 6}.get(kind, kind), body)
        lines = codes.reshape(shape, order="F").reshape(shape[0], -1).tolist()
        return name, ["".join(map(chr, line)).strip(" \0") for line in lines]
    if group == _CELL:
        return name, [_array(body, order)[1] for _, body in parts]
    if group in (_STRUCT, _OBJECT) and math.prod(shape) == 1:
        if group == _OBJECT:
            next(parts)  # the name of its class
        width, packed = int(numbers(*next(parts))[0]), bytes(next(parts)[1])
        keys = [
            packed[at : at + width].partition(b"\0")[0].decode("latin-1") for at in range(0, len(packed), width or 1)
        ]
        return name, {key: _array(body, order)[1] for key, (_, body) in zip(keys, parts, strict=True)}
    return name, None
