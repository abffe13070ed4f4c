"""Skipping work that no example of a batch needs."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

Result = TypeVar("Result")


def if_any(wanted: Bool[Array, "*groups"], work: Callable[[], Result], otherwise: Result) -> Result:
    """`work()` if any example wants it, in this group or anywhere in a `vmap`ped batch."""
    return jax.lax.cond(_any_in_batch(jnp.any(wanted)), work, lambda: otherwise)


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """`flag`, but under `vmap` one answer for the whole batch: a batched `cond` runs both branches."""
    return flag


@_any_in_batch.def_vmap
def _(size: int, batched: list[bool], flags: Bool[Array, " batch"]) -> tuple[Bool[Array, ""], bool]:
    return _any_in_batch(jnp.any(flags)), False
