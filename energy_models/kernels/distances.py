"""Distances from a state to stored patterns, at the speed of a matrix product and with the accuracy of differences.

½‖x‖² − x·X + ½‖X‖² cancels wherever x is much nearer to X than to the origin. So the origin is moved to the store's
centre, and the distances that cancel even there, which are few in most stores, are computed again from differences.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import auto_axes
from jaxtyping import Array, Bool, Float, Int

from energy_models.core.batching import if_any, varying_as
from energy_models.kernels.shared import keep_whole
from energy_models.kernels.store import BLOCK, Mask, Patterns, fold_numbered_blocks

State = Float[Array, " D"]
Known = Bool[Array, " D"] | None

_MOST_CANCELLATION = 64
_DIFFERENCES_AT_ONCE = 16
# An accelerator's default would round the patterns to 7 or 10 bits.
_product = functools.partial(jnp.matmul, precision="highest")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Store:
    """Patterns, with a ball that holds them. Its `shards` are equal runs of rows, which are scanned side by side."""

    patterns: Patterns
    mask: Mask
    centre: State
    radius: Float[Array, ""]
    shards: int = field(metadata={"static": True})

    @classmethod
    def of(cls, patterns: Patterns, mask: Mask, dtype: Any, shards: int = 1) -> Self:
        """The centre ignores the mask, so that queries with masks of their own still share one matrix product."""
        rows = jax.lax.stop_gradient(patterns).astype(dtype)
        lengths = jnp.sum(rows**2, -1)
        filled = (lengths > 0) & (lengths < jnp.inf)  # a row of zeros is most likely unused
        centre = jnp.sum(rows, 0, where=filled[:, None]) / jnp.maximum(filled.sum(dtype=dtype), 1)
        squares = jnp.sum((rows - centre[None]) ** 2, -1)
        counted = lengths < jnp.inf if mask is None else mask
        return cls(patterns, mask, centre, jnp.sqrt(jnp.max(squares, initial=0, where=counted)), shards)

    def fold(self, add: Callable[..., Any], start: Any) -> Any:
        """`fold_numbered_blocks` over each shard. The results have a leading axis of shards."""
        count = len(self.patterns) // self.shards

        def one(patterns: Patterns, mask: Mask, first: Any) -> Any:
            return fold_numbered_blocks(lambda *block: add(*block[:3], first + block[3]), start, patterns, mask)

        if self.shards == 1:
            return jax.tree.map(lambda result: result[None], one(self.patterns, self.mask, 0))
        patterns, mask = jax.tree.map(lambda a: a.reshape(self.shards, count, *a.shape[1:]), (self.patterns, self.mask))
        return jax.vmap(one)(patterns, mask, count * jnp.arange(self.shards, dtype=jnp.int32))


def numbers_per_query(count: int, width: int) -> int:
    """The size of the largest arrays that a query needs for itself in a pass over `count` patterns."""
    return max(min(count, 4 * BLOCK), _DIFFERENCES_AT_ONCE * width)


def baseline(x: State, store: Store, known: Known = None) -> Float[Array, ""]:
    """½‖x − centre‖² for a state far outside the store, where that would drown the patterns' differences; else 0."""
    own = _half_square(x - store.centre, known)
    return jnp.where(own > 2 * store.radius**2, own, 0)


def half_distances(
    x: State, rows: Float[Array, "N D"], usable: Bool[Array, " N"], store: Store, known: Known = None
) -> Float[Array, " N"]:
    """½‖x − X_μ‖² over the known entries, less `baseline`, for rows of the store. Only the usable ones are accurate."""
    rows = rows.astype(x.dtype)
    centred, offset = rows - store.centre[None], _only(known, x - store.centre)
    lengths = _half_square(centred, None) if known is None else _product(centred**2, known.astype(x.dtype)) / 2
    near = baseline(x, store, known) == 0
    quick = jnp.where(near, _half_square(offset, None), 0) + lengths - _product(centred, offset)
    cancelled = usable & near & (quick < lengths / _MOST_CANCELLATION)

    # Most often only one has cancelled, the pattern that is being recalled.
    last = jnp.max(jnp.where(cancelled, jnp.arange(len(rows)), 0))
    like_x = jax.typeof(x).sharding  # explicit axes refuse a plain gather by sharded queries
    take = auto_axes(operator.getitem, out_sharding=like_x) if like_x.mesh.explicit_axes else operator.getitem
    row = take(rows, last)
    exact = jnp.broadcast_to(_half_square(x - row, known), quick.shape)
    several = jnp.any(cancelled & (jnp.arange(len(rows)) < last))
    exact = if_any(several, lambda: _from_differences(x, rows, cancelled, known), exact)
    return jnp.where(cancelled, exact, quick)


@jax.checkpoint
def _from_differences(x: State, rows: Float[Array, "N D"], wanted: Bool[Array, " N"], known: Known) -> Array:
    @jax.checkpoint
    def few(inputs: tuple[Array, Array]) -> Array:
        some, flags = inputs
        return if_any(flags, lambda: _half_square(x[None] - some, known), jnp.zeros(len(some), x.dtype))

    def in_parts(array: Array) -> Array:
        padding = [(0, -len(array) % _DIFFERENCES_AT_ONCE)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, _DIFFERENCES_AT_ONCE, *array.shape[1:])

    return jax.lax.map(few, (in_parts(rows), in_parts(wanted))).reshape(-1)[: len(rows)]


def scores(x: State, store: Store, beta: Array) -> tuple[Float[Array, " M"], Float[Array, ""]]:
    """−β(½‖x − X_μ‖² − h), or −∞ where masked; and h, which makes the largest score 0. With all masked, h = ½‖x‖²."""
    usable = jnp.ones(len(store.patterns), bool) if store.mask is None else store.mask
    halves = half_distances(x, store.patterns, usable, store)
    least = _least(halves, usable)
    z = jnp.where(usable, -beta * jnp.where(usable, halves - least, 0), -jnp.inf)
    return z, jnp.where(usable.any(), baseline(x, store) + least, _half_square(x, None))


@jax.custom_jvp
def soft_minimum(x: State, store: Store, beta: Array) -> Float[Array, ""]:
    """−log Σ exp(−½β‖x − X_μ‖²) / β, or ½‖x‖² if all are masked. Value and gradient in x together cost one pass."""
    return _with_gradient(x, store, beta)[0]


@functools.partial(soft_minimum.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, gradient = keep_whole(_with_gradient)(*primals)
    if all(isinstance(tangent, SymbolicZero) for tangent in (tangents[1].patterns, tangents[2])):
        moved = jnp.zeros_like(gradient) if isinstance(tangents[0], SymbolicZero) else tangents[0]
        return value, jnp.sum(gradient * moved)
    x, store, beta = primals

    def of_inputs(x: Array, patterns: Array, beta: Array) -> Array:
        return _with_gradient(x, Store(patterns, store.mask, store.centre, store.radius, store.shards), beta)[0]

    given = (tangents[0], tangents[1].patterns, tangents[2])
    dense = tuple(jnp.zeros(t.shape, t.dtype) if isinstance(t, SymbolicZero) else t for t in given)
    return value, jax.jvp(of_inputs, (x, store.patterns, beta), dense)[1]


def _with_gradient(x: State, store: Store, beta: Array) -> tuple[Array, State]:
    def measure(rows: Array, usable: Array) -> tuple[Array, Callable[[Array], Array]]:
        halves, pull_back = jax.vjp(lambda x: half_distances(x, rows, usable, store), x)
        return halves, lambda weights: pull_back(weights)[0]

    least, total, slope = _weighted_mean(x, store, beta, measure)
    base, base_slope = jax.value_and_grad(baseline)(x, store)
    value = base + least - jnp.log(jnp.where(total == 0, 1, total)) / beta
    return jnp.where(total == 0, _half_square(x, None), value), jnp.where(total == 0, x, base_slope + slope)


def expected_pattern(x: State, store: Store, beta: Array, known: Known) -> State:
    """Σ p_μ X_μ, where p = softmax(−½β‖x − X_μ‖²) compares only the known entries."""

    def measure(rows: Array, usable: Array) -> tuple[Array, Callable[[Array], Array]]:
        return half_distances(x, rows, usable, store, known), lambda weights: _product(weights, rows.astype(x.dtype))

    return _weighted_mean(x, store, beta, measure)[2]


def _weighted_mean(x: State, store: Store, beta: Array, measure: Callable[..., Any]) -> tuple[Array, Array, State]:
    """The least half distance, the sum of the weights relative to its own, and their mean of some vectors.

    `measure(rows, usable)` gives a block's half distances, and the function that sums its vectors with given weights.
    """

    def add(carry: tuple[Array, Array, Array], rows: Array, usable: Array, _: Array) -> tuple[Array, Array, Array]:
        before, total, summed = carry
        halves, weighted_sum = measure(rows, usable)
        least = jnp.minimum(before, _least(halves, usable))
        weights, rescale = _weights(halves, least, usable, beta), jnp.exp(beta * (least - before))
        return least, rescale * total + weights.sum(), rescale * summed + weighted_sum(weights)

    leasts, totals, sums = store.fold(add, varying_as(x, (*_nothing_seen(x), jnp.zeros_like(x))))
    rescale = jnp.exp(beta * (leasts.min() - leasts))
    total = jnp.sum(rescale * totals)
    return leasts.min(), total, jnp.sum(rescale[:, None] * sums, 0) / jnp.where(total == 0, 1, total)


def heaviest(x: State, store: Store, beta: Array, count: int) -> tuple[Float[Array, " k"], Int[Array, " k"]]:
    """The `count` largest of the weights softmax(−½β‖x − X_μ‖²), and their rows. Of equal ones the first leads."""

    def keep(halves: Array, numbers: Array) -> tuple[Array, Array]:
        negated, places = jax.lax.top_k(-halves, count)
        return -negated, numbers[places]

    def add(carry: Any, rows: Array, usable: Array, numbers: Array) -> Any:
        before, total, kept = carry
        halves = half_distances(x, rows, usable, store)
        least = jnp.minimum(before, _least(halves, usable))
        total = jnp.exp(beta * (least - before)) * total + _weights(halves, least, usable, beta).sum()
        return least, total, keep(*map(jnp.append, kept, (jnp.where(usable, halves, jnp.inf), numbers)))

    none = (jnp.full(count, jnp.inf, x.dtype), jnp.full(count, -1, jnp.int32))
    leasts, totals, kept = store.fold(add, varying_as(x, (*_nothing_seen(x), none)))
    halves, numbers = keep(*map(jnp.ravel, kept))
    total = jnp.sum(jnp.exp(beta * (leasts.min() - leasts)) * totals)
    return _weights(halves, leasts.min(), halves < jnp.inf, beta) / total, numbers


def nearest_earlier(number: Int[Array, ""], store: Store, *, distinct: bool) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """Half the squared distance from one row to the nearest before it, and that row's number; or ∞ and −1.

    With `distinct`, copies of the row are passed over. Over all rows, this meets each pair once.
    """
    x = store.patterns[number].astype(store.centre.dtype)

    def add(best: tuple[Array, Array], rows: Array, usable: Array, numbers: Array) -> tuple[Array, Array]:
        earlier = usable & (numbers < number)

        def search() -> tuple[Array, Array]:
            halves = half_distances(x, rows, earlier, store)
            halves = jnp.where(earlier & (halves > 0) if distinct else earlier, halves, jnp.inf)
            least = halves.min()
            place = jnp.min(jnp.where(halves == least, numbers, len(store.patterns)))
            return jnp.minimum(least, best[0]), jnp.where(least < best[0], place, best[1])

        return if_any(earlier, search, best)

    halves, numbers = store.fold(add, varying_as(x, (jnp.array(jnp.inf, x.dtype), jnp.int32(-1))))
    return halves.min(), numbers[halves.argmin()]


def _nothing_seen(x: State) -> tuple[Array, Array]:
    return jnp.array(jnp.finfo(x.dtype).max, x.dtype), jnp.zeros((), x.dtype)


def _least(halves: Array, usable: Array) -> Array:
    return jnp.min(jax.lax.stop_gradient(halves), initial=jnp.finfo(halves.dtype).max, where=usable)


def _weights(halves: Array, least: Array, usable: Array, beta: Array) -> Array:
    return jnp.where(usable, jnp.exp(beta * jnp.where(usable, least - halves, 0)), 0)


def _only(known: Known, vectors: Array) -> Array:
    return vectors if known is None else jnp.where(jnp.broadcast_to(known, vectors.shape), vectors, 0)


def _half_square(vectors: Array, known: Known) -> Array:
    return jnp.sum(_only(known, vectors) ** 2, -1) / 2
