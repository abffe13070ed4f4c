"""A task as a TOML file: recipes, and a run's `config.toml`, which is one."""

import os
import re
import tomllib
from typing import Any

import tomli_w

from energy_models.errors import InputError
from energy_models.training import settings
from energy_models.training.task import Task, task_name

FORMAT = 1
"""The version of run folders and recipes."""


def config_text(task: Task) -> str:
    """The task's `config.toml`. Settings that would not read back the same are refused now, before any training."""
    table = settings.to_table(task, stored_task(task, {}))
    if reserved := table.keys() & {"format", "task"}:
        raise InputError(f"a setting cannot be called {min(reserved)}, which config.toml uses itself")
    try:
        same = settings.flatten(stored_task(task, tomllib.loads(tomli_w.dumps(table)))) == settings.flatten(task)
    except InputError as error:
        raise InputError(f"the task's settings cannot be read back from config.toml: {error}") from None
    if not same:
        raise InputError("the task's settings do not read back the same from config.toml; use plain values")
    text = tomli_w.dumps({"format": FORMAT, "task": task_name(task), **table})
    if line := re.search(r".*[\ud800-\udfff].*", text):  # how Python holds a path's bytes that are not UTF-8
        raise InputError(f"config.toml cannot hold {line[0]!a}, which is not UTF-8. Rename the file or folder.")
    return text


def stored_task(like: Task | type[Task], table: dict[str, Any]) -> Task:
    """The task that a run's `config.toml` describes. What it does not mention has its class's default."""
    try:
        defaults = (like if isinstance(like, type) else type(like))()
    except TypeError as error:
        raise InputError(f"every setting of a task needs a default: {error}") from None
    return settings.override(defaults, table)


def read_task_recipe(path: str | os.PathLike[str]) -> tuple[str | None, dict[str, Any]]:
    """The task that a recipe names, if any, and its settings."""
    table = settings.read_recipe(path)
    require_format(table.pop("format", 1), path)
    name = table.pop("task", None)
    if not isinstance(name, str | None):
        raise InputError(f"{path}: task must be text in quotes, got {name!r}")
    return name, table


def require_format(version: Any, path: str | os.PathLike[str]) -> None:
    """Refuse a file from a later release."""
    if isinstance(version, bool) or not isinstance(version, int | float) or not version >= 1 or version % 1:
        raise InputError(f"{path}: format must be a whole number from 1, without quotes, got {version!r}.")
    if version > FORMAT:
        raise InputError(
            f"{path}: has format {version!r}, and this release reads up to {FORMAT}. Upgrade energy-models."
        )
