"""What a table's columns are called, and how its labels are spelled."""

import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Float

from energy_models.data import tables
from energy_models.data.tables import Table
from energy_models.errors import InputError

# Names are compared by `tables.key`. The second group counts only if no column has a name of the first.
BAG_NAMES = (
    ("bag", "bags", "bag_id", "bag_ids", "bag_name", "bag_index", "bag_number", "milbag"),
    ("molecule", "molecule_name", "molecule_id", "slide", "slide_id", "patient", "patient_id", "group", "group_id"),
)
LABEL_NAMES = (("label", "labels", "bag_label", "bag_labels", "instance_label", "class", "target"), ("y",))
IDENTIFIER = re.compile(
    r"(instance|inst|row|conformation)(id|name|index|idx|number|no)?|(patch|tile|segment)(id|name|index)|id|idx|index|unnamed\d+|level0"
)
NEGATIVE_WORDS = frozenset({"false", "f", "no", "n", "negative", "neg", "-", "absent"})
POSITIVE_WORDS = frozenset({"true", "t", "yes", "y", "positive", "pos", "p", "+", "present"})
NUMBERED_CLASSES = (("0", "1"), ("-1", "1"), ("1", "2"))


def shown(table: Table) -> str:
    """The header, for a message."""
    return ", ".join(repr(name[:40]) for name in table.header[:12]) + (", ..." if len(table.header) > 12 else "")


def matching(table: Table, name: str) -> list[int]:
    return [column for column, title in enumerate(table.header) if title == name] or table.find([name])


def named(table: Table, name: str, setting: str) -> list[int]:
    """The columns that a user's setting names."""
    if not (found := matching(table, name)):
        raise InputError(f"{table.name}: has no column {name!r}, which {setting} names. The header is {shown(table)}.")
    return found


def usual(table: Table, groups: Sequence[Sequence[str]], ignored: Collection[int] = ()) -> list[int]:
    """The columns with a name of the first group that any column has."""
    found = ([column for column in table.find(names) if column not in ignored] for names in groups)
    return next(filter(None, found), [])


def only(table: Table, found: Sequence[int], what: str, setting: str) -> int | None:
    """The one column that was found for a role, if any. `setting` is how the user leaves columns out."""
    if len(found) > 1:
        options = " and ".join(repr(table.header[column]) for column in found[:4])
        raise InputError(f"{table.name}: {options} could each be the {what}. Put all but one in {setting}.")
    return next(iter(found), None)


def counts_rows(series: Float[np.ndarray, " rows"]) -> bool:
    return len(series) >= 10 and np.array_equal(series, series[0] + np.arange(len(series)))


def is_identifier(title: str) -> bool:
    return bool(IDENTIFIER.fullmatch(tables.key(title))) or title in ("#", "...1")  # readr's name for an index


def plain(text: str) -> str:
    """One spelling for "Yes" and "yes", and for "1", "+1" and "1.0"."""
    text = " ".join(text.replace("−", "-").replace("–", "-").casefold().split())
    whole = re.fullmatch(r"([-+]?\d{1,18})(?:[.,]0+)?", text)
    if not whole and re.fullmatch(r"-?\d\.0+e\+0+", text):  # as np.savetxt writes 1
        return text.partition(".")[0]
    return str(int(whole[1])) if whole else text


def lookalikes(texts: Sequence[str]) -> tuple[str, str] | None:
    """The first two texts that differ only in case, in the letters' width or by a final stop."""
    seen: dict[str, str] = {}
    for text in texts:
        if (first := seen.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)) != text:
            return first, text
    return None


def is_usual_pair(low: str, high: str) -> bool:
    """Whether two `plain` labels are, by custom, the negative and the positive class."""
    negated = re.fullmatch(rf"(non|not|no)[-_ ]?{re.escape(high)}", low)
    return (low, high) in NUMBERED_CLASSES or (low in NEGATIVE_WORDS and high in POSITIVE_WORDS) or bool(negated)
