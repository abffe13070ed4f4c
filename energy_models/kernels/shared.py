"""What the kernels have in common."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def contract(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum that accumulates in float32 or wider, whatever its operands are."""
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.result_type(a, b, jnp.float32))


def keep_whole(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Shield `fn` from the first derivative's partial evaluation.

    That would strip the checkpoints from `fn`, and training's second derivative would then store
    every block's scores.
    """
    whole = jax.custom_jvp(fn)
    whole.defjvp(lambda primals, tangents: (whole(*primals), jax.jvp(fn, primals, tangents)[1]))
    return whole
