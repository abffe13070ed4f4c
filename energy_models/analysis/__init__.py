"""Questions put to a model."""

from energy_models.analysis._barrier import Barrier, barrier
from energy_models.analysis._capacity import Recall, basin_curve, capacity_curve
from energy_models.analysis._census import Census, census
from energy_models.analysis._curvature import Curvature, curvature
from energy_models.analysis._plane import Plane, plane
from energy_models.analysis._sweep import Sweep, sweep

__all__ = [
    "Barrier",
    "Census",
    "Curvature",
    "Plane",
    "Recall",
    "Sweep",
    "barrier",
    "basin_curve",
    "capacity_curve",
    "census",
    "curvature",
    "plane",
    "sweep",
]
