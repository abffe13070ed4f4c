"""Recomputing a step in the backward pass, except for what is dear to compute and cheap to store."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

Values = TypeVar("Values")

_KEPT, _KEPT_IF_SHORT = "kept_by_descend", "kept_by_a_short_descent"
_SHORT = 16
_POLICY = jax.checkpoint_policies.save_only_these_names(_KEPT)
_SHORT_POLICY = jax.checkpoint_policies.save_only_these_names(_KEPT, _KEPT_IF_SHORT)


def keep(values: Values) -> Values:
    """Mark values to be stored rather than recomputed."""
    return checkpoint_name(values, _KEPT)


def keep_if_short(values: Values) -> Values:
    """The same for values as large as the state, which a long descent has no room for."""
    return checkpoint_name(values, _KEPT_IF_SHORT)


def recomputed(step: Callable[..., Any], steps: int) -> Callable[..., Any]:
    """The body of a scan of `steps`, which stores only its inputs and the marked values."""
    return jax.checkpoint(step, prevent_cse=False, policy=_SHORT_POLICY if steps <= _SHORT else _POLICY)
