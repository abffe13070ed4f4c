"""`em.retrieve` beside the plain form, which holds all patterns × queries scores. Both give states and energies.

python benchmarks/retrieval.py [--patterns 100000 1000000] [--repeats 3]
"""

import argparse

import jax
import jax.numpy as jnp
from measuring import measure, print_header, print_rows

import energy_models as em

QUERIES, WIDTH, BETA = 1000, 64, 0.25
PLAIN_FITS = 300_000


def plain(patterns: jax.Array, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    def energy(x: jax.Array) -> jax.Array:
        return x @ x / 2 - jax.nn.logsumexp(BETA * (patterns @ x)) / BETA

    before, gradient = jax.vmap(jax.value_and_grad(energy))(queries)
    recalled = queries - gradient
    return recalled, jnp.stack([before, jax.vmap(energy)(recalled)], axis=-1)


def default(patterns: jax.Array, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    run = em.retrieve(patterns, queries, beta=BETA)
    return run.state, run.energy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patterns", type=int, nargs="+", default=[1000, 10_000, 200_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_header()
    for count in arguments.patterns:
        inputs = tuple(
            jax.random.normal(jax.random.key(seed), (rows, WIDTH)) for seed, rows in enumerate((count, QUERIES))
        )
        rivals = {"plain": plain, "default": default} if count <= PLAIN_FITS else {"default": default}
        print_rows(f"{count:,} patterns", measure(rivals, inputs, arguments.repeats * max(100_000 // count, 1)))
