"""A stack of graph blocks: its settings, and what both tasks do with them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from flax import nnx
from jaxtyping import PRNGKeyArray

from energy_models.core.langevin import Langevin
from energy_models.errors import InputError
from energy_models.nn import ETBlock, GraphBlock
from energy_models.nn.et_block import MemoryKind
from energy_models.tasks import migration
from energy_models.tasks.descending import BlockSettings, Descending
from energy_models.training.settings import require_range
from energy_models.training.unused import unused


@dataclass(frozen=True)
class Stack(BlockSettings):
    """Blocks in a row."""

    usual_step = 1.0

    dim: int = 64
    """The width of a node's state."""
    heads: int = 4
    """Attention heads."""
    head_dim: int = 16
    """The width of a head."""
    memories: int = 128
    """Each block's memories; 0 leaves them out."""
    blocks: int = 4
    """Blocks, each with its own energy."""
    depth: int = 4
    """The layers of a model that is no ET. As an ET's baseline, it takes that one's depth instead."""
    steps: int = 1
    """Descent steps in each block."""
    step: float | None = None
    """The size of a descent step. By default 1.0, and less where the energy would rise."""
    backtracking: bool = True
    """Outside training, search for a shorter step wherever one would not lower the energy."""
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
        super().__post_init__()
        require_range(self, "dim heads head_dim blocks depth steps", 1, prefix="model.")
        require_range(self, "memories noise", 0, prefix="model.")
        require_range(self, "step", 0, above=True, prefix="model.")

    def training_options(self, key: PRNGKeyArray) -> dict[str, Any]:
        """What a descent gets in training: no search, and noise if there is any."""
        return (
            {"step": Langevin(self.step_size, self.noise**2 / 2, samples=False), "key": key}
            if self.noise
            else {"step": self.step_without_search}
        )


class OnGraphs(Descending):
    """A task whose `model` is a `Stack` with a `kind`."""

    def build_blocks(self, rngs: nnx.Rngs) -> list[GraphBlock]:
        """An ET's blocks, with the step rule for use outside training. A baseline has none."""
        model = self.model
        sizes = (model.dim, model.heads, model.head_dim, model.memories)
        options: dict[str, Any] = {name: getattr(model, name) for name in ("steps", "memory", "dtype", "recompute")}
        options |= {"step": self.own_step(), "learn_beta": True}
        return [
            GraphBlock(ETBlock(*sizes, **options | self.block_parts(rngs), rngs=rngs), mixing=model.mixing)
            for _ in range(model.blocks if self.descends() else 0)
        ]

    def step_rule(self, name: str) -> Any:
        if name == "lbfgs":
            raise InputError(
                "this model cannot honour --rule lbfgs: a search may only shorten the step that it was trained with. "
                "Use --rule accelerated."
            )
        rule = super().step_rule(name)  # a search only shortens the step that the model was trained with
        return rule if name == "fixed" else dataclasses.replace(rule, max_step=self.model.step_size)

    def unused_settings(self) -> dict[str, str]:
        found = super().unused_settings()
        if self.descends():
            found |= unused("" if self.model.memories else "memory", "without memories")
            return found | unused("depth", self.of_kind("which has model.blocks and model.steps"))
        found |= unused("blocks steps", self.of_kind("which has model.depth"))
        return found | unused(
            "heads head_dim memories step backtracking noise mixing memory dtype recompute", self.of_kind()
        )

    def migrate_settings(self, table: dict[str, Any]) -> dict[str, Any]:
        migration.rename(migration.model_table(table), guarded="backtracking")
        return super().migrate_settings(table)
