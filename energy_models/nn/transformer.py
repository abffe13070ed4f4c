"""The ordinary transformer encoder that serves as a baseline."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from energy_models.core.validation import require_count, require_shape
from energy_models.nn.attention import Attention
from energy_models.nn.window import Window


class TransformerLayer(nnx.Module):
    """x ← x + attention(LN(x)), then x ← x + MLP(LN(x)) with a GELU."""

    def __init__(
        self,
        dim: int,
        heads: int,
        head_dim: int,
        hidden: int,
        relative: bool,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention_norm = nnx.LayerNorm(dim, param_dtype=param_dtype, rngs=rngs)
        self.attention = Attention(
            dim, heads, head_dim, relative=relative, dtype=dtype, param_dtype=param_dtype, rngs=rngs
        )
        self.mlp_norm = nnx.LayerNorm(dim, param_dtype=param_dtype, rngs=rngs)
        self.expand = nnx.Linear(dim, hidden, dtype=dtype, param_dtype=param_dtype, rngs=rngs)
        self.contract = nnx.Linear(hidden, dim, dtype=dtype, param_dtype=param_dtype, rngs=rngs)

    def __call__(self, x: Float[Array, "N D"], window: Window | None = None) -> Float[Array, "N D"]:
        x = x + self.attention(self.attention_norm(x), window)
        return x + self.contract(jax.nn.gelu(self.expand(self.mlp_norm(x)), approximate=False))


class Transformer(nnx.Module):
    """A stack of pre-norm layers, as in a ViT, for one example of shape (N, D). It has no energy.

    As with `ETBlock`, calling it gives the raw tokens, and `norm` normalises them for a read-out.

    Args:
        dim: The tokens' width D.
        heads: The number of attention heads H.
        head_dim: Each head's width Y. The default is D // H.
        hidden: The MLP's width M. The default is 4 D.
        depth: The number of layers.
        relative: Let attention see how far apart tokens are, as in `ETBlock`.
        dtype: The type of the matrix products.
        param_dtype: The type of the parameters.
        rngs: For the initial weights.
    """

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        head_dim: int | None = None,
        hidden: int | None = None,
        *,
        depth: int = 12,
        relative: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        require_count("heads", heads, least=1)
        head_dim = max(dim // heads, 1) if head_dim is None else head_dim
        hidden = 4 * dim if hidden is None else hidden
        for name, size in {"dim": dim, "head_dim": head_dim, "hidden": hidden, "depth": depth}.items():
            require_count(name, size, least=1)
        self.dim, self.attention_width, self.hidden, self.param_dtype = (dim, heads * head_dim, hidden, param_dtype)
        self.layers = nnx.List(
            [TransformerLayer(dim, heads, head_dim, hidden, relative, dtype, param_dtype, rngs) for _ in range(depth)]
        )
        self.norm = nnx.LayerNorm(dim, param_dtype=param_dtype, rngs=rngs)

    def __call__(self, x: Float[Array, "N D"], window: Window | None = None) -> Float[Array, "N D"]:
        """The tokens after the last layer. With a `window`, each sees only itself and earlier ones."""
        require_shape("x", x, "N D", D=self.dim)
        for layer in self.layers:
            x = layer(x, window)
        return x

    def flops(self, tokens: int) -> int:
        """The operations in the matrix products: depth · (8NDHY + 4N²HY + 4NDM)."""
        attention = self.attention_width * (8 * self.dim + 4 * tokens)
        return len(self.layers) * tokens * (attention + 4 * self.dim * self.hidden)
