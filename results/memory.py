"""`em.hopfield.Memory` beside k nearest neighbours on the shipped Fashion-MNIST pictures: `python -m results.memory`.

Each seed draws the stored and the validation pictures from the training split, and 500 from the test split. Every
method's one setting is chosen on the validation pictures, from nine values.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

import energy_models as em

STORED, HELD_OUT, STEPS = 1000, 500, 10
KS = (1, 2, 3, 5, 8, 12, 20, 32, 50)
BETAS = tuple(2.0 ** np.arange(-2, 2.5, 0.5))
TOP_HALF = np.arange(784) < 392

Pictures = tuple[np.ndarray, np.ndarray]
Method = tuple[Callable[[np.ndarray, Any], np.ndarray], Sequence[Any]]


def pictures(split: Any, rows: np.ndarray) -> Pictures:
    batch = em.data.take(split, rows)
    return batch["image"].reshape(len(rows), -1), batch["label"]


def vote(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("bk,bkc->bc", weights, np.eye(10)[labels]).argmax(1)


def methods(patterns: np.ndarray, labels: np.ndarray) -> dict[str, dict[str, Method]]:
    """For each question and method, a function of the queries and a setting, and the settings to try."""
    memory, searched = em.hopfield.Memory(patterns, labels), {}

    def recall(queries: np.ndarray, beta: float | None, **options: Any) -> em.hopfield.Recalled:
        return (memory if beta is None else memory.replace(beta=beta)).recall(queries, **options)

    def neighbours(queries: np.ndarray, k: int, seen: int) -> np.ndarray:
        if (key := (queries.tobytes(), seen)) not in searched:
            searched[key] = cdist(queries[:, :seen], patterns[:, :seen], "sqeuclidean").argsort(1)
        return searched[key][:, :k]

    def neighbours_vote(queries: np.ndarray, k: int) -> np.ndarray:
        nearer_breaks_ties = np.broadcast_to(1 + 1e-3 / 2.0 ** np.arange(k), (len(queries), k))
        return vote(labels[neighbours(queries, k, 784)], nearer_breaks_ties)

    def members_vote(queries: np.ndarray, beta: float) -> np.ndarray:
        found = recall(queries, beta, steps=0, top_k=max(KS))
        return vote(labels[np.asarray(found.members)], found.weights)

    def label(queries: np.ndarray, beta: float | None) -> np.ndarray:
        return recall(queries, beta, steps=STEPS).value

    def completion(steps: int) -> Callable[[np.ndarray, Any], np.ndarray]:
        return lambda queries, beta: recall(queries, beta, known=TOP_HALF, steps=steps).state

    return {
        "accuracy": {
            "k nearest neighbours": (neighbours_vote, KS),
            "memory, default β": (label, [None]),
            "memory, β chosen": (label, BETAS),
            "memory, β chosen, steps=0": (members_vote, BETAS),
        },
        "squared error": {
            "k nearest neighbours": (lambda queries, k: patterns[neighbours(queries, k, 392)].mean(1), KS),
            "memory, default β": (completion(STEPS), [None]),
            "memory, β chosen": (completion(STEPS), BETAS),
            "memory, β chosen, steps=0": (completion(0), BETAS),
        },
    }


def score(question: str, method: Callable[[np.ndarray, Any], np.ndarray], setting: Any, held_out: Pictures) -> float:
    images, labels = held_out
    if question == "accuracy":
        return float(np.mean(np.asarray(method(images, setting)) == labels))
    completed = np.asarray(method(np.where(TOP_HALF, images, np.nan), setting))
    return float(np.mean((completed - images)[:, ~TOP_HALF] ** 2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    splits, scores, settings = em.data.fashion_mnist().splits, defaultdict(list), defaultdict(list)
    for seed in range(parser.parse_args().seeds):
        rng = np.random.default_rng(seed)
        stored, tuning, _ = np.split(rng.permutation(len(splits["train"])), [STORED, STORED + HELD_OUT])
        validation = pictures(splits["train"], tuning)
        test = pictures(splits["test"], rng.permutation(len(splits["test"]))[:HELD_OUT])
        for question, rivals in methods(*pictures(splits["train"], stored)).items():
            for name, (method, tried) in rivals.items():
                choose = max if question == "accuracy" else min
                setting = choose(tried, key=lambda each: score(question, method, each, validation))
                scores[question, name].append(score(question, method, setting, test))
                settings[question, name].append(setting and round(float(setting), 2))
    print("| score | method | mean ± sd | less k nearest neighbours | settings |\n|---|---|---|---|---|")
    for (question, name), found in scores.items():
        gaps = np.subtract(found, scores[question, "k nearest neighbours"])
        spreads = (f"{np.mean(each):.4f} ± {np.std(each, ddof=1):.4f}" for each in (found, gaps))
        print(f"| {question} | {name} | {' | '.join(spreads)} | {settings[question, name]} |")
