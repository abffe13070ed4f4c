"""Labels of any spelling, as the classes of graphs or as a network's anomalies."""

import numpy as np
from jaxtyping import Int

from energy_models.data import columns, numerals
from energy_models.data.graphs.edges import Where
from energy_models.data.graphs.features import Coded, number
from energy_models.errors import InputError

MAX_FRACTIONAL_CLASSES = 20
UNLABELLED = numerals.MISSING | {"unknown", "unlabelled", "unlabeled"}
NORMAL_WORDS = frozenset({"normal", "benign", "inlier", "licit", "legit", "legitimate", "genuine", "honest", "ham"})
ANOMALY_WORDS = frozenset({
    "anomaly", "anomalous", "abnormal", "outlier", "fraud", "fraudulent", "fraudster", "illicit", "malicious", "spam",
    "fake",
})  # fmt: skip


def graph_classes(labels: Coded, name: str, where: Where) -> tuple[Int[np.ndarray, " G"], tuple[str, ...]]:
    """Each graph's class, and the classes' names in sorted order."""
    labels = merged(labels)
    for code, text in enumerate(labels.texts):
        if text.casefold() in numerals.MISSING:
            raise InputError(f"{where(labels.first_row(code))}: the label is missing: {text!r}. Every graph needs one.")
    if pair := columns.lookalikes(labels.texts):
        raise InputError(f"{name}: are {pair[0]!r} and {pair[1]!r} one class? Spell them alike, or apart.")
    if len(labels.texts) > MAX_FRACTIONAL_CLASSES and any(number(text) % 1 > 0 for text in labels.texts):
        raise InputError(f"{name}: its labels are {len(labels.texts):,} different real numbers, not classes.")
    return labels.codes, tuple(labels.texts)


def anomalies(labels: Coded, name: str, positive: str | None) -> tuple[Int[np.ndarray, " n"], tuple[str, str]]:
    """1 for an anomaly, 0 for a normal node, −1 for an unlabelled one; and the names of the first two."""
    labels = merged(labels)
    chosen = None if positive is None else columns.plain(merged(Coded.of([str(positive)])).texts[0])
    code_of = {columns.plain(text): code for code, text in enumerate(labels.texts)}
    code_of = {text: code for text, code in code_of.items() if text not in UNLABELLED or text == chosen}
    if len(code_of) > 2 and chosen != "-1":
        code_of.pop("-1", None)
    shown = ", ".join(repr(labels.texts[code][:40]) for code in list(code_of.values())[:8])
    if len(code_of) < 2:
        found = f"every label is {shown}" if code_of else "no node has a label"
        raise InputError(f"{name}: {found}. A network needs both normal nodes and anomalies.")
    if positive is None:
        counts = np.bincount(labels.codes)
        chosen = _usual_anomaly({text: int(counts[code]) for text, code in code_of.items()})
    if chosen not in code_of:
        more, given = ", ..." if len(code_of) > 8 else "", "" if positive is None else f", not {positive!r}"
        raise InputError(f"{name}: the labels are {shown}{more}. Set --positive to the one for an anomaly{given}.")
    anomaly, normal = code_of.pop(chosen), list(code_of.values())
    meaning = np.full(len(labels.texts), -1, np.int32)
    meaning[normal], meaning[anomaly] = 0, 1
    return meaning[labels.codes], (labels.texts[normal[0]] if len(normal) == 1 else "other", labels.texts[anomaly])


def _usual_anomaly(counts: dict[str, int]) -> str | None:
    if len(counts) != 2:
        return None
    for low, high in (tuple(counts), tuple(counts)[::-1]):
        if (low in NORMAL_WORDS and high in ANOMALY_WORDS) or (high in NORMAL_WORDS and _negates(low, high)):
            return high if high in ANOMALY_WORDS else low
        # scikit-learn marks outliers with −1 and Elliptic with 1 beside 2, so these pairs need the counts to agree.
        is_doubtful = (low, high) in (("-1", "1"), ("1", "2")) and counts[high] > counts[low]
        if columns.is_usual_pair(low, high) and not is_doubtful:
            return high
    return None


def _negates(low: str, high: str) -> bool:
    return low.endswith(high) and columns.is_usual_pair(low, high)


def merged(labels: Coded) -> Coded:
    """In order, with one spelling for "Yes" and "yes"."""
    labels, spelling = labels.in_order(), dict[str, str]()
    return labels.renamed([spelling.setdefault(columns.plain(text), text) for text in labels.texts])
