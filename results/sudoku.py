"""Scores Sudoku runs on public puzzles, and keeps the mean over the runs: `python -m results.sudoku NAME RUN...`.

ENERGY_MODELS_DATA names the folder whose sudoku/ holds the files; docs/sudoku.md says where they come from.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

import energy_models as em
from energy_models.data import sudoku
from energy_models.data.sudoku_files import read_puzzles
from energy_models.tasks.sudoku.solving import convergence
from energy_models.training.scoring import over_folds
from results import store


def rrn_part(folder: Path, *, tuning: bool, most: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Every fifth solution's puzzles are for tuning, and the others' are reported. `most` takes a fixed sample."""
    puzzles, solutions, _ = read_puzzles(folder / "rrn-valid.csv.xz")
    rows = np.flatnonzero((sudoku.solution_groups(solutions, symmetric=False) % 5 == 0) == tuning)
    rows = np.random.default_rng(0).permutation(rows)[:most]
    rows = rows[np.argsort(np.count_nonzero(puzzles[rows], axis=1), kind="stable")]  # like puzzles rest together
    return puzzles[rows], solutions[rows]


def measure(run: Any, rrn: tuple[np.ndarray, np.ndarray], others: dict[str, np.ndarray]) -> dict[str, float]:
    """One run's scores, and the baseline's."""
    found = convergence(run.model, *rrn, None)
    scores = {f"after_{steps}": share for steps, share in zip(found["steps"], found["score"], strict=True)}
    scores |= {name: found[name] for name in ("wrong_from_search", "wrong_from_energy", "rose")}
    scores |= {"energy_auc": found["energy_auc"] or np.nan, "rrn": found["score"][-1]}
    scores |= {"rrn_17": found["by_difficulty"]["17"]["score"][-1]}
    for name, puzzles in others.items():
        found = convergence(run.model, puzzles, np.zeros_like(puzzles), None)
        scores |= {name: found["score"][-1], "rose": scores["rose"] + found["rose"]}
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help='the entry in scores.json, or "tuning" to print scores on the tuning part')
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--command", default="", help="how the runs were trained")
    parser.add_argument("--descent-steps", type=int)
    parser.add_argument("--restarts", type=int)
    parser.add_argument("--most", type=int, help="puzzles of rrn-valid to score (default: the whole part)")
    parser.add_argument("--only-rrn", action="store_true", help="leave out top95 and the diabolical puzzles")
    options = parser.parse_args()

    folder, tuning = Path(os.environ["ENERGY_MODELS_DATA"]) / "sudoku", options.name == "tuning"
    rrn = rrn_part(folder, tuning=tuning, most=options.most)
    files = {} if tuning or options.only_rrn else {"top95": "top95.txt", "diabolical": "exchange-diabolical-10k.txt.xz"}
    others = {name: read_puzzles(folder / file).puzzles[:1000] for name, file in files.items()}
    made, each = sudoku.generate(500, seed=2**31)[0], []  # no run can have this seed
    for run in map(em.load, options.runs):
        run = run.with_descent(steps=options.descent_steps, restarts=options.restarts)
        each.append(measure(run, rrn, {"easy": made, **others}))
        print(json.dumps(each[-1]), flush=True)
    if not tuning:
        sets = {"easy": made, "rrn": rrn[0], "rrn_17": rrn[0][np.count_nonzero(rrn[0], axis=1) == 17], **others}
        forced = {name: sudoku.solves(sudoku.fill_forced(grids), grids).mean() for name, grids in sets.items()}
        entry = {"command": options.command, "runs": len(each), "rrn_puzzles": len(rrn[0]), "test": over_folds(each)}
        entry |= {"baselines": {"forced_cells": forced}, "parameters": run.results["parameters"]}
        store.write(store.stored() | {options.name: entry})


if __name__ == "__main__":
    main()
