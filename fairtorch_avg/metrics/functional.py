"""The metrics as functions of all rows at once. Each returns a float64 scalar, NaN where it is undefined.

Predictions are taken as given. Groups may be any labels; `num_groups` declares that they are the integers from 0,
and then a group without rows gives NaN.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..criteria import Criterion
from ..criteria.conditioning import Conditioning
from ..inputs import Task
from . import measures
from .divergence import Divergence
from .measures import Given, Pair
from .roster import NumGroups

__all__ = [
    "disparate_impact",
    "disparate_mistreatment_rate",
    "distribution_gap",
    "fairness_gap",
    "fairness_ratio",
    "mean_lp_fairness",
]


def disparate_impact(
    preds: Any,
    target: Any,
    groups: Any,
    covariates: Any = None,
    sample_weight: Any = None,
    *,
    alpha: float = 1,
    task: Task | None = None,
    given: Given = None,
    at: Any = None,
    pair: Pair | None = None,
    num_groups: int | None = None,
) -> Tensor:
    """The mean of `|preds| ** alpha` in group 0 over that in group 1. `target` may be None.

    >>> disparate_impact([1, 1, 1, 0], None, [0, 0, 1, 1]).item()
    2.0
    """
    measure = measures.impact(alpha, task, given, pair, at)
    return measure.on_rows(preds, target, groups, covariates, sample_weight, num_groups)


def disparate_mistreatment_rate(
    preds: Any,
    target: Any,
    groups: Any,
    covariates: Any = None,
    sample_weight: Any = None,
    *,
    gamma: float = 1,
    task: Task | None = None,
    given: Given = None,
    at: Any = None,
    pair: Pair | None = None,
    num_groups: int | None = None,
) -> Tensor:
    """The mean of `|preds - target| ** gamma` in group 0 over that in group 1."""
    measure = measures.mistreatment(gamma, task, given, pair, at)
    return measure.on_rows(preds, target, groups, covariates, sample_weight, num_groups)


def mean_lp_fairness(
    preds: Any,
    target: Any,
    groups: Any,
    covariates: Any = None,
    sample_weight: Any = None,
    *,
    beta: float = 1,
    task: Task,
    target_strata: Conditioning | None = None,
    given: Given = None,
    at: Any = None,
    pair: Pair | None = None,
    num_groups: int | None = None,
) -> Tensor:
    """One less the mean over rows of `|E[preds | group 0, target] - E[preds | group 1, target]| ** beta`."""
    measure = measures.lp_fairness(beta, task, target_strata, given, pair, at)
    return measure.on_rows(preds, target, groups, covariates, sample_weight, num_groups)


def fairness_gap(
    preds: Any,
    target: Any,
    groups: Any,
    covariates: Any = None,
    sample_weight: Any = None,
    *,
    criterion: Criterion,
    num_groups: NumGroups | None = None,
) -> Tensor:
    """The largest difference between two groups under `criterion`; for a mix, that of its worst part."""
    return measures.Measure(criterion).on_rows(preds, target, groups, covariates, sample_weight, num_groups)


def fairness_ratio(
    preds: Any,
    target: Any,
    groups: Any,
    covariates: Any = None,
    sample_weight: Any = None,
    *,
    criterion: Criterion,
    favorable_label: int | None = None,
    num_groups: NumGroups | None = None,
) -> Tensor:
    """The lowest group mean over the highest. With `favorable_label`, of the rates of that outcome."""
    measure = measures.Ratio(criterion, favorable_label)
    return measure.on_rows(preds, target, groups, covariates, sample_weight, num_groups)


def distribution_gap(
    preds: Any,
    target: Any,
    groups: Any,
    covariates: Any = None,
    sample_weight: Any = None,
    *,
    distance: str,
    num_groups: NumGroups | None = None,
    **options: Any,
) -> Tensor:
    """The largest `"ks"`, `"wasserstein"`, `"mmd"`, `"tv"` or `"kl"` distance between two groups' distributions.

    `options` are those of `DistributionParity`, and `bins`: the number of bins of equal weight, or their inner edges.
    """
    criterion = Divergence(distance, **options)
    return fairness_gap(preds, target, groups, covariates, sample_weight, criterion=criterion, num_groups=num_groups)
