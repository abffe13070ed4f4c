"""The folds that a run trains on and scores, whoever wrote its task, and what the audit says about them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from energy_models.data import Dataset
from energy_models.data.audit import check_labels
from energy_models.training.copies import is_large, without_copies
from energy_models.training.official_splits import unlabelled_splits
from energy_models.training.task import Fold, Task, is_built_in


def audited_split(task: Task, data: Dataset) -> Sequence[Fold]:
    """`task.split`, with no copy of a training example held out. Large data still needs `ready_to_score`."""
    folds = task.split(data)
    if not data.needs_audit or (is_built_in(task) and data.audit == "full"):  # its `split` has seen to it
        return folds
    return without_copies(task, data, folds, content=not is_large(data))


def is_audited_late(data: Dataset) -> bool:
    return data.needs_audit and is_large(data)


def ready_to_score(task: Task, data: Dataset, folds: Sequence[Fold]) -> Sequence[Fold]:
    """The folds of data that was too large to hash before the first step, now without copies."""
    return without_copies(task, data, folds) if is_audited_late(data) else folds


def notes_on(task: Task, data: Dataset) -> list[str]:
    """What the reader left unused, and what is odd about the labels. Labels that would give a false score raise."""
    return [
        *data.unused,
        *(
            f"The {len(data.splits[name]):,} {name} images have no labels, so a {name} split is drawn from the others."
            for name in (unlabelled_splits(data) if task.uses_labels else ())
        ),
        *(check_labels(data) if task.uses_labels and data.audit == "full" and data.needs_audit else ()),
    ]


def audit_results(data: Dataset, folds: Sequence[Fold], notes: Sequence[str]) -> dict[str, Any]:
    """What `results.json` and `inspect` have under "audit"."""
    left_out = {
        split: sum({id(getattr(fold, split)): getattr(fold.copies, split) for fold in folds}.values())
        for split in ("validation", "test")
    }
    names = np.unique(np.concatenate([[""], *data.groups.values()]))
    groups = {"groups": len(names) - 1} if data.groups else {}
    return {"copies": max(fold.copies.found for fold in folds), **groups, "left_out": left_out, "notes": list(notes)}
