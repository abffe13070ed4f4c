"""Independent examples packed into one state."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from energy_models.core.activations import widen
from energy_models.core.validation import concrete, require_count, require_shape


@dataclass(frozen=True, eq=False)
class Groups:
    """Says which of `count` independent examples each of the state's N rows belongs to.

    Each group gets its own curve, step size, stop and check, so that one graph's rise cannot hide
    in the sum over a packed batch. Every array of the state, and every term of the energy, then has
    a leading axis of N, and rows of different groups must not interact.
    """

    ids: Int[Array, " N"]
    count: int

    def __post_init__(self) -> None:
        require_count("Groups' count", self.count, least=1)
        require_shape("Groups' ids", self.ids, "N")
        ids = concrete(self.ids)
        if ids is not None and (ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= self.count)).any()):
            raise ValueError(f"Groups' ids must be integers from 0 to {self.count - 1}, got {ids}")


class Examples:
    """Moves values between a state's entries and its examples: one, or one for each group."""

    def __init__(self, groups: Groups | None) -> None:
        self.groups = groups
        self.shape = () if groups is None else (groups.count,)

    def sum(self, tree: PyTree) -> Array:
        """The sum of all entries of each example, in float32 or wider."""
        return functools.reduce(jnp.add, self._reduce(tree, jnp.sum, jax.ops.segment_sum))

    def largest(self, tree: PyTree) -> Array:
        """The largest absolute entry of each example. It is NaN if any is."""
        largest = functools.partial(jnp.max, initial=0)
        leaves = self._reduce(jax.tree.map(jnp.abs, tree), largest, jax.ops.segment_max)
        return functools.reduce(jnp.maximum, leaves, jnp.zeros(self.shape, jnp.float32))

    def finite(self, tree: PyTree) -> Array:
        """Whether all entries of each example are finite."""
        return self.sum(jax.tree.map(lambda leaf: ~jnp.isfinite(leaf), tree)) == 0

    def spread(self, values: Any, like: Array) -> Array:
        """Each example's value, in a shape that broadcasts over its entries in `like`."""
        if self.groups is None or jnp.ndim(values) == 0:
            return values
        return jnp.expand_dims(values[self.groups.ids], range(1, like.ndim))

    def select(self, chosen: Array, new: PyTree, old: PyTree) -> PyTree:
        """The state `new` for the chosen examples, and `old` for the rest."""
        return jax.tree.map(lambda a, b: jnp.where(self.spread(chosen, a), a, b), new, old)

    def _reduce(self, tree: PyTree, within: Any, across: Any) -> list[Array]:
        leaves = [widen(leaf) for leaf in jax.tree.leaves(tree)]
        if self.groups is None:
            return [within(leaf) for leaf in leaves]
        ids, count = jnp.asarray(self.groups.ids), self.groups.count
        for leaf in leaves:
            if leaf.shape[:1] != ids.shape:
                raise ValueError(
                    f"with groups, the state, each energy term and a Lagrangian need a leading axis of "
                    f"{len(ids)} rows, got shape {leaf.shape}; the built-in energies take per='token'"
                )
        return [across(within(leaf, axis=range(1, leaf.ndim)), ids, count) for leaf in leaves]
