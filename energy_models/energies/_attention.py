"""The Energy Transformer's attention energy."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from energy_models.core.activations import widen
from energy_models.core.validation import require_boolean, require_choice, require_positive, require_shape
from energy_models.energies._inputs import as_tokens
from energy_models.kernels.attention import Visibility, logsumexp_by_head, logsumexp_by_query
from energy_models.kernels.shared import contract

_QUERY_BLOCK = 256
_LONGEST_DENSE = 512


def attention(
    g: Float[ArrayLike, "N D"],
    wq: Float[ArrayLike, "H D Y"],
    wk: Float[ArrayLike, "H D Y"],
    beta: Float[ArrayLike, "*H"],
    *,
    mask: Bool[ArrayLike, "N N"] | None = None,
    valid: Bool[ArrayLike, " N"] | None = None,
    self_attention: bool = True,
    keys: Float[ArrayLike, "N D"] | None = None,
    per: Literal["token", "head"] | None = None,
    implementation: Literal["auto", "reference", "dense", "blockwise"] = "auto",
) -> Float[Array, "..."]:
    """E = −Σ_h (1/β_h) Σ_n log Σ_m exp(β_h q_hn · k_hm), with q_hn = g_n wq[h] and k_hm = g_m wk[h].

    m runs over the keys that query n sees. A query that sees none adds 0. The gradient reaches a
    token both as a query and as a key, so a triangular mask does not make a descent causal.

    Args:
        g: Tokens, (N, D).
        wq: Query weights, (H, D, Y).
        wk: Key weights, (H, D, Y).
        beta: A positive number, or one for each head, (H,).
        mask: (N, N); `mask[i, j]` is true if query i sees key j.
        valid: (N,); false for padding, which is neither a query nor a key.
        self_attention: Whether a token sees itself.
        keys: Tokens to take the keys from instead, (N, D). The gradient in `g` then has only the
            queries' term, which is ordinary attention.
        per: Return the energy of each "token" as a query, (N,), or of each "head", (H,).
        implementation: "reference" is the plain formula. "dense" finds value and gradient in one
            pass, and "blockwise" does so without an N×N array. "auto" is blockwise above 512 tokens.

    Returns:
        A scalar unless `per` is given, in float32 or wider.
    """
    require_choice("per", per, (None, "token", "head"))
    require_choice("implementation", implementation, ("auto", "reference", "dense", "blockwise"))
    g, valid = as_tokens(g, valid)
    tokens, dim = g.shape
    heads, _, width = require_shape("wq", wq, "H D Y", D=dim)
    require_shape("wk", wk, "H D Y", H=heads, D=dim, Y=width)
    require_positive("beta", beta)
    beta = jnp.asarray(beta)
    if beta.shape not in ((), (heads,)):
        raise ValueError(f"beta must be one number or have shape (H={heads},), got {beta.shape}")
    if mask is not None:
        mask = require_boolean("mask", mask)
        require_shape("mask", mask, "N N", N=tokens)
    seen = Visibility(mask, valid, valid, None if self_attention else jnp.arange(tokens))

    wq, wk = jnp.asarray(wq), jnp.asarray(wk)
    if keys is None:
        q, k = jnp.split(_project(g, jnp.concatenate([wq, wk])), 2)
    else:
        require_shape("keys", keys, "N D", N=tokens, D=dim)
        q, k = _project(g, wq), _project(as_tokens(keys, valid)[0], wk)
    beta = jnp.broadcast_to(beta, heads).astype(widen(k).dtype)
    q = (beta[:, None, None] * q).astype(k.dtype)

    long = implementation == "blockwise" or (implementation == "auto" and tokens > _LONGEST_DENSE)
    block = _QUERY_BLOCK if long else None
    if implementation == "reference":
        rows = _plain_logsumexp(q, k, seen.dense(tokens))
    elif per == "token":
        rows = logsumexp_by_query(q, k, seen, block)
    else:
        rows = logsumexp_by_head(q, k, seen, block)[:, None]
    return jnp.sum(-rows / beta[:, None], axis={None: None, "token": 0, "head": 1}[per])


def _project(g: Float[Array, "N D"], weights: Float[Array, "H D Y"]) -> Float[Array, "H N Y"]:
    heads, dim, width = weights.shape
    return (g @ weights.transpose(1, 0, 2).reshape(dim, -1)).reshape(len(g), heads, width).transpose(1, 0, 2)


def _plain_logsumexp(
    q: Float[Array, "H N Y"], k: Float[Array, "H N Y"], mask: Bool[Array, "#N #N"] | None
) -> Float[Array, "H N"]:
    scores = contract("hny,hmy->hnm", q, k)
    if mask is None:
        return jax.nn.logsumexp(scores, axis=-1)
    sees_any = mask.any(-1, keepdims=True)
    scores = jnp.where(mask | ~sees_any, scores, -jnp.inf)
    return jnp.where(sees_any[:, 0], jax.nn.logsumexp(scores, axis=-1), 0)
