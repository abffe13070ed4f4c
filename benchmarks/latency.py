"""How long a first or repeated call waits, beside a hand-written `lax.scan`.

    python benchmarks/latency.py [--repeats 3]

Each case runs in a fresh process with no persistent cache, and descends 20 steps in 8 dimensions. The figures are
the least CPU seconds over the repeats, without the imports.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import energy_models as em

STEPS = 20
START = np.linspace(-1.5, 2.0, 8, dtype=np.float32)
RULES = {"fixed": lambda: 0.05, "default": lambda: None, "optax": lambda: optax.sgd(0.05, 0.5)}
RULES |= {name: (lambda name=name: getattr(em, name)()) for name in ("Backtracking", "Accelerated", "LBFGS")}


def wells(coupling: Any) -> Callable[[Any], Any]:
    """The README's energy, with a number in its closure."""
    return lambda g: jnp.sum((g**2 - 1) ** 2) + coupling * jnp.sum(jnp.diff(g) ** 2)


def with_product(coupling: Any) -> Callable[[Any], Any]:
    """The same energy, written with a matrix product, so that it cannot be compiled as one kernel."""
    differences = np.diff(np.eye(len(START), dtype=np.float32), axis=0)
    return lambda g: jnp.sum((g**2 - 1) ** 2) + coupling * jnp.sum((differences @ g) ** 2)


def of_leaves(g: list[Any]) -> Any:
    return sum(jnp.sum((leaf**2 - 1) ** 2) for leaf in g)


def descend(rule: str, energy: Callable[[Any], Any], x: Any) -> tuple[Any, Any]:
    """The last state and the curve."""
    if rule != "hand":
        run = em.descend(energy, x, steps=STEPS, **({} if rule == "default" else {"step": RULES[rule]()}))
        return run.state, run.energy

    def step(x: Any, _: None) -> tuple[Any, Any]:
        value, gradient = jax.value_and_grad(energy)(x)
        return jax.tree.map(lambda a, b: a - 0.05 * b, x, gradient), value

    return jax.lax.scan(step, x, length=STEPS)


def calls(case: str, rule: str) -> list[Callable[[], Any]]:
    """The calls of one process, in order."""
    x = jax.device_put(START)

    def loss(coupling: Any) -> Any:
        return descend(rule, wells(coupling), x)[0].sum()

    if case in ("call", "product"):
        make = wells if case == "call" else with_product
        return [lambda c=coupling: descend(rule, make(c), x) for coupling in (0.5, 0.7, 0.7)]
    if case == "slider":  # as in the first notebook; the first redraw follows the first drawing
        patterns = jax.random.uniform(jax.random.key(0), (32, 784))

        def energy(g: Any, beta: Any) -> Any:
            return -jax.nn.logsumexp(-beta / 2 * jnp.sum((g - patterns) ** 2, axis=1)) / beta

        slider = em.plot.sliders(
            lambda beta: em.descend(energy, patterns[0] / 2, steps=12, step=1.0, args=(beta,)),
            beta=np.geomspace(0.001, 10, 9),
        ).children[0]
        return [lambda: setattr(slider, "value", 0)]
    if case == "jit_grad":
        return [lambda: jax.jit(jax.grad(loss))(0.5)]
    if case == "grad":
        return [lambda: jax.grad(loss)(0.5)] * 2
    leaves = [jax.device_put(START + number / 100) for number in range(int(case))]
    return [lambda: descend(rule, of_leaves, leaves)]


def measure_here(case: str, rule: str) -> list[tuple[float, int]]:
    """The CPU seconds and the number of compilations of each call."""
    compiled, results = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event) if event.endswith("backend_compile_duration") else None
    )
    em.descend  # noqa: B018 (imports the core)
    for call in calls(case, rule):
        compiled.clear()
        start = time.process_time()
        jax.block_until_ready(call())
        results.append((time.process_time() - start, len(compiled)))
    return results


def measure(case: str, rule: str, repeats: int) -> np.ndarray:
    command = [sys.executable, __file__, "--here", case, rule]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    return np.min([json.loads(subprocess.check_output(command, env=environment)) for _ in range(repeats)], axis=0)


def main(repeats: int) -> None:
    def row(name: str, theirs: float, ours: np.ndarray) -> None:
        print(f"| {name} | {theirs:.3f} | {ours[0]:.3f} | {ours[0] / theirs:.2f} | {ours[1]:.0f} |", flush=True)

    print("| CPU seconds | Hand-written | Ours | Ratio | Our compilations |\n|---|---|---|---|---|")
    (first, _), (second, _), _ = measure("call", "hand", repeats)
    for rule in RULES:
        found = measure("call", rule, repeats)
        row(f"First call, {rule}", first, found[0])
        row(f"Another number in the closure, {rule}", second, found[1])
        row(f"A repeated call, {rule}", second, found[2])
    for name, case, rule in (
        ("First `jit(grad)`", "jit_grad", "Accelerated"),
        ("A repeated `jax.grad`", "grad", "fixed"),
    ):
        row(f"{name}, {rule}", measure(case, "hand", repeats)[-1, 0], measure(case, rule, repeats)[-1])
    for leaves in ("3", "30"):
        theirs, ours = (measure(leaves, rule, repeats)[0] for rule in ("hand", "Accelerated"))
        row(f"First call, {leaves} leaves, Accelerated", theirs[0], ours)
    theirs = measure("product", "hand", repeats)[0, 0]
    for rule in ("fixed", "Accelerated"):
        row(f"First call with a matrix product, {rule}", theirs, measure("product", rule, repeats)[0])
    print(f"\nA slider redraws in {measure('slider', 'fixed', repeats)[0, 0]:.2f} CPU seconds.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--here", nargs=2, metavar=("CASE", "RULE"), help="measure one case in this process")
    options = parser.parse_args()
    print(json.dumps(measure_here(*options.here))) if options.here else main(options.repeats)
