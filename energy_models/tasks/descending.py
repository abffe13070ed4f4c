"""What the tasks whose model descends share: the default step, and scoring under another descent."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from flax import nnx

from energy_models.core.accelerated import Accelerated
from energy_models.core.backtracking import Backtracking
from energy_models.core.guarded import Guarded
from energy_models.core.lbfgs import LBFGS
from energy_models.errors import InputError
from energy_models.nn import ETBlock, HopfieldAssociation, RelationalAttention, Workspace
from energy_models.nn.abstractor import AbstractorLayer
from energy_models.tasks.parts import PartSettings, TakesParts
from energy_models.training.task import Facts, Fold, Task, task_name

_SEARCHES: dict[str, Any] = {"backtracking": Backtracking, "accelerated": Accelerated, "lbfgs": LBFGS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockSettings(PartSettings):
    """The settings of a model of `ETBlock`s. A subclass has the setting `step`."""

    usual_step: ClassVar[float]
    """The step's size where none is named."""
    if TYPE_CHECKING:
        step: float | None = None

    @property
    def step_size(self) -> float:
        """The size of a step that is not shortened."""
        return self.usual_step if self.step is None else self.step

    @property
    def step_without_search(self) -> float | Guarded:
        """The plain step of the size that was named, or else the usual one, shortened where it would rise."""
        return Guarded(self.usual_step) if self.step is None else self.step


class Descending(TakesParts):
    """A task with a `model.kind` that descends an energy from its input. The kind "et" is made of `ETBlock`s."""

    def descends(self) -> bool:
        """Whether the model has an energy."""
        return self.model.kind == "et"

    def step_rule(self, name: str) -> Any:
        """An `ETBlock`'s step, for "fixed", "backtracking", "accelerated" or "lbfgs"."""
        return self.model.step_size if name == "fixed" else _SEARCHES[name](self.model.step_size)

    def own_step(self) -> Any:
        """An `ETBlock`'s step, as `model.step` and `model.backtracking` set it."""
        return self.step_rule("backtracking") if self.model.backtracking else self.model.step_without_search

    def defaults_until_format_2(self, table: Mapping[str, Any]) -> dict[str, Any]:
        unnamed = isinstance(self.model, BlockSettings) and self.model.step is None
        return super().defaults_until_format_2(table) | ({"model.step": self.model.usual_step} if unnamed else {})

    def of_kind(self, advice: str = "") -> str:
        """The usual condition in `unused_settings`."""
        return f"with model.kind {self.model.kind}" + (f", {advice}" if advice else "")

    def with_descent(self, *, steps: int | None, rule: str | None, restarts: int | None) -> Task:
        if not self.descends():
            raise InputError(
                f"this model ({self.model.kind}) descends no energy, so it cannot honour "
                "--descent-steps, --rule or --restarts."
            )
        if restarts not in (None, 1):
            raise InputError("this model cannot honour --restarts: its start is the only thing that holds its input.")
        if self.model.kind != "et" and rule not in (None, "fixed"):
            raise InputError(f"this model cannot honour --rule {rule}: its read is a fixed step of size 1.")
        return _rescoring(self, steps, None if rule is None or self.model.kind != "et" else self.step_rule(rule))


def _rescoring(task: Task, steps: int | None, step: Any) -> Task:
    """Each model is built as it was trained, so that the stored arrays fit it, and only then changed."""

    class Rescoring(type(task)):  # type: ignore[misc]
        short_name = task_name(task)

        def build(self, facts: Facts, rngs: nnx.Rngs, **inputs: Any) -> nnx.Module:
            model = super().build(facts, rngs, **inputs)
            for _, module in nnx.iter_graph(model):
                _change(module, steps, step)
            return model

        def require_trainable(self, fold: Fold) -> None:
            raise InputError("a task from with_descent only scores stored weights; to train, change its settings")

    return Rescoring(**{field.name: getattr(task, field.name) for field in dataclasses.fields(task)})


def _change(module: Any, steps: int | None, step: Any) -> None:
    if isinstance(module, AbstractorLayer) and isinstance(module.cross, RelationalAttention):
        module.cross.steps = steps or module.cross.steps  # its self-attention is of that class too, and stays
    if isinstance(module, ETBlock | Workspace | HopfieldAssociation):
        module.steps = steps or module.steps
    if isinstance(module, ETBlock) and step is not None:
        module.step = step
