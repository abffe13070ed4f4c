"""The time to reach a minimum to a given accuracy, beside `optax.lbfgs` and optimistix.

    energy-models train et-equilibrium --out runs/et-equilibrium
    python benchmarks/minima.py [runs/et-equilibrium]

Every solver stops at its own tolerance. For each one, the loosest tolerance is found at which the median error of the
batch is within the accuracy, and that run is timed. Without a run, the row for `et-equilibrium` is left out.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix

import energy_models as em

BATCH, WIDTH, STEPS, REPEATS = 32, 256, 1000, 5
Solver = Callable[[Callable[[Any], Any], Any, Any], Any]


class Case(NamedTuple):
    """`energy(x, argument)` and `error(x, argument)` take one example."""

    energy: Callable[[Any, Any], Any]
    starts: Any
    arguments: Any
    error: Callable[[Any, Any], Any]
    accuracy: float
    loosest: float
    """The first tolerance to try, at which no solver is accurate enough yet."""


def relative_distance(x: Any, minimum: Any) -> Any:
    return jnp.linalg.norm(x - minimum) / jnp.linalg.norm(minimum)


def convex_cases(rng: np.random.Generator) -> dict[str, Case]:
    axes = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]
    hessian = jnp.float32(axes * np.geomspace(1, 1000, WIDTH) @ axes.T)
    weights = jnp.float32(rng.normal(size=(4 * WIDTH, WIDTH)) * np.geomspace(0.015, 0.5, WIDTH))
    minima = jnp.float32(rng.normal(size=(BATCH, WIDTH)))

    def softplus(x: Any, minimum: Any) -> Any:
        z = weights @ (x - minimum)
        return jnp.sum(jax.nn.softplus(z) + jax.nn.softplus(-z))

    energies = {"Quadratic": lambda x, a: (x - a) @ hessian @ (x - a) / 2 + 1000, "Softplus": softplus}
    return {name: Case(energy, 0 * minima, minima, relative_distance, 1e-4, 3e-6) for name, energy in energies.items()}


def cluster_case(rng: np.random.Generator, atoms: int = 38) -> Case:
    """Its minima are many and can turn freely, so the error is the largest force."""

    def energy(x: Any, _: Any) -> Any:
        squares = jnp.sum((x[:, None] - x[None]) ** 2, -1) + jnp.eye(atoms)
        return 2 * jnp.sum(squares**-6 - squares**-3)

    sites = np.stack(np.unravel_index(np.arange(atoms), (4, 4, 3)), 1)
    starts = jnp.float32(1.1 * sites + 0.1 * rng.normal(size=(BATCH, atoms, 3)))
    return Case(energy, starts, jnp.zeros(BATCH), lambda x, a: jnp.abs(jax.grad(energy)(x, a)).max(), 1e-3, 3e-5)


def picture_case(path: str) -> Case:
    """The state is the hidden pixels' change, as the other solvers have no clamp. The minimum is found in float64."""
    run = em.load(path)
    model, test = run.model, run.task.split(run.task.open_data())[0].test
    images = jnp.asarray(em.data.take(test, np.arange(BATCH))["image"])
    hidden = run.task.hidden_patches(jax.random.split(jax.random.key(0), BATCH), model.patches)
    starts = jax.vmap(lambda *example: model.descend(*example, steps=0).state)(images, hidden)
    side, shape = model.patch_size, images.shape[1:]
    free = hidden.reshape(BATCH, shape[0] // side, -1, 1).repeat(side, 1).repeat(side, 2)

    def energy(change: Any, example: Any) -> Any:
        start, free, hidden, _ = example
        return sum(model.energy(start + jnp.where(free, change, 0), hidden).values())

    with jax.enable_x64(True):
        exact = jax.vmap(
            lambda *example: em.descend(
                energy, np.zeros(shape), steps=STEPS, step=em.LBFGS(), args=(example,), tol=1e-7
            )
        )
        minima = np.float32(exact(starts, free, hidden, starts).state)
    return Case(
        energy, 0 * starts, (starts, free, hidden, minima), lambda x, it: relative_distance(x, it[-1]), 1e-3, 1e-3
    )


def largest_slope(energy: Any, x: Any) -> Any:
    return jnp.abs(jax.grad(energy)(x)).max()


def ours(rule: Any) -> Solver:
    return lambda energy, x, tol: (
        em.descend(energy, x, steps=STEPS, step=rule, tol=tol * largest_slope(energy, x)).state
    )


def with_optax(energy: Any, x: Any, tol: Any) -> Any:
    """The loop of optax's own example for L-BFGS."""
    optimiser, bound, evaluate = optax.lbfgs(), tol * largest_slope(energy, x), optax.value_and_grad_from_state(energy)

    def step(both: Any) -> Any:
        x, state = both
        value, gradient = evaluate(x, state=state)
        updates, state = optimiser.update(gradient, state, x, value=value, grad=gradient, value_fn=energy)
        return optax.apply_updates(x, updates), state

    def goes_on(both: Any) -> Any:
        count, gradient = (optax.tree.get(both[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < STEPS) & (jnp.abs(gradient).max() > bound))

    return jax.lax.while_loop(goes_on, step, (x, optimiser.init(x)))[0]


def with_optimistix(energy: Any, x: Any, tol: Any) -> Any:
    solver = optimistix.LBFGS(rtol=tol, atol=tol)
    return optimistix.minimise(lambda x, _: energy(x), solver, x, max_steps=STEPS, throw=False).value


SOLVERS = {
    "`LBFGS`": ours(em.LBFGS()),
    "`Accelerated`": ours(em.Accelerated()),
    "`optax.lbfgs`": with_optax,
    "`optimistix.LBFGS`": with_optimistix,
}


def timed(case: Case, solver: Solver, batched: bool) -> str:
    """The best time at the loosest tolerance that is accurate enough, or else the least error that was reached."""

    def solve(start: Any, argument: Any, tol: Any) -> Any:
        return solver(lambda x: case.energy(x, argument), start, tol)

    inputs = jax.tree.map(lambda a: a if batched else a[0], (case.starts, case.arguments))
    program = jax.jit(jax.vmap(solve, (0, 0, None)) if batched else solve).lower(*inputs, np.float32(1)).compile()
    error, least = jax.jit(jax.vmap(case.error) if batched else case.error), np.inf

    def run(tol: float) -> tuple[Any, float]:
        start = time.perf_counter()
        return jax.block_until_ready(program(*inputs, np.float32(tol))), time.perf_counter() - start

    for tol in case.loosest * 10 ** -np.arange(0, 3, 0.5):
        x, seconds = run(tol)
        least = min(least, float(np.median(error(x, inputs[1]))))
        if least <= case.accuracy:
            seconds = min([seconds, *(run(tol)[1] for _ in range(REPEATS if seconds < 1 else 0))])
            return f"{1000 * seconds:,.0f}" if seconds > 0.1 else f"{1000 * seconds:.3g}"
    return f"stops at {least:.0e}"


def main(path: str | None, only: list[str] | None) -> None:
    rng = np.random.default_rng(0)
    cases = convex_cases(rng) | {"Lennard-Jones": cluster_case(rng)}
    cases |= {} if path is None else {"et-equilibrium": picture_case(path)}
    print(f"| Milliseconds | Examples | {' | '.join(SOLVERS)} |\n|---|---|{'---|' * len(SOLVERS)}")
    for name in only or cases:
        for batched in (True, False):
            cells = (timed(cases[name], solver, batched) for solver in SOLVERS.values())
            print(f"| {name} | {BATCH if batched else 1} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?", help="a run of et-equilibrium")
    parser.add_argument("--only", nargs="+", metavar="ENERGY")
    options = parser.parse_args()
    main(options.run, options.only)
