"""Energies: pure functions of one example, whose `jax.grad` is the update."""

from energy_models.energies._attention import attention
from energy_models.energies._memory import dense_memory, logsumexp_memory, overlap_memory

__all__ = ["attention", "dense_memory", "logsumexp_memory", "overlap_memory"]
