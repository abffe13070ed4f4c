"""Figures, from results and arrays."""

from energy_models.plot._curves import energy, terms, training
from energy_models.plot._images import image_grid
from energy_models.plot._recall import recall

__all__ = ["energy", "image_grid", "recall", "terms", "training"]
