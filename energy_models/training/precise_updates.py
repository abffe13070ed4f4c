"""Updates of weights whose type an optimiser would mishandle: narrow ones such as bfloat16, and complex ones."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from energy_models.core.precision import accumulator_type, widen
from energy_models.training.averaging import Params


class PreciseState(NamedTuple):
    """The optimiser's own state, and what each narrow weight's float32 copy has beyond the weight itself."""

    inner: optax.OptState
    remainders: Params


def are_plain(params: Params) -> bool:
    """Whether all weights are real, and float32 or wider."""
    return not any(_is_narrow(value) or jnp.iscomplexobj(value) for value in params.values())


def precisely(optimizer: optax.GradientTransformation, like: Params) -> optax.GradientTransformation:
    """The optimiser, working on float32 copies of narrow weights, and on the conjugates of complex gradients.

    bfloat16 rounds away any update below 2⁻⁹ of a weight. And the gradient that JAX gives a complex weight is the
    conjugate of the direction in which the loss rises.
    """
    if are_plain(like):
        return optimizer

    def init(params: Any) -> PreciseState:
        remainders = {name: jnp.zeros_like(value, jnp.float32) for name, value in params.items() if _is_narrow(value)}
        return PreciseState(optimizer.init(jax.tree.map(widen, params)), remainders)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Params, PreciseState]:
        copies = {name: widen(value) + state.remainders.get(name, 0) for name, value in params.items()}
        gradient = jax.tree.map(lambda slope: jnp.conj(widen(slope)), gradient)
        updates: Any
        updates, inner = optimizer.update(gradient, state.inner, copies)
        moved = {name: copies[name] + updates[name] for name in state.remainders}
        rounded = {name: _rounded(value, params[name].dtype) for name, value in moved.items()}
        changes = {name: value - widen(params[name]) for name, value in rounded.items()}
        return updates | changes, PreciseState(inner, jax.tree.map(jnp.subtract, moved, rounded))

    return optax.GradientTransformation(init, update)


def _is_narrow(value: Any) -> bool:
    return value.dtype != accumulator_type(value.dtype)


def _rounded(value: Array, dtype: Any) -> Array:
    """XLA may skip a cast to a narrow type and back, but never this."""
    return jax.lax.reduce_precision(value, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
