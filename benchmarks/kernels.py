"""Attention's kernels alone, on a GPU: the gradient, and the Hessian-vector product that training adds.

python benchmarks/kernels.py                       # each implementation
python benchmarks/kernels.py --tune --cases long   # each tiling of the Pallas kernel
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from measuring import print_machine

from energy_models.kernels import blockwise, dense, fused, pallas


class Case(NamedTuple):
    batch: int
    heads: int
    tokens: int
    width: int
    dtype: str = "bfloat16"
    self_attention: bool = True

    @property
    def seen(self) -> blockwise.Visibility:
        own_key = None if self.self_attention else np.arange(self.tokens, dtype="int32")
        return blockwise.Visibility(None, None, None, own_key)


CASES = {
    "small": Case(1024, 4, 65, 32),
    "paper": Case(96, 12, 197, 64),
    "paper, float32": Case(96, 12, 197, 64, "float32"),
    "medium": Case(16, 12, 1024, 64),
    "long": Case(2, 12, 4096, 64),
    "long, masked": Case(2, 12, 4096, 64, self_attention=False),
    "long, narrow": Case(2, 12, 4096, 32),
    "long, wide": Case(2, 12, 4096, 128),
    "long, float32": Case(2, 12, 4096, 64, "float32"),
}
TILINGS = [
    pallas.Tiling(own, other, warps, stages)
    for (own, warps), other, stages in itertools.product([(64, 4), (128, 4), (128, 8)], [32, 64, 128], [2, 3])
]
PRODUCTS = {"gradient": 3, "Hessian product": 7}
"""The fewest matrix products of N × N × Y that each needs."""
CALLS = 10


def functions(module: Any, case: Case) -> dict[str, Callable[..., Any]]:
    """Each takes a batch of q, k, the rows' log-sum-exps, PK, u and v."""
    block = blockwise.queries_in_block(case.tokens)
    found = {"gradient": jax.vmap(lambda q, k, *_: module.sums(q, k, case.seen, block)[1:])}
    if module is not fused:
        found["Hessian product"] = jax.vmap(lambda q, k, *rest: module.curvature(q, k, case.seen, *rest, block))
    return found


def inputs(case: Case) -> list[jax.Array]:
    @jax.jit
    def make() -> list[jax.Array]:
        q, k, u, v = (jax.random.normal(jax.random.key(0), (4, *case[:4])) / case.width**0.25).astype(case.dtype)
        return [q, k, *jax.vmap(lambda q, k: pallas.sums(q, k, case.seen, 0))(q, k)[:2], u, v]

    return make()


def lowered(case: Case, arrays: list[jax.Array], tune: bool) -> dict[tuple[str, str], jax.stages.Lowered]:
    """The programs by function and form. The first form of each function is the standard for the others' errors."""
    modules = {"blockwise": blockwise} | ({} if tune else {"dense": dense, "fused": fused, "pallas": pallas})
    programs = {
        (name, form): jax.jit(fn).lower(*arrays)
        for form, module in modules.items()
        for name, fn in functions(module, case).items()
    }
    for tiling in TILINGS * tune:
        with mock.patch.object(pallas, "GPU_TILING", tiling):
            for name, fn in functions(pallas, case).items():
                programs[name, str(tuple(tiling))] = jax.jit(fn).lower(*arrays)
    return programs


def seconds(program: Callable[[], Any]) -> float:
    """The median over batches of calls, which are queued together so that the device never waits for Python."""

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            result = program()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / CALLS

    return float(np.median([batch() for _ in range(5)]))


@jax.jit
def relative_error(found: Any, expected: Any) -> jax.Array:
    return jnp.max(
        jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in zip(found, expected, strict=True)])
    )


def compare(title: str, case: Case, tune: bool) -> None:
    """Compile a case's programs side by side, and then time them in turn."""
    arrays = inputs(case)
    with ThreadPoolExecutor() as pool:
        programs = {key: pool.submit(program.compile) for key, program in lowered(case, arrays, tune).items()}

    print(f"\n| {title} | form | ms | TFLOP/s | error |\n{'|---' * 5}|")
    expected: dict[str, Any] = {}
    for (name, form), compiling in sorted(programs.items(), key=lambda item: item[0][0]):
        try:
            program = functools.partial(compiling.result(), *arrays)
            found = program()
            error, taken = relative_error(found, expected.setdefault(name, found)), seconds(program)
        except jax.errors.JaxRuntimeError as cause:  # such as a tiling that does not fit in shared memory
            print(f"| {name} | {form} | {str(cause)[:70]} | | |")
            continue
        flops = 2 * PRODUCTS[name] * case.batch * case.heads * case.tokens**2 * case.width
        print(f"| {name} | {form} | {1e3 * taken:.3f} | {flops / taken / 1e12:.0f} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tune", action="store_true", help="time the Pallas kernel with each tiling")
    options = parser.parse_args()
    print_machine()
    for name in options.cases:
        compare(name, CASES[name], options.tune)
