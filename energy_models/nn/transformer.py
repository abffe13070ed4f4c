"""The ordinary transformer encoder: a baseline by itself, and the Associative Transformer with workspaces."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from energy_models.core.validation import require_count
from energy_models.nn.attention import Attention
from energy_models.nn.window import Window
from energy_models.nn.workspace import Broadcast, ImageWorkspace, Workspace


class TransformerLayer(nnx.Module):
    """x ← x + attention(LN(x)), then x ← x + MLP(LN(x)) with a GELU, or x ← x + workspace(LN(MLP(LN(x))))."""

    def __init__(
        self,
        attention: Attention | None,
        workspace: Workspace | ImageWorkspace | None,
        hidden: int,
        linear: Callable[[int, int], nnx.Linear],
        norm: Callable[[], nnx.LayerNorm],
    ) -> None:
        self.attention_norm, self.attention = None if attention is None else norm(), attention
        self.mlp_norm = norm()
        dim = self.mlp_norm.num_features
        self.expand, self.contract = linear(dim, hidden), linear(hidden, dim)
        self.workspace_norm, self.workspace = None if workspace is None else norm(), workspace

    def __call__(self, x: Float[Array, "*B N D"], window: Window | None = None) -> tuple[Array, Broadcast | None]:
        if self.attention is not None and self.attention_norm is not None:
            x = x + self.attention(self.attention_norm(x), window=window)
        update = self.contract(jax.nn.gelu(self.expand(self.mlp_norm(x)), approximate=False))
        if self.workspace is None or self.workspace_norm is None:
            return x + update, None
        broadcast = self.workspace.broadcast(self.workspace_norm(update))
        return x + broadcast.output, broadcast


class Transformer(nnx.Module):
    """A stack of pre-norm layers, as in a ViT, for tokens of shape (..., N, D). It has no energy.

    As with `ETBlock`, calling it gives the raw tokens, and `norm` normalises them for a read-out.

    Args:
        dim: The tokens' width D.
        heads: The number of attention heads H; 0 leaves attention out.
        head_dim: Each head's width Y. The default is D // H.
        hidden: The MLP's width M. The default is 4 D.
        depth: The number of layers.
        relative: Let attention see how far apart tokens are, as in `ETBlock`.
        workspace: Makes each layer's `Workspace`, which gives the Associative Transformer. Its tokens
            compete across the leading axes, so pass it a whole batch and not through `jax.vmap`.
        qkv_bias: Whether queries, keys and values have biases.
        final_norm: Without it, `norm` does nothing.
        eps: The norms' ε.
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
        workspace: Callable[[], Workspace | ImageWorkspace] | None = None,
        qkv_bias: bool = True,
        final_norm: bool = True,
        eps: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        require_count("heads", heads)
        head_dim = max(dim // max(heads, 1), 1) if head_dim is None else head_dim
        hidden = 4 * dim if hidden is None else hidden
        for name, size in {"dim": dim, "head_dim": head_dim, "hidden": hidden, "depth": depth}.items():
            require_count(name, size, least=1)
        self.dim, self.attention_width, self.hidden, self.param_dtype = (dim, heads * head_dim, hidden, param_dtype)
        common: dict[str, Any] = {"param_dtype": param_dtype, "rngs": rngs}
        linear = functools.partial(nnx.Linear, dtype=dtype, **common)
        norm = functools.partial(nnx.LayerNorm, dim, epsilon=eps, **common)

        def layer() -> TransformerLayer:
            options = {"relative": relative, "bias": qkv_bias, "dtype": dtype, **common}
            attention = Attention(dim, heads, head_dim, **options) if heads else None
            return TransformerLayer(attention, None if workspace is None else workspace(), hidden, linear, norm)

        self.layers = nnx.List([layer() for _ in range(depth)])
        self.final_norm = norm() if final_norm else None

    def __call__(self, x: Float[Array, "*B N D"], window: Window | None = None) -> Float[Array, "*B N D"]:
        """The tokens after the last layer. With a `window`, each sees only itself and earlier ones."""
        return self.trace(x, window)[0]

    def trace(self, x: Float[Array, "*B N D"], window: Window | None = None) -> tuple[Array, list[Broadcast]]:
        """The same, and what each workspace did."""
        if x.ndim < 2 or x.shape[-1] != self.dim:
            raise ValueError(f"x must have shape (..., N, D={self.dim}), got {x.shape}")
        broadcasts = []
        for layer in self.layers:
            x, broadcast = layer(x, window)
            broadcasts += [] if broadcast is None else [broadcast]
        return x, broadcasts

    def norm(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        """The final norm."""
        return x if self.final_norm is None else self.final_norm(x)

    def flops(self, tokens: int) -> int:
        """The operations in one example's matrix products: depth · (8NDHY + 4N²HY + 4NDM), and frozen workspaces'."""
        attention = self.attention_width * (8 * self.dim + 4 * tokens)
        workspaces = sum(layer.workspace.flops(tokens) for layer in self.layers if layer.workspace is not None)
        return len(self.layers) * tokens * (attention + 4 * self.dim * self.hidden) + workspaces
