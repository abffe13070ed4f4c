"""Three example kernels for `pairwise`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from energy_models.core.precision import of_one_type
from energy_models.kernels.centring import minus_half_squared_distance


def sigmoid_score(q: Float[Array, " Y"], k: Float[Array, " Y"], bias: Float[ArrayLike, ""] = 0.0) -> Float[Array, ""]:
    """−softplus(q·k + bias), to be summed. Its update weighs each key by a sigmoid, so keys do not compete.

    With a bias near −log M, a query's weights on M keys start with a sum near 1.
    """
    return -jax.nn.softplus(q @ k + bias)


def distance_score(q: Float[Array, " Y"], k: Float[Array, " Y"]) -> Float[Array, ""]:
    """−½‖q − k‖², for "logsumexp": a Gaussian kernel. Its update moves a query towards the mean of the near keys.

    Inside any score that `pairwise` or a `KernelAttention` is given, it runs as a matrix product about a central key,
    so an offset that queries and keys share costs no precision.
    """
    return minus_half_squared_distance(*of_one_type(q, k))


def student_score(q: Float[Array, " Y"], k: Float[Array, " Y"]) -> Float[Array, ""]:
    """−(Y/2) log(1 + ‖q − k‖²/Y), for "logsumexp": Student's t kernel, a Gaussian nearby with heavier tails."""
    return -len(q) / 2 * jnp.log1p(-2 / len(q) * distance_score(q, k))
