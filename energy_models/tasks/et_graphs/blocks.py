"""The settings of a stack of graph blocks, which both tasks share."""

from dataclasses import dataclass
from typing import Any, Literal

from flax import nnx
from jaxtyping import PRNGKeyArray

from energy_models.core.backtracking import Backtracking
from energy_models.core.langevin import Langevin
from energy_models.nn import ETBlock, GraphBlock
from energy_models.nn.et_block import MemoryKind
from energy_models.training.settings import require_range


@dataclass(frozen=True)
class Stack:
    """Blocks in a row."""

    dim: int = 64
    """The width of a node's state."""
    heads: int = 4
    """Attention heads."""
    head_dim: int = 16
    """The width of a head."""
    memories: int = 128
    """Each block's memories; 0 leaves them out."""
    blocks: int = 4
    """Blocks, each with its own energy; or a baseline's layers."""
    steps: int = 1
    """Descent steps in each block."""
    step: float = 1.0
    """The size of a descent step."""
    guarded: bool = True
    """Outside training, shorten any step that would not lower the energy."""
    noise: float = 0.0
    """In training, the deviation σ of noise √step · σ added at each step."""
    mixing: bool = False
    """Learn to mix the heads' scores."""
    memory: MemoryKind = "relu"
    """The memories' energy."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of the blocks' matrix products. Parameters and energies stay in float32."""
    recompute: bool = False
    """Recompute each step in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        require_range(self, "dim heads head_dim blocks steps", 1, prefix="model.")
        require_range(self, "memories noise", 0, prefix="model.")
        require_range(self, "step", 0, above=True, prefix="model.")

    def build_blocks(self, rngs: nnx.Rngs) -> list[GraphBlock]:
        """The blocks, with the step rule for use outside training."""
        sizes = (self.dim, self.heads, self.head_dim, self.memories)
        options: dict[str, Any] = {name: getattr(self, name) for name in ("steps", "memory", "dtype", "recompute")}
        step = Backtracking(self.step, max_step=self.step) if self.guarded else self.step
        return [
            GraphBlock(ETBlock(*sizes, step=step, learn_beta=True, **options, rngs=rngs), mixing=self.mixing)
            for _ in range(self.blocks)
        ]

    def training_options(self, key: PRNGKeyArray) -> dict[str, Any]:
        """What a descent gets in training: the fixed step, with noise if there is any."""
        return {"step": Langevin(self.step, self.noise**2 / 2), "key": key} if self.noise else {"step": self.step}
