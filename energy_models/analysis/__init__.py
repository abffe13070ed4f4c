"""Questions put to a model."""

from energy_models.analysis._capacity import Recall, basin_curve, capacity_curve

__all__ = ["Recall", "basin_curve", "capacity_curve"]
