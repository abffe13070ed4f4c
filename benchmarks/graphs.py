"""The cost of attention on edge lists: python benchmarks/graphs.py [PROTEINS.zip]

The model has D 64, 2 heads of 32, 128 memories and one block of 2 steps.
"""

import functools
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from measuring import compiled, measure

import energy_models as em
from energy_models.data.graphs import packing

BATCH, PADDED = 32, 500


def new_block() -> em.nn.GraphBlock:
    return em.nn.GraphBlock(em.nn.ETBlock(64, 2, 32, 128, steps=2, recompute=False, rngs=nnx.Rngs(0)))


def dense_logits(model: em.nn.GraphET, graphs: Any) -> jax.Array:
    """The same model on one padded graph, through this library's own dense attention."""
    mask = jnp.zeros((PADDED + 1,) * 2, bool).at[graphs["receivers"], graphs["senders"]].max(graphs["edge_mask"])
    return model.decode(model.blocks[0].block(model.embed(graphs), mask=mask, valid=graphs["node_mask"]), graphs)


def epoch(
    model: em.nn.GraphET, logits: Callable[..., jax.Array], pack: Callable[..., Any], batches: Sequence[Any]
) -> Any:
    """The seconds that packing and differentiating all batches takes once compiled, and the first batch's loss."""

    @jax.jit
    @jax.value_and_grad
    def gradient(model: em.nn.GraphET, packs: Any, labels: jax.Array) -> jax.Array:
        scores = jax.vmap(functools.partial(logits, model))(packs).reshape(BATCH, -1)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean(where=packs["graph_mask"].ravel())

    def run(batch: Any) -> Any:
        labels = np.pad([graph["label"] for graph in batch], (0, BATCH - len(batch)))
        return jax.block_until_ready(gradient(model, pack(batch), labels))

    for batch in {pack(batch)["nodes"].shape: batch for batch in batches}.values():
        run(batch)
    start = time.perf_counter()
    losses = [run(batch)[0] for batch in batches]
    return time.perf_counter() - start, np.array(losses)


def against_padding(path: str) -> None:
    source = em.data.open_graphs(path).splits["train"]
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(source.node_counts <= PADDED))
    graphs = [{**packing.with_cls(source[index], 15), "label": source.labels[index]} for index in chosen]
    sizes, batches = (
        np.array([packing.sizes([g]) for g in graphs]),
        [graphs[i : i + BATCH] for i in range(0, len(graphs), BATCH)],
    )
    model = em.nn.GraphET(source[0].nodes.shape[1], source.labels.max() + 1, [new_block()], rngs=nnx.Rngs(0))
    # With no bias on the edges the dense form needs only a mask, and can take its fastest path.
    model.edge_map.kernel[...] *= 0
    model.decoder.kernel[...] = 0.1 * jax.random.normal(jax.random.key(0), model.decoder.kernel.shape)

    def packed(batch: Any) -> Any:
        return packing.fill(
            [batch], *packing.shape_for([packing.sizes(batch)], BATCH, sizes.mean(0), sizes.std(0)), BATCH
        )

    def padded(batch: Any) -> Any:
        return packing.fill([batch[i : i + 1] for i in range(BATCH)], PADDED + 1, sizes[:, 1].max(), 1)

    (ours, losses), (theirs, expected) = (
        epoch(model, em.nn.GraphET.__call__, packed, batches),
        epoch(model, dense_logits, padded, batches),
    )
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    print(f"An epoch of {len(graphs):,} graphs: {ours:.2f} s packed, {theirs:.1f} s padded, {theirs / ours:.0f} times")


def descent_on(nodes: int, edges: int) -> float:
    """The seconds of a descent on a random graph whose edges are listed both ways."""
    rng, block = np.random.default_rng(0), new_block()
    ends = rng.integers(0, nodes, (2, edges), np.int32)
    ends = np.hstack([ends, ends[::-1]])
    inputs = jax.device_put((rng.normal(size=(nodes, 64)).astype(np.float32), *ends[:, np.argsort(ends[1])]))
    found = measure({"descent": compiled(lambda *inputs: block.descend(*inputs).energy, *inputs)}, 3)["descent"]
    print(f"{nodes:,} nodes, {edges:,} edges: {found.median:.2f} s, {found.temporary_bytes / 2**20:.0f} MiB temporary")
    return found.median


if __name__ == "__main__":
    descent_on(500_000, 5_000_000)
    print(f"The process peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
    few, many, more_nodes = descent_on(10_000, 100_000), descent_on(10_000, 1_000_000), descent_on(100_000, 1_000_000)
    print(f"Ten times the edges: {many / few:.1f} times the time; with ten times the nodes too, {more_nodes / few:.1f}")
    for path in sys.argv[1:]:
        against_padding(path)
