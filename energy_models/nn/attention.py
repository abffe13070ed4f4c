"""Ordinary multi-head attention, for all the models that have no energy."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from energy_models.kernels.shared import contract, nearness, rotate
from energy_models.nn.window import Window


class Attention(nnx.Module):
    """concat_h(softmax(Q_h K_hᵀ / √Y) V_h) · W_out, with any leading axes.

    Flax's own layer has no place for relative positions or a top-k, and keeps its cache as hidden state.

    Args:
        dim: The width D of the queries' tokens and of the result.
        heads: The number of heads H.
        head_dim: Each head's width Y.
        relative: See how far apart tokens are, as in `ETBlock`.
        bias: Whether queries, keys and values have biases.
        top_k: Each query attends to only this many keys.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        head_dim: int,
        *,
        relative: bool = False,
        bias: bool = True,
        top_k: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        linear = functools.partial(nnx.Linear, dtype=dtype, param_dtype=param_dtype, rngs=rngs)
        self.heads, self.head_dim, self.relative, self.top_k = heads, head_dim, relative, top_k
        self.query, self.key, self.value = (linear(dim, heads * head_dim, use_bias=bias) for _ in range(3))
        self.out = linear(heads * head_dim, dim)

    def __call__(
        self, x: Float[Array, "*B N D"], context: Float[Array, "*#B M D"] | None = None, window: Window | None = None
    ) -> Float[Array, "*B N D"]:
        """Keys and values come from `context`, or else from `x`. A `window` is for one example."""
        context = x if context is None else context
        q, k, v = self._split(self.query(x)), self._split(self.key(context)), self._split(self.value(context))
        if window is not None:
            k, v = window.extend(k), window.extend(v)
        places = jnp.arange(k.shape[-2])
        own = places[-x.shape[-2] :]
        if self.relative:
            q, k = rotate(q, own), rotate(k, places)
        scores = contract("...ny,...my->...nm", q * self.head_dim**-0.5, k)
        if self.relative:
            scores += nearness(self.heads, own, len(places)).astype(scores.dtype)
        seen = None if window is None else window.mask
        if self.top_k is not None and self.top_k < len(places):
            seen = _highest(scores, self.top_k, seen)
        mixed = jax.nn.softmax(scores, where=seen).astype(v.dtype) @ v
        return self.out(mixed.swapaxes(-3, -2).reshape(*x.shape[:-1], -1))

    def _split(self, rows: Float[Array, "*B N HY"]) -> Float[Array, "*B H N Y"]:
        return rows.reshape(*rows.shape[:-1], self.heads, self.head_dim).swapaxes(-3, -2)


def _highest(scores: Float[Array, "... M"], count: int, seen: Array | None) -> Bool[Array, "... M"]:
    _, chosen = jax.lax.top_k(scores if seen is None else jnp.where(seen, scores, -jnp.inf), count)
    highest = (chosen[..., None] == jnp.arange(scores.shape[-1])).any(-2)
    return highest if seen is None else highest & seen
