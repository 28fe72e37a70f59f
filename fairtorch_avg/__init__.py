"""Make trained models fair without retraining, by averaging them."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .criteria import (
    Buckets,
    Criterion,
    DemographicParity,
    Discrete,
    DisparateMistreatment,
    EqualizedOdds,
    EqualOpportunity,
    FalseOmissionParity,
    FalsePositiveParity,
    Kernel,
    Parity,
    PredictiveParity,
    Sufficiency,
)

__version__ = "0.1.0"
