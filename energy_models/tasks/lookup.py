"""From a task's name, a recipe and flags to the task."""

import pkgutil
from collections.abc import Sequence

from energy_models import tasks
from energy_models.errors import InputError
from energy_models.training.recipes import read_task_recipe, stored_task
from energy_models.training.settings import flatten, override, unknown
from energy_models.training.task import Task, task_name


def configure(name: str, recipe: str | None, flags: Sequence[str]) -> Task:
    """The named task with its defaults, overridden by a recipe's settings and then by flags."""
    task = find_task(name)
    if recipe is not None:
        written_for, table = read_task_recipe(recipe)
        if written_for not in (None, name, task_name(task)):
            raise InputError(f"{recipe}: is a recipe for {written_for}, not for {name}.")
        try:
            task = override(task, table)
        except InputError as error:
            raise InputError(f"{recipe}: {error}") from None
    return with_flags(task, flags, f"energy-models train {name}")


def with_flags(task: Task, flags: Sequence[str], program: str) -> Task:
    """The task, overridden by flags."""
    import tyro

    task, rest = tyro.cli(type(task), default=task, args=flags, prog=program, return_unknown_args=True)
    if rest:
        known = [f"--{setting.replace('_', '-')}" for setting in (*flatten(task), "out", "config")]
        raise unknown("flag", rest[0].partition("=")[0], known)
    return task


def recipe_task(recipe: str) -> str:
    """The name of the task that a recipe is for."""
    name, _ = read_task_recipe(recipe)
    if name is None:
        raise InputError(f"{recipe}: names no task. Give one first, as in `train et-images --config ...`.")
    return name


def find_task(name: str) -> Task:
    """A built-in task, or the `Task` class or instance that "module:name" imports."""
    if name in tasks.BUILT_IN:
        return getattr(tasks, tasks.BUILT_IN[name].target)()
    if name == "treat":  # it needs a run to start from, and so is not listed
        return tasks.Treat()
    if ":" not in name:
        raise unknown("task", name, tasks.BUILT_IN)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"cannot import the task {name}: {error}. Its module must be installed or in the current folder; "
            "from Python, em.load(run, task=YourTask) names it directly."
        ) from None
    if isinstance(found, type) and issubclass(found, Task):
        return stored_task(found, {})
    if not isinstance(found, Task):
        raise InputError(f"{name} must be an em.Task or a subclass of it, got {type(found).__name__}")
    return found
