"""Ordinary graph networks, as baselines."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from energy_models.kernels.edges import edge_sum
from energy_models.nn.graphs import Packed, is_cls


def _gathered(x: Float[Array, "N D"], weights: Float[Array, " E"], senders: Array, receivers: Array) -> Array:
    return edge_sum(weights.astype(x.dtype)[:, None], x[:, None], receivers, senders)[:, 0]


class _Perceptron(nnx.Module):
    def __init__(self, inputs: int, dim: int, rngs: nnx.Rngs) -> None:
        self.first, self.second = nnx.Linear(inputs, dim, rngs=rngs), nnx.Linear(dim, dim, rngs=rngs)
        self.norm = nnx.LayerNorm(dim, rngs=rngs)

    def __call__(self, x: Float[Array, "N F"]) -> Float[Array, "N D"]:
        return self.second(jax.nn.relu(self.norm(self.first(x))))


class GIN(nnx.Module):
    """The graph isomorphism network (Xu et al., 2019), with layer norms: h ← relu(MLP(h + Σ_neighbours (h + edge))).

    The logits are a linear map of every layer's sum over the nodes. It leaves out the packs' CLS nodes.
    """

    def __init__(self, features: int, edge_features: int, classes: int, dim: int, layers: int, rngs: nnx.Rngs) -> None:
        self.encoder = nnx.Linear(features, dim, kernel_init=nnx.initializers.normal(0.5), rngs=rngs)
        self.edge_map = nnx.Linear(edge_features, dim, use_bias=False, rngs=rngs)
        self.layers = nnx.List([_Perceptron(dim, dim, rngs) for _ in range(layers)])
        self.decoder = nnx.Linear((layers + 1) * dim, classes, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, graphs: Packed, typical_size: float) -> Float[Array, "G classes"]:
        senders, receivers, real = graphs["senders"], graphs["receivers"], graphs["node_mask"] & ~is_cls(graphs)
        counted = graphs["edge_mask"] & real[senders] & real[receivers]
        incoming = self.edge_map(jax.ops.segment_sum(counted[:, None] * graphs["edges"], receivers, len(real)))
        states = [self.encoder(graphs["nodes"])]
        for layer in self.layers:
            states.append(
                jax.nn.relu(layer(states[-1] + _gathered(states[-1], counted, senders, receivers) + incoming))
            )
        members = real & (graphs["graph"] == jnp.arange(len(graphs["cls"]))[:, None])
        return self.decoder(jnp.hstack([members / typical_size @ state for state in states]))


class GCN(nnx.Module):
    """Residual graph convolutions (Kipf and Welling, 2017): x ← x + MLP(Δ^(−1/2) A Δ^(−1/2) · norm(x)).

    With `edges=False` A is the identity, which leaves an MLP.
    """

    def __init__(self, dim: int, layers: int, edges: bool, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List([nnx.LayerNorm(dim, rngs=rngs) for _ in range(layers)])
        self.layers = nnx.List([_Perceptron(dim, dim, rngs) for _ in range(layers)])
        self.edges = edges

    def __call__(self, x: Float[Array, "N D"], senders: Int[Array, " E"], receivers: Int[Array, " E"]) -> Array:
        scale = jnp.maximum(jnp.bincount(receivers, length=len(x)), 1)[:, None] ** -0.5
        for norm, layer in zip(self.norms, self.layers, strict=True):
            g = norm(x)
            x += layer(scale * _gathered(scale * g, jnp.ones(len(senders)), senders, receivers) if self.edges else g)
        return x
