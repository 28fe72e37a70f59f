"""Lightning callbacks, shipped as `fairtorch_avg.callbacks`."""

from .fairness_monitor import FairnessMonitor
from .pareto_front_logger import ParetoFrontLogger

__all__ = ["FairnessMonitor", "ParetoFrontLogger"]
