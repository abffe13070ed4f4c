"""What the energies of a set of tokens share."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from energy_models.core.validation import require_boolean, require_shape


def as_tokens(
    g: Float[ArrayLike, "N D"], valid: Bool[ArrayLike, " N"] | None
) -> tuple[Float[Array, "N D"], Bool[Array, " N"] | None]:
    """Check the shapes, and zero the padding so that not even a NaN in it reaches the result."""
    g = jnp.asarray(g)
    g = g.astype(jnp.result_type(g, 1.0))
    tokens, _ = require_shape("g", g, "N D")
    if valid is None:
        return g, None
    valid = require_boolean("valid", valid)
    require_shape("valid", valid, "N", N=tokens)
    return jnp.where(valid[:, None], g, 0), valid
