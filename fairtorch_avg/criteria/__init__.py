"""Notions of fairness, each composed of a statistic, a conditioning and a contrast."""

from .base import Notion, Parity
from .conditioning import Buckets, Discrete, Kernel
from .criterion import Criterion, Mix
from .distribution import DistributionParity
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
    "DistributionParity",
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
