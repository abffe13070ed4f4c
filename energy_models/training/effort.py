"""When XLA need not optimise a program for a CPU, because that would take longer than all of its calls."""

from typing import Any

import jax

from energy_models.training.models import Models

_FEW_PARAMETERS = 10**6
_FEW_STEPS = 50
_LITTLE_WORK = 2 * 10**7  # parameters × examples


def options_for_one_call(parameters: int) -> dict[str, Any] | None:
    """The `compiler_options` of a program that runs once, for a model of this size."""
    return _without_optimising() if parameters <= _FEW_PARAMETERS else None


def options_for_run(models: Models) -> dict[str, Any] | None:
    """Those of a run's step and scoring. The settings alone decide, so that it resumes and is scored again alike."""
    task = models.task
    work = models.parameters * models.folds * task.batch_size * task.steps
    return _without_optimising() if task.steps <= _FEW_STEPS and work <= _LITTLE_WORK else None


def _without_optimising() -> dict[str, Any] | None:
    if jax.default_backend() != "cpu":
        return None
    options: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    # XLA refuses an option that it does not know.
    return options | ({"xla_cpu_use_fusion_emitters": False} if jax.__version__.startswith("0.10.") else {})
