"""The Energy Transformer's descent in several forms. Each takes the weights and one example's tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import energy_models as em

STEP = 0.1
Weights = dict[str, jax.Array]


def plain(w: Weights, x: jax.Array, steps: int) -> jax.Array:
    """`jax.grad` of the formula, unrolled in Python, as the authors run it."""
    beta = w["wq"].shape[-1] ** -0.5

    def energy(g: jax.Array) -> jax.Array:
        g = g.astype(w["wq"].dtype)
        q, k = jnp.einsum("nd,hdy->hny", g, w["wq"]), jnp.einsum("nd,hdy->hny", g, w["wk"])
        attention = -jax.nn.logsumexp(beta * jnp.einsum("hny,hmy->hnm", q, k), axis=-1).sum() / beta
        return attention - 0.5 * jnp.sum(jax.nn.relu(g @ w["memories"].T) ** 2)

    for _ in range(steps):
        x = x - STEP * jax.grad(energy)(_norm(x))
    return x


def default(
    w: Weights, x: jax.Array, steps: int, *, checked: bool = False, implementation: Any = "auto", **options: Any
) -> Any:
    """This library."""
    beta = w["wq"].shape[-1] ** -0.5

    def energy(g: jax.Array) -> dict[str, jax.Array]:
        g = g.astype(w["wq"].dtype)
        return {
            "attention": em.energies.attention(g, w["wq"], w["wk"], beta, implementation=implementation),
            "memory": em.energies.dense_memory(g, w["memories"]),
        }

    run = em.descend(energy, x, steps=steps, activation=em.LayerNorm(), **{"step": STEP, **options})
    return (run.state, run.energy, em.check_monotone(run)) if checked else run.state


def transformer(w: Weights, x: jax.Array, steps: int) -> jax.Array:
    """An ordinary pre-norm block of the same widths, applied as often, with JAX's own attention."""
    for _ in range(steps):
        q, k, v = jnp.einsum("nd,dthy->tnhy", _norm(x).astype(w["qkv"].dtype), w["qkv"])
        fused: Any = "cudnn" if jax.default_backend() == "gpu" and q.dtype == jnp.bfloat16 else None
        x += jax.nn.dot_product_attention(q, k, v, implementation=fused).reshape(x.shape) @ w["out"]
        x += jax.nn.relu(_norm(x).astype(w["up"].dtype) @ w["up"]) @ w["down"]
    return x


def in_pytorch(w: Weights, x: jax.Array, steps: int, *, training: bool) -> Callable[[], Any] | None:
    """The plain form for a whole batch, run eagerly. None unless PyTorch is installed for this kind of device."""
    try:
        import torch
    except ImportError:
        return None
    device = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(jax.default_backend())
    if device is None:
        return None
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # as JAX does
    dtype, beta = getattr(torch, w["wq"].dtype.name), w["wq"].shape[-1] ** -0.5
    weights = [torch.tensor(np.float32(w[name]), device=device).to(dtype) for name in ("memories", "wk", "wq")]
    memories, wk, wq = (weight.requires_grad_(training) for weight in weights)
    start = torch.tensor(np.asarray(x), device=device)

    def run() -> Any:
        x = start
        for _ in range(steps):
            g = torch.nn.functional.layer_norm(x, x.shape[-1:]).to(dtype).requires_grad_()
            q, k = torch.einsum("bnd,hdy->bhny", g, wq), torch.einsum("bnd,hdy->bhny", g, wk)
            energy = -torch.logsumexp((beta * q) @ k.mT, -1).sum() / beta - 0.5 * (g @ memories.T).relu().square().sum()
            x = x - STEP * torch.autograd.grad(energy, g, create_graph=training)[0]
        results = torch.autograd.grad(x.square().mean(), weights) if training else [x - start]
        if device == "cuda":
            torch.cuda.synchronize()
        return lambda: [result.float().cpu().numpy() for result in results]

    return run


def _norm(x: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt(jnp.mean(centred**2, -1, keepdims=True) + 1e-5)
