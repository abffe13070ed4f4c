"""Attention's sums, and their derivative, as Pallas kernels for TPU and GPU. On a CPU they are interpreted.

A kernel owns a tile of queries or of keys, and folds in the other side's tiles. So each result takes one kernel
for the queries and one for the keys, no two programs write the same place, and no score leaves the chip.

The GPU's form needs Pallas's Triton back end, which JAX 0.12 deprecates. Only `_on_a_gpu` imports it.
"""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array, Bool, Float, Int

from energy_models.core import hardware
from energy_models.core.precision import accumulator_type
from energy_models.kernels.blockwise import Heads, Rows, Visibility

_TPU_TILES, _NARROWEST = (128, 256, 512), 16
_TRITON_CAPABILITY = (8, 0)
_PADDING, _NO_KEY = -1, -2
_EXACT = ("high", "highest", "float32")
_TPU_PARAMETERS = tpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary"))


class _Side(NamedTuple):
    """What a kernel reads of the queries or of the keys.

    In a tile, numbers and labels are columns for the kernel's own side and rows for the other, and so broadcast.
    """

    vectors: Sequence[Float[Array, "H N Y"]]
    numbers: Sequence[Float[Array, "H N"]]
    labels: Int[Array, "1 N"] | None
    """A key's index, or the index that a query may not see. Padding sees nothing and is not seen."""


class Tiling(NamedTuple):
    """The tokens in a tile of each side and, on a GPU, a program's warps and the depth of its software pipeline."""

    own: int
    other: int
    warps: int = 4
    stages: int = 2


GPU_TILING = Tiling(64, 64)  # a third stage's tiles may not fit in shared memory
Seen = Bool[Array, "own other"] | None
Fold = Callable[[Sequence[Array], _Side, _Side, Seen], Sequence[Array]]


def sums(q: Heads, k: Heads, seen: Visibility, block: int) -> tuple[Rows, Heads, Heads]:
    """The rows' log-sum-exps, PK and PᵀQ. Tiles are sized by the platform, not by `block`."""
    queries, keys = _sides(seen, [q], [k])
    top, total, mixed = _fold(_softmax_of_queries, queries, keys, seen.mask, (-jnp.inf, 0.0, None))
    total = jnp.where(total == 0, 1, total)
    rows = (jnp.log(total) + jnp.where(top == -jnp.inf, 0, top))[..., 0]
    (grad_k,) = _fold(_push_on_keys, keys, queries._replace(numbers=[rows]), _transposed(seen.mask), (None,))
    return rows, mixed / total, grad_k


def curvature(
    q: Heads, k: Heads, seen: Visibility, rows: Rows, grad_q: Heads, u: Heads, v: Heads, block: int
) -> tuple[Heads, Heads]:
    """How (PK, PᵀQ) change as (Q, K) move along (U, V). `rows` and `grad_q` are those of `sums`."""
    queries, keys = _sides(seen, [q, u], [k, v])
    mean, uncentred = _fold(_change_of_queries, queries._replace(numbers=[rows]), keys, seen.mask, (0.0, None))
    queries = queries._replace(numbers=[rows, mean[..., 0]])
    (for_keys,) = _fold(_change_of_keys, keys, queries, _transposed(seen.mask), (None,))
    return uncentred - mean * grad_q, for_keys


def _softmax_of_queries(carry: Sequence[Array], queries: _Side, keys: _Side, seen: Seen) -> Sequence[Array]:
    """The running maximum, the sum of weights, and their mixture of keys."""
    (before, total, mixed), (q,), (k,) = carry, queries.vectors, keys.vectors
    scores = _masked(_dots(q, k), seen)
    top = jnp.maximum(before, scores.max(1, keepdims=True))
    shift = jnp.where(top == -jnp.inf, 0, top)
    weights, fade = jnp.exp(scores - shift), jnp.exp(before - shift)
    return top, fade * total + weights.sum(1, keepdims=True), fade * mixed + _mix(weights, k)


def _push_on_keys(carry: Sequence[Array], keys: _Side, queries: _Side, seen: Seen) -> Sequence[Array]:
    (k,), (q,), (rows,) = keys.vectors, queries.vectors, queries.numbers
    return (carry[0] + _mix(_weights(k, q, rows, seen), q),)


def _change_of_queries(carry: Sequence[Array], queries: _Side, keys: _Side, seen: Seen) -> Sequence[Array]:
    """rowsum(P ∘ Ṡ), and (P ∘ Ṡ)K + PV."""
    (q, u), (rows,), (k, v) = queries.vectors, queries.numbers, keys.vectors
    weights = _weights(q, k, rows, seen)
    change = weights * (_dots(u, k) + _dots(q, v))
    return carry[0] + change.sum(1, keepdims=True), carry[1] + _mix(change, k) + _mix(weights, v)


def _change_of_keys(carry: Sequence[Array], keys: _Side, queries: _Side, seen: Seen) -> Sequence[Array]:
    (k, v), (q, u), (rows, mean) = keys.vectors, queries.vectors, queries.numbers
    weights = _weights(k, q, rows, seen)
    return (carry[0] + _mix(weights * (_dots(k, u) + _dots(v, q) - mean), q) + _mix(weights, u),)


def _dots(own: Float[Array, "own Y"], other: Float[Array, "other Y"]) -> Float[Array, "own other"]:
    return _product("ay,by->ab", own, other)


def _weights(own: Array, other: Array, rows: Array, seen: Seen) -> Float[Array, "own other"]:
    return jnp.exp(_masked(_dots(own, other) - rows, seen))


def _masked(scores: Float[Array, "own other"], seen: Seen) -> Float[Array, "own other"]:
    return scores if seen is None else jnp.where(seen, scores, -jnp.inf)


def _mix(weights: Float[Array, "own other"], vectors: Float[Array, "other Y"]) -> Float[Array, "own Y"]:
    return _product("ab,by->ay", weights.astype(vectors.dtype), vectors)


def _product(subscripts: str, a: Array, b: Array) -> Array:
    """A TPU's kernels have two precisions, and the higher one refuses 16-bit operands."""
    exact = a.dtype.itemsize >= 4 and jax.config.values["jax_default_matmul_precision"] in _EXACT
    precision = jax.lax.Precision.HIGHEST if exact else jax.lax.Precision.DEFAULT
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=accumulator_type(a))


def _transposed(mask: Array | None) -> Array | None:
    return None if mask is None else mask.mT


def _sides(seen: Visibility, by_query: Sequence[Heads], by_key: Sequence[Heads]) -> tuple[_Side, _Side]:
    def side(vectors: Sequence[Heads], labels: Array, valid: Array | None) -> _Side:
        labels = labels if valid is None else jnp.where(valid, labels, _PADDING)
        return _Side(vectors, [], labels.astype(jnp.int32)[None])

    if not seen._replace(mask=None).restricts:
        return _Side(by_query, [], None), _Side(by_key, [], None)
    places = jnp.arange(by_key[0].shape[1])
    hidden = jnp.full_like(places, _NO_KEY) if seen.own_key is None else seen.own_key
    return side(by_query, hidden, seen.valid_queries), side(by_key, places, seen.valid_keys)


def _fold(fn: Fold, own: _Side, other: _Side, mask: Array | None, starts: Sequence[float | None]) -> list[Array]:
    """Fold the other side's tiles into each own one. A start is a number, (H, N, 1), or None for zeros, (H, N, Y)."""
    tokens = own.vectors[0].shape[1]
    tile = max([size for size in _TPU_TILES if 4 * size <= tokens], default=_TPU_TILES[0])
    on_grid = functools.partial(_call, fn, starts, Tiling(tile, tile), True)
    return jax.lax.platform_dependent(
        own,
        other,
        mask,
        tpu=functools.partial(on_grid, {"compiler_params": _TPU_PARAMETERS}),
        default=functools.partial(on_grid, {"interpret": True}),
        **_on_a_gpu(fn, starts),
    )


def unmet_need() -> str | None:
    """What the kernels need and this device lacks, if anything."""
    if jax.default_backend() != "gpu":
        return None
    if not _has_triton():
        return f"needs Triton on a GPU, and jax {jax.__version__} has no such back end"
    if (capability := hardware.compute_capability()) is None:
        return "needs a TPU or an NVIDIA GPU"
    if capability < _TRITON_CAPABILITY:
        return f"needs a GPU of compute capability 8.0 or higher, and this one has {'.'.join(map(str, capability))}"
    return None


def _has_triton() -> bool:
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def _on_a_gpu(fn: Fold, starts: Sequence[float | None]) -> dict[str, Any]:
    """The branch for a GPU, while JAX has a Triton back end."""
    if need := unmet_need():
        raise ValueError(f'implementation="pallas" {need}. Use "auto", "fused" or "blockwise"')
    if not _has_triton():
        return {}
    from jax.experimental.pallas import triton

    parameters = triton.CompilerParams(num_warps=GPU_TILING.warps, num_stages=GPU_TILING.stages)
    return {"cuda": functools.partial(_call, fn, starts, GPU_TILING, False, {"compiler_params": parameters})}


def _call(
    fn: Fold,
    starts: Sequence[float | None],
    tiling: Tiling,
    on_grid: bool,
    options: dict[str, Any],
    own: _Side,
    other: _Side,
    mask: Bool[Array, "*H own other"] | None,
) -> list[Array]:
    """A TPU walks over the other side's tiles on its grid, which streams them in. A GPU's programs loop over them."""
    heads, tokens, width = own.vectors[0].shape
    own_tiles, other_tiles = pl.cdiv(tokens, tiling.own), pl.cdiv(tokens, tiling.other)
    wide, dtype = max(pl.next_power_of_2(width), _NARROWEST), accumulator_type(own.vectors[0])
    others_in_view = 1 if on_grid else other_tiles

    def cut(side: _Side, line: tuple[int, int]) -> _Side:
        """Arrays of shape (heads or 1, tiles, ·, ·)."""
        tile = math.prod(line)
        tiles, padding = pl.cdiv(tokens, tile), [(0, 0), (0, -tokens % tile)]

        def numbers(values: Array, filler: int = 0) -> Array:
            return jnp.pad(values, padding, constant_values=filler).reshape(-1, tiles, *line)

        vectors = [jnp.pad(v, [*padding, (0, wide - width)]).reshape(heads, tiles, tile, wide) for v in side.vectors]
        labels = None if side.labels is None else numbers(side.labels, _PADDING)
        return _Side(vectors, list(map(numbers, side.numbers)), labels)

    def own_spec(array: Any) -> pl.BlockSpec:
        by_head = array.shape[0] > 1
        return pl.BlockSpec((None, None, *array.shape[2:]), lambda head, i, *_: (head if by_head else 0, i, 0, 0))

    def other_spec(array: Array) -> pl.BlockSpec:
        by_head, shape = len(array) > 1, (None, others_in_view, *array.shape[2:])
        return pl.BlockSpec(shape, lambda head, i, j=0: (head if by_head else 0, j, 0, 0))

    def cut_mask(mask: Array) -> Array:
        """An array of shape ((heads or 1) · own tiles, other tiles, own tile, other tile)."""
        padding = [(0, 0), (0, -tokens % tiling.own), (0, -tokens % tiling.other)]
        padded = jnp.pad(mask.reshape(-1, tokens, tokens), padding).astype(jnp.int8)
        return padded.reshape(-1, tiling.own, other_tiles, tiling.other).swapaxes(1, 2)

    def mask_spec(mask: Array) -> pl.BlockSpec:
        by_head, shape = len(mask) > own_tiles, (None, others_in_view, tiling.own, tiling.other)
        return pl.BlockSpec(shape, lambda head, i, j=0: (head * own_tiles + i if by_head else i, j, 0, 0))

    if other.labels is None and mask is None and tokens % tiling.other:
        other = other._replace(labels=jnp.zeros((1, tokens), jnp.int32))  # only to hide the padding
    own, other = cut(own, (tiling.own, 1)), cut(other, (1, tiling.other))
    masks = [] if mask is None else [cut_mask(mask)]
    shapes = [
        jax.ShapeDtypeStruct((heads, own_tiles, tiling.own, wide if start is None else 1), dtype) for start in starts
    ]
    results = pl.pallas_call(
        functools.partial(_kernel, fn, [start or 0.0 for start in starts], on_grid),
        out_shape=[shapes],
        grid=(heads, own_tiles, other_tiles) if on_grid else (heads, own_tiles),
        in_specs=[
            jax.tree.map(own_spec, own),
            jax.tree.map(other_spec, other),
            list(map(mask_spec, masks)),
        ],
        out_specs=[list(map(own_spec, shapes))],
        name=fn.__name__.strip("_"),
        **options,
    )(own, other, masks)[0]
    return [result.reshape(heads, own_tiles * tiling.own, -1)[:, :tokens, :width] for result in results]


def _kernel(fn: Fold, starts: Sequence[float], on_grid: bool, own: Any, other: Any, masks: Any, outputs: Any) -> None:
    own = jax.tree.map(lambda ref: ref[...], own)

    def fold(index: Any, carry: Sequence[Array]) -> list[Array]:
        tile = jax.tree.map(lambda ref: ref[index], other)
        return list(fn(carry, own, tile, _seen(own, tile, [mask[index] for mask in masks])))

    def write(values: Sequence[Array]) -> None:
        for ref, value in zip(outputs, values, strict=True):
            ref[...] = value

    def first() -> list[Array]:
        return [jnp.full(ref.shape, start, ref.dtype) for ref, start in zip(outputs, starts, strict=True)]

    if on_grid:
        pl.when(pl.program_id(2) == 0)(lambda: write(first()))
        write(fold(0, [ref[...] for ref in outputs]))
    else:
        write(jax.lax.fori_loop(0, other.vectors[0].shape[0], fold, first()))


def _seen(own: _Side, other: _Side, masks: Sequence[Int[Array, "own other"]]) -> Seen:
    """Which pairs of two tiles count, or None if all do."""
    tests = [mask.astype(jnp.int32) != 0 for mask in masks]
    if other.labels is not None:
        shape = len(own.vectors[0]), len(other.vectors[0])
        theirs = jnp.broadcast_to(other.labels, shape)  # a TPU broadcasts numbers more readily than flags
        tests.append(theirs != _PADDING)
        if own.labels is not None:
            ours = jnp.broadcast_to(own.labels, shape)
            tests += [ours != theirs, ours != _PADDING]
    return functools.reduce(jnp.logical_and, tests) if tests else None
