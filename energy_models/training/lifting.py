"""An optimiser whose numbers are arguments, so that another learning rate needs no other compiled step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core
from jaxtyping import Array, Float

from energy_models.core.precision import accumulator_type
from energy_models.training.averaging import Params


class LiftedOptimizer:
    """One trace of an optimiser's update for parameters like these, with its floating-point literals taken out.

    Attributes:
        numbers: The literals, which `with_numbers` puts back.
    """

    def __init__(self, optimizer: optax.GradientTransformation, like: Params) -> None:
        self._optimizer, self.init = optimizer, optimizer.init
        gradient = {name: jax.ShapeDtypeStruct(it.shape, accumulator_type(it.dtype)) for name, it in like.items()}
        self._inputs = gradient, jax.eval_shape(optimizer.init, like), like
        traced, outputs = jax.make_jaxpr(lambda *inputs: optimizer.update(*inputs), return_shape=True)(*self._inputs)
        self._consts, self._structure = traced.consts, jax.tree.structure(outputs)
        self._keeps_its_types = _types(outputs[1]) == _types(self._inputs[1])

        # Each weight repeats the same literals. The operation keeps apart two settings that happen to be equal.
        lifted: dict[tuple[Any, ...], core.Var] = {}

        def lift(operation: str, value: Any) -> Any:
            aval = value.aval
            if not isinstance(value, core.Literal) or aval.shape or not jnp.issubdtype(aval.dtype, jnp.floating):
                return value
            return lifted.setdefault((float(value.val).hex(), operation, aval), core.Var(aval))

        equations = [
            equation.replace(invars=[lift(equation.primitive.name, value) for value in equation.invars])
            for equation in traced.jaxpr.eqns
        ]
        self._jaxpr = traced.jaxpr.replace(constvars=[*traced.jaxpr.constvars, *lifted.values()], eqns=equations)
        self._number_types = [aval.dtype for *_, aval in lifted]
        self.numbers = np.array([float.fromhex(key[0]) for key in lifted], jax.dtypes.canonicalize_dtype(float))

    def with_numbers(self, numbers: Float[Array, " numbers"]) -> optax.GradientTransformation:
        """The optimiser, with these in place of its literals."""
        if not self._keeps_its_types:  # one trace cannot serve all its steps
            return self._optimizer

        def update(gradient: Any, state: Any, params: Any = None) -> Any:
            gradient = jax.tree.map(lambda slope, like: slope.astype(like.dtype), gradient, self._inputs[0])
            consts = [
                *self._consts,
                *(number.astype(dtype) for number, dtype in zip(numbers, self._number_types, strict=True)),
            ]
            flat = jax.core.eval_jaxpr(self._jaxpr, consts, *jax.tree.leaves((gradient, state, params)))
            return jax.tree.unflatten(self._structure, flat)

        return optax.GradientTransformation(self.init, update)

    @functools.cached_property
    def code(self) -> str:
        """Text that is equal for two optimisers only if they differ in nothing but `numbers`."""

        def both(numbers: Array, *inputs: Any) -> Any:
            return self.init(inputs[-1]), self.with_numbers(numbers).update(*inputs)

        return jax.jit(both).lower(self.numbers, *self._inputs).as_text()


def _types(state: optax.OptState) -> Any:
    return jax.tree.structure(state), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)]
