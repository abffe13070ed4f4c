"""The built-in experiments. Each loads on first use, so that listing them is instant."""

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from energy_models.tasks.et_images.task import ETImages, ImageModel

__all__ = ["ETImages", "ImageModel"]


class _Entry(NamedTuple):
    target: str
    summary: str


_HOMES = {"ETImages": "et_images.task", "ImageModel": "et_images.task"}
BUILT_IN = {"et-images": _Entry("ETImages", "an Energy Transformer fills in hidden patches of images")}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
