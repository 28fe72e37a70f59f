"""Fairness metrics: `torchmetrics` classes here, and their function forms in `functional`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import functional

if TYPE_CHECKING:
    from .classes import (
        DisparateImpact,
        DisparateMistreatmentRate,
        DistributionGap,
        FairnessGap,
        FairnessRatio,
        MeanLpFairness,
    )

__all__ = [
    "DisparateImpact",
    "DisparateMistreatmentRate",
    "DistributionGap",
    "FairnessGap",
    "FairnessRatio",
    "MeanLpFairness",
    "functional",
]


def __getattr__(name: str) -> Any:
    # The classes load on first use, so that the functions need no torchmetrics.
    if name in __all__:
        return getattr(import_module(".classes", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
