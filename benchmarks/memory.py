"""`Memory.recall` beside a nearest-neighbour search by matrix product, which holds all patterns × queries scores.

python benchmarks/memory.py [--patterns 200000] [--repeats 2] [--cpu-time]
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from measuring import compiled, print_machine

import energy_models as em

QUERIES, WIDTH, STEPS = 1000, 384, 3


def nearest(patterns: jax.Array, queries: jax.Array) -> jax.Array:
    return jnp.argmax(queries @ patterns.T - jnp.sum(patterns**2, -1) / 2, -1)


def recall(memory: em.hopfield.Memory, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    found = memory.recall(queries, steps=STEPS)
    return found.index, found.descent.steps_taken.max()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patterns", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for a CPU that other programs are using")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    print_machine()
    rng = np.random.default_rng(0)
    patterns = rng.standard_normal((arguments.patterns, WIDTH), np.float32)
    queries = jnp.asarray(patterns[:QUERIES] + 0.3 * rng.standard_normal((QUERIES, WIDTH), np.float32))
    # About the β that would be chosen, at which one step is enough; and one at which all the steps are taken.
    sharp = em.hopfield.Memory(patterns, beta=0.13)
    rivals = {
        "nearest neighbour": compiled(nearest, sharp.patterns, queries),
        "recall, β = 0.13": compiled(recall, sharp, queries),
        "recall, β = 0.04": compiled(recall, sharp.replace(beta=0.04), queries),
    }
    results = {}
    for _ in range(arguments.repeats):
        for name, rival in rivals.items():
            start = clock()
            results[name] = rival.run()
            rival.seconds.append(clock() - start)

    (plain, short, long), (expected, (found, few), (_, many)) = rivals.values(), results.values()
    np.testing.assert_array_equal(found, expected)
    print("\n| | steps | median s (range) | times the search | MiB |\n|---|---|---|---|---|")
    for (name, rival), steps in zip(rivals.items(), ("", few, many), strict=True):
        seconds = f"{rival.median:.2f} ({min(rival.seconds):.2f}–{max(rival.seconds):.2f})"
        ratio = statistics.median(np.divide(rival.seconds, plain.seconds))
        print(f"| {name} | {steps} | {seconds} | {ratio:.2f} | {rival.temporary_bytes / 2**20:.0f} |")
    each = np.subtract(long.seconds, short.seconds) / int(many - few) / plain.seconds
    print(f"\nEach further step takes {np.median(each):.2f} times the search ({each.min():.2f}–{each.max():.2f}).")
