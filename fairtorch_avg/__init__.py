"""Make trained models fair without retraining, by averaging them."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .backbones import Backbone
from .correctors import train_corrector
from .criteria import (
    Buckets,
    Criterion,
    DemographicParity,
    Discrete,
    DisparateMistreatment,
    DistributionParity,
    EqualizedOdds,
    EqualOpportunity,
    FalseOmissionParity,
    FalsePositiveParity,
    Kernel,
    Parity,
    PredictiveParity,
    Sufficiency,
)
from .head import FairAveragingHead

if TYPE_CHECKING:
    from .evidence.audit import audit
    from .fitting.fit import fit_front
    from .fitting.front import ParetoFront
    from .fitting.record import FairnessWarning
    from .fitting.selection import GoalNotReachable
    from .training.datamodule import CalibrationDataModule
    from .training.module import FairAveragingModule

__version__ = "0.2.0"

# Loaded on first use, so that serving a head needs torch alone.
_LAZY = {
    "CalibrationDataModule": ".training.datamodule",
    "FairAveragingModule": ".training.module",
    "FairnessWarning": ".fitting.record",
    "GoalNotReachable": ".fitting.selection",
    "ParetoFront": ".fitting.front",
    "audit": ".evidence.audit",
    "fit_front": ".fitting.fit",
}

__all__ = [
    "Backbone",
    "Buckets",
    "CalibrationDataModule",
    "Criterion",
    "DemographicParity",
    "Discrete",
    "DisparateMistreatment",
    "DistributionParity",
    "EqualOpportunity",
    "EqualizedOdds",
    "FairAveragingHead",
    "FairAveragingModule",
    "FairnessWarning",
    "FalseOmissionParity",
    "FalsePositiveParity",
    "GoalNotReachable",
    "Kernel",
    "ParetoFront",
    "Parity",
    "PredictiveParity",
    "Sufficiency",
    "audit",
    "fit_front",
    "train_corrector",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name], __name__), name)
    if name in ("callbacks", "metrics"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# In a checkout, callbacks/ lies beside the package instead of inside it.
_root = Path(__file__).parents[1]
if not (Path(__file__).parent / "callbacks").is_dir() and (_root / "pyproject.toml").is_file():
    __path__.append(str(_root))
