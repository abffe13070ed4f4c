"""An energy with its activation and constraints: all that a step rule may ask about."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from energy_models.core.activations import Partwise, widen
from energy_models.core.compilation import equations, trace_sums
from energy_models.core.groups import Examples, Groups
from energy_models.core.validation import is_numeric, require_boolean

Energy = Callable[..., Any]

ROUNDING_MARGIN = 16
"""How many units in the last place a long sum is allowed to be off."""


class Point(NamedTuple):
    """A state with all that one evaluation tells about it. Numbers are per example."""

    x: PyTree
    g: PyTree
    energy: Float[Array, "*groups"]
    terms: dict[str, Float[Array, "*groups"]]
    gradient: PyTree
    """∂E/∂g, with the decay term, and zero where clamped. A plain step subtracts a multiple of it."""
    magnitude: Float[Array, "*groups"]
    """Σ|parts| + ‖g ⊙ ∂E/∂g‖₂: the size of the numbers whose rounding reaches the energy."""


class Problem:
    """What is being descended. `descend` builds one and hands it to the step rule.

    Attributes:
        activation: The function from x to g.
        args: The extra arguments of the energy.
        decay: Whether the dynamics has the decay term.
        clamp: None, or for each array of the state, which entries are fixed.
        examples: Sums and selections per example, which matter when the state packs several groups.
        dtype: The type in which energies are summed.
        rounding: The energy's relative rounding noise, 16 ε of `dtype` plus the ε of the coarsest
            floating type inside the energy.
    """

    def __init__(
        self,
        energy: Energy,
        x0: PyTree,
        *,
        args: tuple[Any, ...] = (),
        activation: PyTree = None,
        decay: bool = False,
        clamp: PyTree = None,
        groups: Groups | None = None,
    ) -> None:
        self.args, self.decay = args, decay
        self.activation = Partwise(activation)
        self.examples = Examples(groups)
        self.clamp = None if clamp is None else _broadcast_clamp(clamp, x0)
        if decay and not self.activation.has_lagrangian:
            raise TypeError("decay needs the activation's Lagrangian: pass em.Lagrangian(fn), not a function")
        g = jax.eval_shape(lambda: self.activation(x0))
        require_like("the activation", g, x0)
        self._evaluate = trace_sums(lambda g: self._named(energy(g, *args)), g)
        traced, shape = jax.make_jaxpr(lambda x: self.energy(x), return_shape=True)(x0)
        self.dtype = shape.dtype
        self.rounding = ROUNDING_MARGIN * float(jnp.finfo(self.dtype).eps) + _coarsest_eps(traced.jaxpr)

    def energy(self, x: PyTree) -> Float[Array, "*groups"]:
        """The total energy at a state, without its gradient."""
        return self.at(x, gradient=False).energy

    def at(self, x: PyTree, *, gradient: bool = True) -> Point:
        """Evaluate the energy, its terms and, unless that is switched off, its gradient."""
        g = self.activation(x)
        if not gradient:
            return self._point(x, g, *self._terms(g), None)

        def total(g: PyTree) -> tuple[Array, Any]:
            terms, sizes = self._terms(g)
            return jnp.sum(jnp.stack(list(terms.values()))), (terms, sizes)

        slope, (terms, sizes) = jax.grad(total, has_aux=True)(g)
        return self._point(x, g, terms, sizes, slope)

    def move(self, point: Point, size: Float[ArrayLike, "*groups"]) -> PyTree:
        """The state after a plain step: x − size · ∂E/∂g."""

        def step(x: Array, gradient: Array) -> Array:
            return (x - self.examples.spread(size, x) * gradient).astype(x.dtype)

        return jax.tree.map(step, point.x, point.gradient)

    def keep_clamped(self, new: PyTree, old: PyTree) -> PyTree:
        """`new`, with the clamped entries of `old`."""
        return new if self.clamp is None else jax.tree.map(jnp.where, self.clamp, old, new)

    def _choose(self, chosen: Bool[Array, "*groups"], new: Point, old: Point) -> Point:
        """The point `new` for the chosen examples, and `old` for the rest."""
        x, g, gradient = self.examples.select(chosen, (new.x, new.g, new.gradient), (old.x, old.g, old.gradient))
        numbers = ((point.energy, point.terms, point.magnitude) for point in (new, old))
        energy, terms, magnitude = jax.tree.map(lambda a, b: jnp.where(chosen, a, b), *numbers)
        return Point(x, g, energy, terms, gradient, magnitude)

    def residual(self, point: Point) -> Float[Array, "*groups"]:
        """How far a point is from rest: the number that `tol` bounds."""
        if self.decay:  # a saturated unit's g rests while its x still moves
            return self.examples.largest(point.gradient)

        def undo_growth(speed: Array, x: Array, g: Array) -> Array:
            # Under a norm, x grows for ever, and that alone slows g.
            x_norm, g_norm = (jnp.linalg.norm(jnp.atleast_1d(widen(a)), axis=-1, keepdims=True) for a in (x, g))
            return speed * jnp.where((x_norm > g_norm) & (g_norm > 0), x_norm / g_norm, 1).reshape(
                (*x.shape[:-1], 1)[: x.ndim]
            )

        _, speed = jax.jvp(self.activation, (point.x,), (point.gradient,))
        return self.examples.largest(jax.tree.map(undo_growth, speed, point.x, point.g))

    def _provably_descends(self, x: PyTree) -> Bool[Array, "*groups"]:
        """Whether the proof of descent applies: g has a Lagrangian, and a clamped x has a fixed g."""
        if self.clamp is None or not self.activation.has_lagrangian:
            return jnp.full(self.examples.shape, self.activation.has_lagrangian)
        zeros = jax.tree.map(jnp.zeros_like, x)
        irregular = jax.tree.map(lambda a: (2 + jnp.sin(jnp.arange(a.size))).reshape(a.shape).astype(a.dtype), x)
        # Not at x itself: where its free entries are all 0, a norm couples nothing to first order.
        nearby = jax.tree.map(jnp.add, x, irregular)
        _, response = jax.jvp(self.activation, (nearby,), (self.keep_clamped(irregular, zeros),))
        return ~(self.examples.largest(self.keep_clamped(zeros, response)) > 0)

    def _named(self, value: Any) -> dict[str, Array]:
        """What the energy returned, checked, as a dict."""
        terms = value if isinstance(value, Mapping) else {"energy": value}
        if not terms:
            raise ValueError("the energy must return a scalar or a dict of named scalars, got an empty dict")
        if self.decay and "legendre" in terms:
            raise ValueError("with decay, the term name 'legendre' is taken by ⟨x, g⟩ − L(x); rename yours")
        for name, term in terms.items():
            _require_term(f"term {name!r}" if terms is value else "it", term, self.examples)
        return {name: jnp.asarray(term) for name, term in terms.items()}

    def _terms(self, g: PyTree) -> tuple[dict[str, Array], list[Array]]:
        """Each example's terms, and the sizes of the parts that were added or subtracted to make them."""
        terms, parts = self._evaluate(g)
        sizes = [self.examples.sum(jnp.abs(widen(part))) for part in jax.lax.stop_gradient(parts)]
        return {name: self.examples.sum(term) for name, term in terms.items()}, sizes

    def _point(self, x: PyTree, g: PyTree, terms: dict[str, Array], sizes: list[Array], gradient: PyTree) -> Point:
        if gradient is not None:
            sizes.append(jnp.sqrt(self.examples.sum(jax.tree.map(jnp.square, _product(g, gradient)))))
            if self.decay:
                gradient = jax.tree.map(jnp.add, gradient, x)
            gradient = jax.tree.map(lambda slope, leaf: slope.astype(leaf.dtype), gradient, x)
            gradient = self.keep_clamped(gradient, jax.tree.map(jnp.zeros_like, x))
        if self.decay:
            inner, lagrangian = (self.examples.sum(_product(x, g)), self.examples.sum(self.activation.lagrangian(x)))
            terms = {**terms, "legendre": inner - lagrangian}
            sizes += [jnp.abs(inner), jnp.abs(lagrangian)]
        energy = jnp.asarray(sum(terms.values()))
        return Point(x, g, energy, terms, gradient, jax.lax.stop_gradient(jnp.asarray(sum(sizes), energy.dtype)))


def require_like(what: str, value: PyTree, state: PyTree) -> None:
    """Refuse a pytree whose structure or shapes differ from the state's."""
    shapes, expected = jax.tree.map(np.shape, value), jax.tree.map(np.shape, state)
    if shapes != expected:
        raise ValueError(f"{what} must return the state's shapes, {expected}, got {shapes}")


def _product(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: widen(a) * widen(b), a, b)


def _require_term(what: str, term: Any, examples: Examples) -> None:
    expected = "the energy must return a real scalar or a dict of named real scalars"
    if not is_numeric(term):
        raise TypeError(f"{expected}, but {what} is a {type(term).__name__}")
    if jnp.iscomplexobj(term) or (isinstance(term, jax.Array) and not jnp.issubdtype(term.dtype, jnp.floating)):
        raise TypeError(f"{expected}, but {what} has type {jnp.result_type(term)}")
    if examples.groups is None and np.shape(term) != ():
        raise ValueError(f"{expected}, but {what} has shape {np.shape(term)}. Sum it, or batch descend with jax.vmap")


def _broadcast_clamp(clamp: PyTree, x: PyTree) -> PyTree:
    def broadcast(mask: Any, leaf: Array) -> Array:
        mask = require_boolean("clamp", mask)
        try:
            return jnp.broadcast_to(mask, leaf.shape)
        except ValueError:
            raise ValueError(
                f"clamp must broadcast to the state's shape {leaf.shape}, got {mask.shape}; "
                "to fix whole tokens, pass mask[:, None]"
            ) from None

    structure: Any
    masks, structure = jax.tree.flatten(clamp)
    try:
        parts = structure.flatten_up_to(x)
    except (TypeError, ValueError):
        raise ValueError(
            f"clamp must be a boolean array or a prefix of the state {jax.tree.structure(x)}, got {structure}"
        ) from None
    full = [broadcast(mask, leaf) for mask, part in zip(masks, parts, strict=True) for leaf in jax.tree.leaves(part)]
    return jax.tree.unflatten(jax.tree.structure(x), full)


def _coarsest_eps(jaxpr: Any) -> float:
    variables = [*jaxpr.invars, *(var for eqn in equations(jaxpr) for var in eqn.outvars)]
    dtypes = {getattr(var.aval, "dtype", bool) for var in variables}
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))
