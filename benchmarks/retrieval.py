"""`em.retrieve` beside the plain form, which holds all patterns × queries scores. Both give states and energies.

python benchmarks/retrieval.py [--patterns 100000 1000000] [--repeats 3]
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
from measuring import compiled, measure, print_machine, print_rows

import energy_models as em

QUERIES, WIDTH, BETA = 1000, 64, 0.25
PLAIN_FITS = 300_000


def plain(patterns: jax.Array, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    def energy(x: jax.Array) -> jax.Array:
        return x @ x / 2 - jax.nn.logsumexp(BETA * (patterns @ x)) / BETA

    before, gradient = jax.vmap(jax.value_and_grad(energy))(queries)
    recalled = queries - gradient
    return recalled, jnp.stack([before, jax.vmap(energy)(recalled)], axis=-1)


def default(patterns: jax.Array, queries: jax.Array, **options: Any) -> tuple[jax.Array, jax.Array]:
    run = em.retrieve(patterns, queries, beta=BETA, **options)
    return run.state, run.energy


def sorted_sparsemax(patterns: jax.Array, queries: jax.Array) -> jax.Array:
    """The textbook algorithm, for the states alone."""
    scores = BETA * queries @ patterns.T
    means = (jnp.sort(scores, descending=True).cumsum(-1) - 1) / jnp.arange(1, len(patterns) + 1)
    return jax.nn.relu(scores - means.max(-1, keepdims=True)) @ patterns


def draw(count: int) -> list[jax.Array]:
    return [jax.random.normal(jax.random.key(seed), (rows, WIDTH)) for seed, rows in enumerate((count, QUERIES))]


def compare(case: str, forms: dict[str, Any], inputs: list[jax.Array], repeats: int) -> None:
    print_rows(case, measure({name: compiled(form, *inputs) for name, form in forms.items()}, repeats))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patterns", type=int, nargs="+", default=[1000, 10_000, 200_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    for count in arguments.patterns:
        rivals = {"plain": plain, "default": default} if count <= PLAIN_FITS else {"default": default}
        compare(f"{count:,} patterns", rivals, draw(count), arguments.repeats * max(100_000 // count, 1))
    rivals = {"plain, by sorting": sorted_sparsemax, "default": functools.partial(default, separation="sparsemax")}
    compare("sparsemax, 2,000 patterns", rivals, draw(2000), arguments.repeats)
