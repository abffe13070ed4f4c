"""The default path beside the plain form: `jax.grad` of the formula, unrolled in Python and jitted.

python benchmarks/descent.py [--cases paper long] [--repeats 7]
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from measuring import measure, print_header, print_rows

import energy_models as em

STEP = 0.1


class Case(NamedTuple):
    batch: int
    tokens: int
    dim: int
    heads: int
    steps: int


CASES = {"paper": Case(2, 197, 768, 12, 12), "small": Case(64, 65, 128, 4, 12), "long": Case(1, 4096, 128, 4, 4)}


def plain(w: dict[str, jax.Array], x: jax.Array, steps: int) -> jax.Array:
    beta = w["wq"].shape[-1] ** -0.5

    def energy(g: jax.Array) -> jax.Array:
        q, k = jnp.einsum("nd,hdy->hny", g, w["wq"]), jnp.einsum("nd,hdy->hny", g, w["wk"])
        attention = -jax.nn.logsumexp(beta * jnp.einsum("hny,hmy->hnm", q, k), axis=-1).sum() / beta
        return attention - 0.5 * jnp.sum(jax.nn.relu(g @ w["memories"].T) ** 2)

    for _ in range(steps):
        centred = x - x.mean(-1, keepdims=True)
        x = x - STEP * jax.grad(energy)(centred / jnp.sqrt(jnp.mean(centred**2, -1, keepdims=True) + 1e-5))
    return x


def default(w: dict[str, jax.Array], x: jax.Array, steps: int, *, checked: bool = False, **options: Any) -> Any:
    def energy(g: jax.Array) -> dict[str, jax.Array]:
        return {
            "attention": em.energies.attention(g, w["wq"], w["wk"], w["wq"].shape[-1] ** -0.5),
            "memory": em.energies.dense_memory(g, w["memories"]),
        }

    run = em.descend(energy, x, steps=steps, step=STEP, activation=em.LayerNorm(), **options)
    return (run.state, run.energy, em.check_monotone(run)) if checked else run.state


def compare(name: str, case: Case, repeats: int) -> None:
    head = (case.heads, case.dim, case.dim // case.heads)
    shapes = {"wq": head, "wk": head, "memories": (4 * case.dim, case.dim), "x": (case.batch, case.tokens, case.dim)}
    keys = jax.random.split(jax.random.key(0), len(shapes))
    w = {name: 0.02 * jax.random.normal(key, shape) for (name, shape), key in zip(shapes.items(), keys, strict=True)}
    x = 50 * w.pop("x")

    def forward(form: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return jax.vmap(functools.partial(form, steps=case.steps, **options), (None, 0))

    def training(form: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return jax.grad(lambda w, x: jnp.mean(forward(form, **options)(w, x) ** 2))

    rivals = {
        "plain": forward(plain),
        "default": forward(default),
        "with curve and check": forward(default, checked=True),
    }
    print_rows(f"{name}, forward", measure(rivals, (w, x), 3 * repeats))
    rivals = {
        "plain": training(plain),
        "default": training(default),
        "no recomputing": training(default, recompute=False),
    }
    print_rows(f"{name}, training", measure(rivals, (w, x), repeats))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print_header()
    for name in arguments.cases:
        compare(name, CASES[name], arguments.repeats)
