"""Recomputing a step in the backward pass, except for what is dear to compute and cheap to store."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

Values = TypeVar("Values")

_KEPT = "kept_by_descend"
_POLICY = jax.checkpoint_policies.save_only_these_names(_KEPT)


def keep(values: Values) -> Values:
    """Mark values to be stored rather than recomputed."""
    return checkpoint_name(values, _KEPT)


def recomputed(step: Callable[..., Any]) -> Callable[..., Any]:
    """A scan's body that stores only its inputs and the values marked by `keep`."""
    return jax.checkpoint(step, prevent_cse=False, policy=_POLICY)
