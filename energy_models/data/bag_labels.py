"""Which bag each instance is in, and which instances are positive, from names of any spelling."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from energy_models.data import columns, numerals
from energy_models.data.graphs.edges import Where
from energy_models.errors import InputError


def owners(bags: Sequence[str], where: Where) -> tuple[list[str], Int[np.ndarray, " I"]]:
    """The bags' names in order of first appearance, and each instance's place among them."""
    spellings = _spellings(bags, "bag", where)
    seen: dict[str, str] = {}
    for bag, plain in spellings.items():
        if seen.setdefault(plain, bag) != bag:
            raise InputError(
                f"{where(bags.index(bag))}: are {bag!r} and {seen[plain]!r} one bag? Spell them alike, or apart."
            )
    numbers = {bag: number for number, bag in enumerate(spellings)}
    return list(numbers), np.array([numbers[bag] for bag in bags])


def _spellings(texts: Sequence[str], what: str, where: Where) -> dict[str, str]:
    """Each distinct text, in order of first appearance, with its plain spelling."""
    spellings = {text: columns.plain(text) for text in dict.fromkeys(texts)}
    for text, plain in spellings.items():
        if plain in numerals.MISSING:
            raise InputError(f"{where(texts.index(text))}: the {what} is missing: {text!r}. Every instance needs one.")
    return spellings


def classes(
    name: str, labels: Sequence[str], positive: str | None, where: Where
) -> tuple[tuple[str, str], Bool[np.ndarray, " I"]]:
    """The names of the negative and the positive class, and which instances are positive."""
    spellings = _spellings(labels, "label", where)
    names: dict[str, str] = {}
    for text, plain in spellings.items():
        names.setdefault(plain, plain if plain.lstrip("-").isdigit() else text)
        if len(names) > 2:
            raise InputError(
                f"{where(labels.index(text))}: {text!r} is a third label, after {list(names.values())[:2]}. "
                "Bags have two classes; check label_column."
            )
    if len(names) < 2:
        raise InputError(f"{name}: every label is {labels[0]!r}. Bags have two classes; check label_column.")
    for low, high in (tuple(names), tuple(names)[::-1]):
        if columns.is_usual_pair(low, high) if positive is None else high == columns.plain(str(positive)):
            return (names[low], names[high]), np.array([spellings[label] == high for label in labels])
    options = " and ".join(map(repr, names.values()))
    given = "" if positive is None else f", not {positive!r}"
    raise InputError(f"{name}: the labels are {options}. Set positive to the one that marks a positive bag{given}.")
