"""Times and memory of compiled rivals, interleaved so that a busy machine slows them alike."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax


@dataclass
class Measurement:
    compile_seconds: float
    temporary_bytes: int
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def measure(rivals: Mapping[str, Callable[..., Any]], args: tuple[Any, ...], repeats: int) -> dict[str, Measurement]:
    """Compile and time each rival, after checking that it gives the first one's result."""
    programs, found, expected = {}, {}, None
    for name, fn in rivals.items():
        start = time.perf_counter()
        programs[name] = program = jax.jit(fn).lower(*args).compile()
        memory: Any = program.memory_analysis()
        found[name] = Measurement(time.perf_counter() - start, memory.temp_size_in_bytes)
        result = jax.tree.leaves(program(*args))
        expected = expected or result
        for ours, theirs in zip(result, expected, strict=False):
            if not abs(ours - theirs).max() <= 0.02 * abs(theirs).max():
                raise AssertionError(f"{name} computes something else than {next(iter(rivals))}")
    for _ in range(repeats):
        for name, program in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(program(*args))
            found[name].seconds.append(time.perf_counter() - start)
    return found


def print_header() -> None:
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}\n")
    print("| case | form | median ms (range) | speed | compile s | temporary MiB | memory |")
    print("|---|---|---|---|---|---|---|")


def print_rows(case: str, found: Mapping[str, Measurement]) -> None:
    """One row for each rival, with speed and memory relative to the first."""
    first = next(iter(found.values()))
    for name, m in found.items():
        times = f"{1e3 * m.median:.0f} ({1e3 * min(m.seconds):.0f}–{1e3 * max(m.seconds):.0f})"
        share = m.temporary_bytes / max(first.temporary_bytes, 1)
        memory = f"{m.temporary_bytes / 2**20:.0f} | " + (f"1/{1 / share:.1f}" if 0 < share < 0.9 else f"{share:.2f}")
        row = f"| {case} | {name} | {times} | {first.median / m.median:.2f} | {m.compile_seconds:.1f} | {memory} |"
        print(row, flush=True)
