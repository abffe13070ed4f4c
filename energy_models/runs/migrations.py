"""Every setting that a built-in task has renamed, and every default that it has changed, in one table.

A recipe, a run's `config.toml` and an export state their format, and are read as that format meant them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from energy_models.training.settings import dotted
from energy_models.training.task import Task

Table = dict[str, Any]
"""A recipe's nested tables."""


@dataclass(frozen=True)
class Change:
    """What some tasks, and their subclasses, did differently up to the format `until`.

    Attributes:
        kinds: It holds only for these values of `model.kind`; for all if empty.
        renamed: Today's name of each former setting, both dotted.
        converted: Rewrites in place what a renaming cannot.
        defaults: The former defaults by dotted name, in which "None" stands for None, or a function that finds them
            from the settings that the recipe states and the task.
    """

    until: int
    tasks: str
    kinds: str = ""
    renamed: Mapping[str, str] = field(default_factory=dict)
    converted: Callable[[Table, Any], None] = lambda table, task: None
    defaults: Mapping[str, Any] | Callable[[Table, Any], Mapping[str, Any]] = field(default_factory=dict)


def _one_setting(**pairs: str) -> Callable[[Table, Any], dict[str, Any]]:
    """Each pair of the model's sizes was one setting. So each defaults to the other, unless that is 0."""
    both_ways = [*pairs.items(), *((second, first) for first, second in pairs.items())]
    return lambda stated, task: {
        f"model.{name}": stated[f"model.{other}"]
        for name, other in both_ways
        if stated.get(f"model.{other}") not in (None, "None", 0)
    }


def _plain_step(stated: Table, task: Any) -> dict[str, Any]:
    """The default step was not guarded."""
    return {"model.step": task.model.usual_step} if task.model.step is None else {}


def _named_baselines(table: Table, task: Any) -> None:
    if isinstance(table.get("simple_baselines"), bool):
        table["against"] = ("mean_image", "nearest_neighbour", "linear_gaussian") * table.pop("simple_baselines")


def _unnamed_blocks(table: Table, task: Any) -> None:
    """Four blocks were the default, which a masked model ignored."""
    if (model := _model(table)).get("blocks") == 4:
        model["blocks"] = "None"


def _layer_for_each_step(table: Table, task: Any) -> None:
    model = _model(table)
    sizes = [model.get(name, getattr(task.model, name)) for name in ("blocks", "steps")]
    if "depth" not in model and all(type(size) is int for size in sizes):
        kept = {name: value for name, value in model.items() if name not in ("blocks", "steps")}
        table["model"] = kept | {"depth": math.prod(sizes)}


def _both_penalties(table: Table, task: Any) -> None:
    if table.get("penalty") == "auto" and "masks" in table:
        table["penalty"] = "both"


def _first_treatment(stated: Table, task: Any) -> dict[str, Any]:
    former = {"against": [], "attention_weight": 1.0, "all_attention": False, "layers": [-1], "penalty": "auto"}
    former |= {"swap_backgrounds": False, "penalty": "both"} if "masks" in stated else {}
    return former | ({"pixel_share": False} if stated.get("all_attention") else {})


_CLASSIFIERS = "classify sort-of-clevr same-different rmts treat"

# Renamings apply from the bottom up, which is the order of time. Of two former defaults, the lower one holds.
CHANGES = (
    Change(2, f"et-images et-text et-graphs et-anomaly {_CLASSIFIERS}", defaults=_plain_step),
    Change(
        2,
        "et-images",
        defaults={"model.dim": 128, "model.heads": 8, "model.memories": 256, "model.global_memories": 0}
        | {"optimizer.learning_rate": 6e-3, "optimizer.muon": 0.0, "augment": "none"},
    ),
    Change(2, "et-text classify sort-of-clevr math", defaults={"optimizer.muon": 0.0}),
    Change(2, "treat", defaults={"try_swap_alone": False}),
    Change(2, "sudoku", defaults={"study_searches": [], "model.repel": True}),
    Change(2, "et-density", renamed={"muon": "optimizer.muon"}, defaults={"model.guarded": False}),
    Change(
        2,
        "et-equilibrium",
        renamed={
            "model.steps": "descent_steps",
            "model.rule": "rule",
            "model.restarts": "restarts",
            "depth": "training_depth",
        },
    ),
    Change(
        1,
        "et-images et-equilibrium et-density classify treat",
        defaults=lambda stated, task: {"plain_folders": "data" in stated},
    ),
    Change(1, "et-images", converted=_named_baselines, defaults=_one_setting(memories="hidden", steps="depth")),
    Change(1, "et-images", "vit", renamed={"model.memories": "model.hidden", "model.steps": "model.depth"}),
    Change(1, "et-text", defaults=_one_setting(memories="hidden", blocks="depth")),
    Change(1, "et-text", "et", converted=_unnamed_blocks),
    Change(1, "et-text", "transformer", renamed={"model.memories": "model.hidden", "model.blocks": "model.depth"}),
    Change(1, "et-graphs et-anomaly", renamed={"model.guarded": "model.backtracking"}),
    Change(1, "et-graphs", renamed={"model.positions": "model.eigenvectors"}, defaults=_one_setting(blocks="depth")),
    Change(1, "et-graphs", "gin", renamed={"model.blocks": "model.depth"}),
    Change(1, "et-anomaly", renamed={"splits": "seeds"}),
    Change(1, "et-anomaly", "gcn mlp", converted=_layer_for_each_step),
    Change(1, "hopfield-mil", renamed={"repeats": "seeds"}),
    Change(
        1,
        "rmts",
        defaults={"steps": 1500, "scenes": 64_000, "same_share": 0.5, "disentangle": 0.0, "pipeline": 0.0}
        | {"optimizer.learning_rate": 1e-3, "optimizer.final_share": 0.01, "optimizer.weight_decay": 0.05}
        | {"model.dim": 32, "model.hidden": 96},
    ),
    Change(
        1, _CLASSIFIERS, defaults={"model.norms": "all", "model.write_gradient": False, "model.orthogonal_steps": 0}
    ),
    Change(1, _CLASSIFIERS, defaults=_one_setting(hidden="memories", depth="steps")),
    Change(1, _CLASSIFIERS, "et", renamed={"model.hidden": "model.memories", "model.depth": "model.steps"}),
    Change(1, "treat", converted=_both_penalties, defaults=_first_treatment),
)


def migrate(table: Table, task: Task, version: int | None) -> None:
    """Give a recipe's settings today's names, in place. One that states no format may use any former name."""
    for change in reversed(_changes(task, table, version or 1)):
        for former, name in change.renamed.items():
            source, old = _place(table, former)
            if old in source and "." in name:  # the recipe may have no table for the new name yet
                table.setdefault(name.partition(".")[0], {})
            target, new = _place(table, name)
            if old in source and new not in target:
                target[new] = source.pop(old)
        change.converted(table, task)


def former_defaults(task: Task, table: Table, version: int | None) -> dict[str, Any]:
    """By dotted name, what a migrated recipe of that format means by leaving a setting out, if not today's default."""
    found: dict[str, Any] = {}
    for change in _changes(task, table, version) if version else ():
        found |= change.defaults(dotted(table), task) if callable(change.defaults) else change.defaults
    return found


def _changes(task: Any, table: Table, version: int) -> list[Change]:
    names = {vars(kind).get("short_name") for kind in type(task).__mro__}
    return [
        change
        for change in CHANGES
        if version <= change.until
        and names.intersection(change.tasks.split())
        and (not change.kinds or _model(table).get("kind", task.model.kind) in change.kinds.split())
    ]


def _place(table: Table, name: str) -> tuple[Table, str]:
    """The table that holds a setting, and its key there."""
    group, _, key = name.rpartition(".")
    return _group(table, group) if group else table, key


def _model(table: Table) -> Table:
    return _group(table, "model")


def _group(table: Table, name: str) -> Table:
    """If it is no table, reading the settings will say so."""
    return group if isinstance(group := table.get(name), dict) else {}
