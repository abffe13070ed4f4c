"""Ordinary multi-head attention, for all the models that have no energy."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from energy_models.kernels.shared import contract, nearness, rotate
from energy_models.nn.window import Window


class Attention(nnx.Module):
    """concat_h(softmax(Q_h K_hᵀ / √Y) V_h) · W_out, for one example of shape (N, D).

    Flax's own layer has no place for relative positions, and keeps its cache as hidden state.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        head_dim: int,
        *,
        relative: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        linear = functools.partial(nnx.Linear, dtype=dtype, param_dtype=param_dtype, rngs=rngs)
        self.heads, self.head_dim, self.relative = heads, head_dim, relative
        self.query, self.key, self.value = (linear(dim, heads * head_dim) for _ in range(3))
        self.out = linear(heads * head_dim, dim)

    def __call__(self, x: Float[Array, "N D"], window: Window | None = None) -> Float[Array, "N D"]:
        q, k, v = (
            layer(x).reshape(len(x), self.heads, self.head_dim).swapaxes(0, 1)
            for layer in (self.query, self.key, self.value)
        )
        if window is not None:
            k, v = window.extend(k), window.extend(v)
        places = jnp.arange(k.shape[1])
        if self.relative:
            q, k = rotate(q, places[-len(x) :]), rotate(k, places)
        scores = contract("hny,hmy->hnm", q * self.head_dim**-0.5, k)
        if self.relative:
            scores += nearness(self.heads, places[-len(x) :], len(places)).astype(scores.dtype)
        weights = jax.nn.softmax(scores, where=None if window is None else window.mask).astype(v.dtype)
        return self.out((weights @ v).swapaxes(0, 1).reshape(len(x), -1))
