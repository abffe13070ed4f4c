"""A program written against a release keeps working in every later one."""

import pytest

from tests.promises.interface import breaks, current, parameters, stored


def test_nothing_public_has_gone_or_changed():
    assert breaks(stored(), current()) == []


def test_all_that_is_public_is_in_the_snapshot():
    assert current() == stored(), "if these are meant to be public for good, run `python -m tests.promises.interface`"


@pytest.mark.parametrize(
    ("later", "compatible"),
    [
        (lambda x, steps=1, *, key=None, tol=0: 0, True),
        (lambda x=0, steps=1, key=None: 0, True),
        (lambda state, steps=1, *, key=None: 0, False),
        (lambda x, steps=2, *, key=None: 0, False),
        (lambda x, steps, *, key=None: 0, False),
        (lambda x, tol=0, steps=1, *, key=None: 0, False),
        (lambda x, *, steps=1, key=None: 0, False),
        (lambda x, steps=1: 0, False),
        (lambda x, steps=1, *, tol, key=None: 0, False),
    ],
)
def test_what_counts_as_a_break(later, compatible):
    released = {"f": parameters(lambda x, steps=1, *, key=None: 0)}
    assert (breaks(released, {"f": parameters(later)}) == []) == compatible
    assert breaks(released, {}) == ["f is gone"]
