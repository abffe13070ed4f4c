"""Squared distances of all pairs as a matrix product, without the cancellation that a shared offset would cause."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from energy_models.core.precision import widen


@jax.jit  # so that it is one equation of a score's trace, which `kernels.scores` replaces by `expanded_about`
def minus_half_squared_distance(q: Float[Array, " Y"], k: Float[Array, " Y"]) -> Float[Array, ""]:
    """−½‖q − k‖², from the differences."""
    return -jnp.sum(jnp.square(q - k)) / 2


DISTANCE_NAME = "minus_half_squared_distance"


def expanded_about(centre: Float[Array, " Y"], q: Float[Array, " Y"], k: Float[Array, " Y"]) -> Float[Array, ""]:
    """The same from products, whose rounding grows with the squared distance from `centre`."""
    q, k = q - centre, k - centre
    return q @ k - q @ q / 2 - k @ k / 2


def central_key(keys: Float[Array, "M Y"], usable: Bool[Array, " M"] | None) -> Float[Array, " Y"]:
    """Of the origin and the usable keys, the one nearest to those keys' mean. The mean would follow an outlier."""
    keys = widen(jax.lax.stop_gradient(keys))
    usable = jnp.isfinite(keys).all(1) & (True if usable is None else usable)
    keys = jnp.pad(jnp.where(usable[:, None], keys, 0), ((1, 0), (0, 0)))
    mean = keys.sum(0, keepdims=True) / jnp.maximum(usable.sum(dtype=keys.dtype), 1)
    return keys[jnp.argmin(jnp.sum(jnp.square(keys - mean), 1))]
