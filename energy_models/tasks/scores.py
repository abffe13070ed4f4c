"""Scores that tasks share."""

import numpy as np
import scipy.stats
from jaxtyping import Float, Int


def roc_auc(scores: Float[np.ndarray, " N"], labels: Int[np.ndarray, " N"]) -> float:
    """The chance that a positive example outscores a negative one, ties counting half. NaN with one class."""
    positive = labels == 1
    pairs = positive.sum() * (~positive).sum()
    ranks = scipy.stats.rankdata(scores)[positive]
    return float((ranks.sum() - len(ranks) * (len(ranks) + 1) / 2) / pairs) if pairs else float("nan")
