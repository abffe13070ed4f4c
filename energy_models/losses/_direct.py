"""Losses on an energy's slopes and levels, which need no descent."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from energy_models.core.descent import as_state
from energy_models.core.precision import widen
from energy_models.core.problem import Energy
from energy_models.core.validation import concrete, require_positive_number
from energy_models.losses._minimum import total_energy
from energy_models.losses._starts import keep_clamped, normal_like


def denoising_score_matching(
    energy: Energy,
    x: PyTree,
    key: PRNGKeyArray,
    *,
    sigma: Float[ArrayLike, ""],
    args: tuple[Any, ...] = (),
    clamp: PyTree = None,
) -> Float[Array, ""]:
    """The mean, over the entries that are not clamped, of (σ ∇E(x + σε) − ε)², with ε standard normal.

    It is least where E is −ln of the data's density blurred by σ, up to a constant. A flat energy scores 1
    on average. This takes one example; `jax.vmap` batches it.

    Args:
        energy: Called as `energy(x, *args)`. Returns a scalar, or a dict of named scalars to sum.
        x: An example of the data: any pytree of floating-point arrays. The noise is added in float32 or wider.
        key: For the noise.
        sigma: The noise's standard deviation. It may be drawn anew for each example.
        args: Further arguments of the energy.
        clamp: As in `em.descend`. These entries get no noise, so E learns the density of the rest given them.
    """
    require_positive_number("sigma", sigma)
    x = jax.tree.map(widen, as_state(x))
    noise = normal_like(x, key, clamp)
    noisy = jax.tree.map(lambda a, e: (a + sigma * e).astype(a.dtype), x, noise)
    slope = jax.grad(lambda y: total_energy(energy(y, *args)))(noisy)
    return _free_mean(jax.tree.map(lambda s, e: (sigma * s - e) ** 2, slope, noise), x, clamp)


def equilibrium_matching(
    energy: Energy,
    x: PyTree,
    key: PRNGKeyArray,
    *,
    share: Float[ArrayLike, ""],
    args: tuple[Any, ...] = (),
    clamp: PyTree = None,
) -> Float[Array, ""]:
    """The mean, over the entries that are not clamped, of (∇E(γx + (1 − γ)ε) − c · (ε − x))², with ε standard normal.

    c = 4 · min(1, 5(1 − γ)) vanishes at the data, and E is not told γ. So there is one landscape, whose minima are
    the data, and plain descent from standard normal noise generates. This takes one example; `jax.vmap` batches it.

    Args:
        energy: Called as `energy(x, *args)`. Returns a scalar, or a dict of named scalars to sum.
        x: An example of the data: any pytree of floating-point arrays. The noise is added in float32 or wider.
        key: For the noise.
        share: γ, from 0 to 1. Draw it uniformly for each example.
        args: Further arguments of the energy.
        clamp: As in `em.descend`. These entries keep their values.
    """
    require_positive_number("share", share, or_zero=True)
    if (known := concrete(share)) is not None and known > 1:
        raise ValueError(f"share must be from 0 to 1, got {known}")
    x = jax.tree.map(widen, as_state(x))
    noise, speed = normal_like(x, key, clamp), 4 * jnp.minimum(1, 5 * (1 - share))
    mixed = jax.tree.map(lambda a, e: (share * a + (1 - share) * e).astype(a.dtype), x, noise)
    slope = jax.grad(lambda y: total_energy(energy(y, *args)))(keep_clamped(mixed, x, clamp))
    return _free_mean(jax.tree.map(lambda s, e, a: (s - speed * (e - a)) ** 2, slope, noise, x), x, clamp)


def contrastive(energy: Energy, x: PyTree, negative: PyTree, *, args: tuple[Any, ...] = ()) -> Float[Array, ""]:
    """softplus(E(x) − E(negative)), which puts a right answer below a wrong one.

    It orders the basins, which a loss on slopes leaves open. `negative`, such as the end of a descent or a
    corrupted answer, is a constant for `jax.grad`. This takes one example; `jax.vmap` batches it.

    Args:
        energy: Called as `energy(x, *args)`. Returns a scalar, or a dict of named scalars to sum.
        x: The right answer.
        negative: A wrong answer to the same question.
        args: Further arguments of the energy.
    """
    right, wrong = (total_energy(energy(state, *args)) for state in (x, jax.lax.stop_gradient(negative)))
    return jax.nn.softplus(right - wrong)


def _free_mean(errors: PyTree, x: PyTree, clamp: PyTree) -> Float[Array, ""]:
    def free_sum(tree: PyTree) -> Array:
        leaves = jax.tree.leaves(keep_clamped(tree, jax.tree.map(jnp.zeros_like, x), clamp))
        return jnp.stack([leaf.sum(dtype=jnp.promote_types(leaf.dtype, jnp.float32)) for leaf in leaves]).sum()

    return free_sum(errors) / jnp.maximum(free_sum(jax.tree.map(jnp.ones_like, x)), 1)
