"""Notions of fairness, each composed of a statistic, a conditioning and a contrast."""

from .base import Criterion, Mix, Notion, Parity
from .conditioning import Buckets, Discrete, Kernel
from .notions import (
    DemographicParity,
    DisparateMistreatment,
    EqualizedOdds,
    EqualOpportunity,
    FalseOmissionParity,
    FalsePositiveParity,
    PredictiveParity,
    Sufficiency,
)

__all__ = [
    "Buckets",
    "Criterion",
    "DemographicParity",
    "Discrete",
    "DisparateMistreatment",
    "EqualOpportunity",
    "EqualizedOdds",
    "FalseOmissionParity",
    "FalsePositiveParity",
    "Kernel",
    "Mix",
    "Notion",
    "Parity",
    "PredictiveParity",
    "Sufficiency",
]
