"""Passes over a store of patterns, a block at a time, so that memory does not follow patterns × queries."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from energy_models.core.batching import varying_as
from energy_models.core.precision import accumulator_type
from energy_models.kernels.shared import contract, keep_whole

Carry = TypeVar("Carry")
Patterns = Float[Array, "M D"]
Mask = Bool[Array, " M"] | None

BLOCK = 1024


def fold_blocks(
    add: Callable[[Carry, Float[Array, "block D"], Bool[Array, " block"]], Carry],
    start: Carry,
    patterns: Patterns,
    mask: Mask,
) -> Carry:
    """Call `add(carry, rows, usable)` on each block in turn. The store is neither padded nor copied."""
    return fold_numbered_blocks(lambda carry, rows, usable, _: add(carry, rows, usable), start, patterns, mask)


def fold_numbered_blocks(add: Callable[..., Carry], start: Carry, patterns: Patterns, mask: Mask) -> Carry:
    """`fold_blocks`, where `add(carry, rows, usable, numbers)` is also told the rows' numbers."""
    count, size = len(patterns), min(len(patterns), BLOCK)

    def one(carry: Carry, first: Array) -> tuple[Carry, None]:
        # The last block overlaps the one before, and leaves out the rows that both hold.
        offset = jnp.minimum(first, count - size)
        numbers = offset + jnp.arange(size, dtype=jnp.int32)
        usable = numbers >= first
        if mask is not None:
            usable &= jax.lax.dynamic_slice_in_dim(mask, offset, size)
        return add(carry, jax.lax.dynamic_slice_in_dim(patterns, offset, size), usable, numbers), None

    return jax.lax.scan(jax.checkpoint(one, prevent_cse=False), start, jnp.arange(0, count, size, jnp.int32))[0]


def scores(x: Float[Array, " D"], patterns: Patterns, beta: Array, mask: Mask) -> Float[Array, " M"]:
    """β X x, and −∞ where masked."""
    z = beta * contract("md,d->m", patterns, x)
    return z if mask is None else jnp.where(mask, z, -jnp.inf)


@jax.custom_jvp
def blockwise_logsumexp(x: Float[Array, " D"], patterns: Patterns, beta: Array, mask: Mask) -> Array:
    """The log-sum-exp of `scores`, or 0 if all are masked. Value and gradient in x together cost one pass."""
    return _read(x, patterns, beta, mask)[0]


@functools.partial(blockwise_logsumexp.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, patterns, beta, mask = primals
    value, mean = keep_whole(_read)(*primals)
    if all(isinstance(tangent, SymbolicZero) for tangent in tangents[1:3]):
        return value, beta * jnp.sum(mean * tangents[0].astype(mean.dtype))
    dense = tuple(jnp.zeros(t.shape, t.dtype) if isinstance(t, SymbolicZero) else t for t in tangents[:3])
    return value, jax.jvp(lambda x, patterns, beta: _read(x, patterns, beta, mask)[0], (x, patterns, beta), dense)[1]


def _read(x: Array, patterns: Patterns, beta: Array, mask: Mask) -> tuple[Array, Float[Array, " D"]]:
    """The log-sum-exp and the softmax's mean of the patterns, rescaled as larger scores turn up."""

    def add(carry: tuple[Array, Array, Array], rows: Array, usable: Array) -> tuple[Array, Array, Array]:
        top, total, weighted = carry
        z = scores(x, rows, beta, usable)
        new_top = jnp.maximum(top, jax.lax.stop_gradient(z).max())
        weights, rescale = jnp.exp(z - new_top), jnp.exp(top - new_top)
        return (
            new_top,
            rescale * total + weights.sum(),
            rescale * weighted + contract("m,md->d", weights.astype(rows.dtype), rows),
        )

    zero = jnp.zeros((), accumulator_type(x, patterns, beta))
    start = (zero + jnp.finfo(zero.dtype).min, zero, jnp.zeros_like(x, zero.dtype))
    top, total, weighted = fold_blocks(add, varying_as(x, start), patterns, mask)
    divisor = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, top + jnp.log(divisor)), weighted / divisor
