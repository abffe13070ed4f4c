"""Keeping a function of the state along a descent."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from energy_models.core.validation import require_count


@dataclass(frozen=True)
class Record:
    """Keep `fn(x)` at x0 and after every `every` steps: `steps // every + 1` entries in all.

    The default keeps the state itself. `fn` runs only at the steps that are kept.
    """

    fn: Callable[[PyTree], PyTree] = lambda x: x
    _: KW_ONLY
    every: int = 1

    def __post_init__(self) -> None:
        require_count("Record's every", self.every, least=1)


def start_records(record: Record | None, x0: PyTree, steps: int) -> PyTree:
    """Room for all the records, filled with the first."""
    if record is None:
        return None
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (steps // record.every + 1, *jnp.shape(a))), record.fn(x0))


def update_records(record: Record | None, records: PyTree, x: PyTree, done: Int[Array, ""]) -> PyTree:
    """The records once `done` steps have led to `x`."""
    if record is None:
        return None

    def write() -> PyTree:
        return jax.tree.map(lambda kept, new: kept.at[done // record.every].set(new), records, record.fn(x))

    return write() if record.every == 1 else jax.lax.cond(done % record.every == 0, write, lambda: records)
