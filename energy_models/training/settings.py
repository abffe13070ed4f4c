"""Settings: nested frozen dataclasses, to and from the tables of a TOML recipe."""

import contextlib
import dataclasses
import difflib
import functools
import math
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from energy_models.errors import InputError

Settings = TypeVar("Settings")

_NONE = "None"  # TOML has no null
_ITEM = re.compile(r"""\s*(\[[^\[\]]*\]|"[^"]*"|'[^']*'|[^,\s](?:[^,]*[^,\s])?)\s*(?:,(?!\s*\Z)|\Z)""")


def override(settings: Settings, table: Mapping[str, Any], prefix: str = "") -> Settings:
    """The settings with the values of a table, whose keys and types are checked."""
    current: Any = settings
    hints = typing.get_type_hints(type(settings))
    names = {field.name for field in dataclasses.fields(current)}
    changes: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in names:
            raise unknown("setting", prefix + key, [prefix + known for known in (*flatten(settings), *names)])
        if name in changes:
            raise InputError(f"the setting {prefix + name} is given twice")
        if not dataclasses.is_dataclass(getattr(settings, name)):
            changes[name] = _convert(prefix + name, value, hints[name])
        elif isinstance(value, Mapping):
            changes[name] = override(getattr(settings, name), value, f"{prefix}{name}.")
        else:
            raise InputError(f"{prefix + name} must be a table, [{prefix + name}], got {value!r}")
    return dataclasses.replace(current, **changes)


def parse_values(settings: Any, name: str, text: str) -> list[Any]:
    """Values for a setting, from text such as `0.1,0.5`. A list is in brackets, and text with a comma in quotes."""
    if (name := name.replace("-", "_")) not in flatten(settings):
        raise unknown("setting", name, flatten(settings))
    *groups, last = name.split(".")
    hint = typing.get_type_hints(type(functools.reduce(getattr, groups, settings)))[last]

    def items(text: str) -> list[str]:
        found = list(_ITEM.finditer(text))
        if not found or "".join(match[0] for match in found) != text:
            raise InputError(f"{name} needs values with one comma between each two, got {text!r}")
        return [match[1] for match in found]

    def value(word: str) -> Any:
        if word[0] + word[-1] == "[]":
            readings = [_readings(entry) for entry in items(word[1:-1])] if word[1:-1].strip() else []
            tried = [[entry[index] for entry in readings] for index in (0, -1)]
        else:
            tried = _readings(word)
        for reading in tried:  # 2024 may be a folder's name
            with contextlib.suppress(InputError):
                return _convert(name, reading, hint)
        return _convert(name, tried[0], hint)  # raises

    return list(map(value, items(text)))


def to_table(settings: Any, defaults: Any) -> dict[str, Any]:
    """Every setting, ready for TOML. One that is None is left out if it is None in `defaults` too."""
    table: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value, default = getattr(settings, field.name), getattr(defaults, field.name, None)
        if dataclasses.is_dataclass(value):
            table[field.name] = to_table(value, default)
        elif value is not None or default is not None:
            table[field.name] = _plain(field.name, value)
    return table


def flatten(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Every setting under its dotted name."""
    flat = {}
    for field in dataclasses.fields(settings):
        name, value = prefix + field.name, getattr(settings, field.name)
        flat.update(flatten(value, f"{name}.") if dataclasses.is_dataclass(value) else {name: _plain(name, value)})
    return flat


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values of nested tables, under their dotted names."""
    flat = {}
    for key, value in table.items():
        flat.update(dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `dotted`."""
    table: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, key = name.split(".")
        functools.reduce(lambda inner, parent: inner.setdefault(parent, {}), parents, table)[key] = value
    return table


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that does not exist, with the nearest one that does."""
    known = sorted(set(known))
    same_end = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2].lstrip("-")]
    nearest = same_end or difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    advice = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(known)}."
    return InputError(f"unknown {what} {name}. {advice}")


def require_range(
    settings: Any, names: str, low: float, high: float = math.inf, *, prefix: str = "", above: bool = False
) -> None:
    """Refuse the named settings, where not None, outside [low, high], or (low, high] with `above`."""
    for name in names.split():
        value = getattr(settings, name)
        for entry in value if isinstance(value, tuple) else [] if value is None else [value]:
            if not (math.isfinite(entry) and low <= entry <= high) or (above and entry == low):
                bounds = f"{'above' if above else 'at least'} {low}" + (
                    f" and at most {high}" if high < math.inf else ""
                )
                raise InputError(f"{prefix}{name} must be {bounds}, got {entry}")


def _readings(word: str) -> list[Any]:
    """What a word of the command line may mean, with plain text last."""
    if len(word) > 1 and word[0] == word[-1] and word[0] in "\"'":
        return [word[1:-1]]
    if word.lower() in ("true", "false"):
        return [word.lower() == "true", word]
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return [kind(word), word]
    return [word]


def _plain(name: str, value: Any) -> Any:
    if value is None:
        return _NONE
    if isinstance(value, tuple | list):
        return [_plain(name, entry) for entry in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return int(value) if isinstance(value, int) else float(value)  # a subclass may mark a default
    if not isinstance(value, str | bool):
        raise InputError(
            f"the setting {name} is a {type(value).__name__}, which config.toml cannot hold. "
            "Use numbers, strings, booleans, tuples of these, or nested dataclasses."
        )
    return value


def _convert(name: str, value: Any, hint: Any) -> Any:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value == _NONE and types.NoneType in options:
            return None
        for option in options[1:]:
            if type(value) is option:
                return value
        return _convert(name, value, options[0])
    if origin is Literal:
        if value in options:
            return value
        raise InputError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    if (origin or hint) in (tuple, list, Sequence):
        entries = value if isinstance(value, list | tuple) else [value]
        kinds = (
            options if len(options) == len(entries) and ... not in options else (options or (Any,))[:1] * len(entries)
        )
        converted = [_convert(name, entry, kind) for entry, kind in zip(entries, kinds, strict=True)]
        return converted if (origin or hint) is list else tuple(converted)
    if hint is Any or type(value) is hint:
        return value
    if (hint is float and type(value) is int) or (hint is int and type(value) is float and value.is_integer()):
        return hint(value)
    if isinstance(value, str) and isinstance(hint, type) and issubclass(hint, os.PathLike):
        return hint(value)  # type: ignore[call-arg]
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes"}
    raise InputError(f"{name} must be {words.get(hint, hint)}, got {value!r}")
