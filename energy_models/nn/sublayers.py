"""The post-norm parts of an Abstractor, and of the encoder and decoder around it."""

from dataclasses import dataclass

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from energy_models.core.validation import require_count
from energy_models.nn.attention import Attention, dropout_layer, small_heads

Mask = Bool[Array, "*#B #N M"] | None


@dataclass(frozen=True)
class Parts:
    """The sizes that a stack's sublayers share."""

    dim: int
    heads: int
    head_dim: int
    hidden: int
    dropout: float
    param_dtype: DTypeLike
    rngs: nnx.Rngs

    def __post_init__(self) -> None:
        for name in ("dim", "heads", "head_dim", "hidden"):
            require_count(name, getattr(self, name), least=1)

    def norm(self) -> nnx.LayerNorm:
        return nnx.LayerNorm(self.dim, epsilon=1e-3, param_dtype=self.param_dtype, rngs=self.rngs)

    def linear(self, inputs: int, outputs: int) -> nnx.Linear:
        start = nnx.initializers.glorot_uniform()
        return nnx.Linear(inputs, outputs, kernel_init=start, param_dtype=self.param_dtype, rngs=self.rngs)

    def embedding(self, count: int) -> nnx.Embed:
        start = nnx.initializers.normal(0.03)
        return nnx.Embed(count, self.dim, embedding_init=start, param_dtype=self.param_dtype, rngs=self.rngs)


class Dropped(nnx.Module):
    """Dropout that costs nothing, and has no state, at a rate of 0."""

    def __init__(self, parts: Parts) -> None:
        self.dropout = dropout_layer(parts.dropout, parts.rngs)

    def __call__(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return x if self.dropout is None else self.dropout(x)


class Attend(nnx.Module):
    """LN(x + attention from x to the context, or to x itself)."""

    def __init__(self, parts: Parts) -> None:
        sizes = (parts.dim, parts.heads, parts.head_dim)
        self.attention = Attention(
            *sizes, dropout=parts.dropout, start=small_heads(*sizes), param_dtype=parts.param_dtype, rngs=parts.rngs
        )
        self.norm = parts.norm()

    def __call__(
        self, x: Float[Array, "*B N D"], context: Float[Array, "*B M D"] | None = None, mask: Mask = None
    ) -> Float[Array, "*B N D"]:
        return self.norm(x + self.attention(x, context, mask=mask))


class FeedForward(nnx.Module):
    """LN(x + relu(x W₁ + b₁) W₂ + b₂)."""

    def __init__(self, parts: Parts) -> None:
        self.expand, self.contract = parts.linear(parts.dim, parts.hidden), parts.linear(parts.hidden, parts.dim)
        self.drop, self.norm = Dropped(parts), parts.norm()

    def __call__(self, x: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        return self.norm(x + self.drop(self.contract(nnx.relu(self.expand(x)))))
