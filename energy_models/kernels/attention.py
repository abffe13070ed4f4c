"""Attention's log-sum-exp with its gradient in one pass, and without an N×N array for long sequences.

With S = QKᵀ and P = softmax(S), the sum of the rows' log-sum-exps has gradient PK in Q and PᵀQ in
K. One pass over a block of queries gives all three. Higher derivatives are those of that pass,
recomputed block by block. Only `custom_jvp` is used, so forward mode works too.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from energy_models.core.recomputing import keep
from energy_models.kernels.shared import contract, keep_whole

Heads = Float[Array, "H N Y"]


class Visibility(NamedTuple):
    """Which keys each query sees, kept in parts so that only an explicit mask is N×N."""

    mask: Bool[Array, "queries N"] | None
    valid_queries: Bool[Array, " queries"] | None
    valid_keys: Bool[Array, " N"] | None
    own_key: Int[Array, " queries"] | None
    """The one key that each query may not see."""

    def dense(self, keys: int) -> Bool[Array, "#queries #N"] | None:
        """The parts as one mask, or None if every query sees every key."""
        parts = [
            self.mask,
            None if self.valid_queries is None else self.valid_queries[:, None],
            None if self.valid_keys is None else self.valid_keys[None, :],
            None if self.own_key is None else self.own_key[:, None] != jnp.arange(keys),
        ]
        given = [part for part in parts if part is not None]
        return functools.reduce(jnp.logical_and, given) if given else None


@functools.partial(jax.jit, static_argnames="block")
def logsumexp_by_query(q: Heads, k: Heads, seen: Visibility, block: int | None) -> Float[Array, "H N"]:
    """log Σ exp(q·k) over the keys that each query sees; 0 if it sees none."""
    return _sweep(q, k, seen, block)[0]


@functools.partial(jax.jit, static_argnames="block")
def logsumexp_by_head(q: Heads, k: Heads, seen: Visibility, block: int | None) -> Float[Array, " H"]:
    """The same, summed over the queries. Value and gradient together cost one pass."""
    return _summed(q, k, seen, block)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _summed(q: Heads, k: Heads, seen: Visibility, block: int | None) -> Float[Array, " H"]:
    return _sweep(q, k, seen, block)[0].sum(-1)


@_summed.defjvp
def _(block: int | None, primals: Any, tangents: Any) -> tuple[Array, Array]:
    q, k, seen = primals
    rows, grad_q, grad_k = _sweep(q, k, seen, block)
    return rows.sum(-1), jnp.sum(grad_q * tangents[0], (1, 2)) + jnp.sum(grad_k * tangents[1], (1, 2))


def _sweep(q: Heads, k: Heads, seen: Visibility, block: int | None) -> tuple[Float[Array, "H N"], Heads, Heads]:
    if block is None:
        return jax.vmap(_attend, (0, 0, None))(q, k, seen)
    # At this length the results take N·Y numbers to store, and N²·Y operations to find again.
    return keep(keep_whole(functools.partial(_blockwise, block=block))(q, k, seen))


def _attend(
    q: Float[Array, "queries Y"], k: Float[Array, "N Y"], seen: Visibility
) -> tuple[Float[Array, " queries"], Float[Array, "queries Y"], Float[Array, "N Y"]]:
    """The rows' log-sum-exps, PK and PᵀQ, for one head and some of its queries."""
    # Keys go on the first axis, and the softmax's division onto the small operands: both are faster.
    scores = contract("my,ny->mn", k, q)
    mask = seen.dense(len(k))
    if mask is not None:
        scores = jnp.where(mask.T, scores, -jnp.inf)
    top = jax.lax.stop_gradient(scores).max(0)
    top = jnp.where(top == -jnp.inf, 0, top)
    weights = jnp.exp(scores - top)
    total = weights.sum(0)
    total = jnp.where(total == 0, 1, total)
    weights = weights.astype(k.dtype)
    grad_q = contract("my,mn->yn", k, weights) / total
    grad_k = contract("mn,ny->my", weights, (q / total[:, None]).astype(q.dtype))
    return jnp.log(total) + top, grad_q.T, grad_k


def _blockwise(q: Heads, k: Heads, seen: Visibility, block: int) -> tuple[Float[Array, "H N"], Heads, Heads]:
    tokens = q.shape[1]
    blocks = -(-tokens // block)
    size = -(-tokens // blocks)

    def split(rows: Array) -> Array:
        # The queries that fill the last block are zero, so they add nothing to PᵀQ.
        filler = [(0, blocks * size - tokens)] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, filler).reshape(blocks, size, *rows.shape[1:])

    seen_by_block = jax.tree.map(split, seen._replace(valid_keys=None))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend(queries: Array, keys: Array, seen: Visibility) -> tuple[Array, Array, Array]:
        if jax.tree.leaves(seen):
            # Masks are the same for all heads and steps. Untied, JAX would hoist them out, N×N in all.
            queries, seen = jax.lax.optimization_barrier((queries, seen))
        return _attend(queries, keys, seen)

    def one_head(head: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        queries, keys = head

        def one_block(grad_k: Array, inputs: tuple[Array, Visibility]) -> Any:
            rows, grad_q, part = attend(inputs[0], keys, inputs[1]._replace(valid_keys=seen.valid_keys))
            return grad_k + part, (rows, grad_q)

        zeros = jnp.zeros_like(keys, jnp.result_type(keys, jnp.float32))
        by_block: Any
        grad_k, by_block = jax.lax.scan(one_block, zeros, (split(queries), seen_by_block))
        rows, grad_q = by_block
        return rows.reshape(-1)[:tokens], grad_q.reshape(blocks * size, -1)[:tokens], grad_k

    return jax.lax.map(one_head, (q, k))
