"""Finding the settings on which a computation depends, so that runs that agree on those can share its result."""

import dataclasses
from typing import Any

from energy_models.training.settings import Settings, flatten


def watched(settings: Settings, read: set[str], prefix: str = "") -> Settings:
    """A copy that adds to `read` the dotted name of each setting that is looked up."""
    kind: Any = type(settings)
    fields, own = flatten(settings, prefix), dict(vars(settings))
    inner = [field.name for field in dataclasses.fields(kind) if prefix + field.name not in fields]
    groups = {name: watched(own[name], read, f"{prefix}{name}.") for name in inner}

    class Watched(kind):
        short_name = vars(kind).get("short_name")

        def __getattribute__(self, name: str) -> Any:
            if name == "__class__":  # so that it equals the original, and `dataclasses.replace` makes a plain one
                return kind
            if prefix + name in fields:
                read.add(prefix + name)
            elif name == "__dict__" or (name in own and name not in groups):  # it may be derived from any setting
                read.update(fields)
            return object.__getattribute__(self, name)

    copy = object.__new__(Watched)
    object.__getattribute__(copy, "__dict__").update(own | groups)
    return copy
