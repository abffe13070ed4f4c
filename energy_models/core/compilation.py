"""Compile a closure once for each distinct program, however often the closure is rebuilt.

`jax.jit` caches on a function's identity. In a notebook that recompiles for each fresh lambda and,
worse, keeps stale weights after a global is rebound. Here every call is traced, the arrays that it
closes over become arguments, and the compiled code is looked up by what was traced.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

Result = TypeVar("Result")

_SUMS = ("add", "sub", "neg", "convert_element_type")
_CUSTOM_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "custom_vmap_call": ("rule",),
}


def call_compiled(fn: Callable[[], Result]) -> Result:
    """Return `fn()`, compiled. Works under `jit`, `vmap` and `grad` too."""
    traced, shapes = jax.make_jaxpr(lambda: fn(), return_shape=True)()
    if all(map(_is_plain, traced.consts)):
        flat = _compile(_Program(_fingerprint(traced.jaxpr), traced.jaxpr))(traced.consts)
    else:  # An outer `jit` compiles it anyway, and an outer `grad` must see this trace's own derivative rules.
        flat = jax.core.eval_jaxpr(traced.jaxpr, traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), flat)


def as_argument(value: Any) -> Any:
    """A float as an array, so that another value does not make another program."""
    if isinstance(value, float | np.floating):
        with jax.ensure_compile_time_eval():  # still a known value, for the energy's own checks
            return jnp.asarray(float(value))
    return value


def trace(fn: Callable[..., Result], *args: Any) -> tuple[Callable[..., Result], Result]:
    """A function that replays one trace of `fn`, and its result's shapes.

    Unlike `jax.jit`, it leaves the arrays that `fn` closes over for `call_compiled` to find.
    """
    traced, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)

    def replay(*args: Any) -> Result:
        flat = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), flat)

    return replay, shapes


def call_as_constant(fn: Callable[[], Result]) -> Result:
    """`stop_gradient(fn())`, but stopped at what `fn` closes over, so that no derivative enters it at all."""
    traced, shapes = jax.make_jaxpr(lambda: fn(), return_shape=True)()
    flat = jax.core.eval_jaxpr(traced.jaxpr, jax.lax.stop_gradient(traced.consts))
    return jax.tree.unflatten(jax.tree.structure(shapes), flat)


def trace_sums(fn: Callable[[Any], Result], example: Any) -> Callable[[Any], tuple[Result, list[Any]]]:
    """Like `trace`, but the replay also gives the numbers whose final sums and differences make the result."""
    traced, shapes = jax.make_jaxpr(lambda x: fn(x), return_shape=True)(example)
    sums = {eqn.outvars[0]: eqn.invars for eqn in traced.jaxpr.eqns if eqn.primitive.name in _SUMS}
    results = list(traced.jaxpr.outvars)
    summands, pending = [], list(results)
    while pending:
        var = pending.pop()
        if isinstance(var, core.Var) and var in sums:
            pending += [
                part for part in sums.pop(var) if getattr(part.aval, "shape", None) == getattr(var.aval, "shape", None)
            ]
        else:
            summands.append(var)
    jaxpr = traced.jaxpr.replace(
        outvars=results + summands, debug_info=traced.jaxpr.debug_info._replace(result_paths=None)
    )

    def replay(x: Any) -> tuple[Result, list[Any]]:
        flat = jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(x))
        return jax.tree.unflatten(jax.tree.structure(shapes), flat[: len(results)]), flat[len(results) :]

    return replay


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation of a traced program, those inside loops and calls included."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations(inner)


def _is_plain(value: Any) -> bool:
    """Whether a value is concrete, or only batched by `vmap`."""
    while type(value).__name__ == "BatchTracer":
        value = value.val
    return not isinstance(value, jax.core.Tracer)


@dataclass(frozen=True)
class _Program:
    fingerprint: Hashable
    jaxpr: core.Jaxpr = field(compare=False)


@functools.lru_cache(maxsize=128)
def _compile(program: _Program) -> Callable[[list[Any]], list[Any]]:
    def descent(consts: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(program.jaxpr, consts)

    return jax.jit(descent)


def _fingerprint(jaxpr: core.Jaxpr) -> Hashable:
    """A value that is equal for two programs only if they compute the same thing."""
    numbers: dict[core.Var, int] = {}

    def variable(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, _constant(var.val)
        return var.aval, numbers.setdefault(var, len(numbers))

    def parameter(value: Any) -> Hashable:
        if isinstance(value, core.ClosedJaxpr):
            return _fingerprint(value.jaxpr), tuple(map(_constant, value.consts))
        if isinstance(value, core.Jaxpr):
            return _fingerprint(value)
        if isinstance(value, tuple | list):
            return tuple(map(parameter, value))
        try:
            hash(value)
        except TypeError:
            return id(value)  # the cached program keeps it alive
        return value

    def equation(eqn: core.JaxprEqn) -> Hashable:
        # Each trace wraps custom rules anew. Where the descent used one, its work is in the program.
        ignored = _CUSTOM_RULES.get(eqn.primitive.name, ())
        params = tuple((name, parameter(value)) for name, value in eqn.params.items() if name not in ignored)
        return eqn.primitive, params, tuple(map(variable, [*eqn.invars, *eqn.outvars]))

    inputs = tuple(map(variable, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(variable, jaxpr.outvars))


def _constant(value: Any) -> Hashable:
    if isinstance(value, jax.Array):
        return id(value)  # immutable, and the cached program keeps it alive
    return hashlib.blake2b(np.asarray(value).tobytes(), digest_size=16).digest()
