"""The metrics as `torchmetrics` classes. `metrics.functional` has the same options."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from ..criteria import Criterion
from ..criteria.conditioning import Conditioning
from ..inputs import Task
from . import measures
from .divergence import Divergence
from .ledgers import RowLedger, SumLedger
from .measures import Given, Measure, Pair
from .roster import NumGroups


class FairnessMetric(Metric):
    """A measure accumulated over batches, for groups numbered from 0.

    `update` checks shapes only. Bad values make `compute` raise; calling the metric gives NaN for such a batch.
    """

    is_differentiable = False
    full_state_update = False

    def __init__(self, measure: Measure, num_groups: NumGroups, num_classes: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._ledger = (SumLedger if SumLedger.suffices(measure) else RowLedger)(measure, num_groups, num_classes)
        self._in_forward = False
        for name, (empty, reduction) in self._ledger.states.items():
            self.add_state(name, empty.to(self.device, copy=True) if isinstance(empty, Tensor) else [], reduction)
        # MetricCollection merges metrics whose states are equal after one batch, whatever their options.
        digest = hashlib.sha256(repr((measure, num_groups, num_classes)).encode()).digest()
        self.add_state("options", torch.tensor(list(digest[:16])), "max")

    def update(self, preds: Any, target: Any, groups: Any, covariates: Any = None, sample_weight: Any = None) -> None:
        """Add a batch. A metric without `given` ignores `covariates`, so that it can share a collection."""
        batch = self._ledger.read(preds, target, groups, covariates, sample_weight, self.device)
        # Past nn.Module's __setattr__, which would cost more than adding a small batch.
        vars(self).update(self._ledger.add(vars(self), batch))

    def __setattr__(self, name: str, value: Any) -> None:
        # torchmetrics sets these on every update, and the checks of two base classes take a sixth of a small one.
        if name in ("_computed", "_update_count"):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def compute(self) -> Tensor:
        try:
            return self._ledger.finish(vars(self))
        except ValueError:
            if not self._in_forward:
                raise
            return torch.full((), math.nan, dtype=torch.float64, device=self.device)

    def forward(self, preds: Any, target: Any, groups: Any, covariates: Any = None, sample_weight: Any = None) -> Any:
        """Add a batch and return its own value."""
        # torchmetrics sets the state aside meanwhile and loses it on an exception, so any is raised before.
        self._ledger.read(preds, target, groups, covariates, sample_weight, self.device)
        self._in_forward = True
        try:
            return super().forward(preds, target, groups, covariates, sample_weight)
        finally:
            self._in_forward = False

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot one value or several; by default the current one."""
        return self._plot(val, ax)

    @property
    def dtype(self) -> torch.dtype:
        """Also the type of the placeholder that a process without rows sends to the others."""
        return torch.float64

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> nn.Module:
        # Follow a move but never a cast. MPS has no float64, so there the states stay on the CPU.
        device = fn(torch.zeros(1, device=self.device)).device
        return super()._apply(lambda state: state.to("cpu" if device.type == "mps" else device), exclude_state)


class DisparateImpact(FairnessMetric):
    """The mean of `|preds| ** alpha` in group 0 over that in group 1, or in the two groups of `pair`.

    >>> metric = DisparateImpact()
    >>> metric.update(torch.tensor([1, 1]), None, torch.tensor([0, 0]))
    >>> metric.update(torch.tensor([1, 0]), None, torch.tensor([1, 1]))
    >>> metric.compute().item()
    2.0
    """

    def __init__(
        self,
        alpha: float = 1,
        *,
        task: Task | None = None,
        given: Given = None,
        at: Any = None,
        pair: Pair | None = None,
        num_groups: int = 2,
        **kwargs: Any,
    ) -> None:
        super().__init__(measures.impact(alpha, task, given, pair, at), num_groups, None, **kwargs)


class DisparateMistreatmentRate(FairnessMetric):
    """The mean of `|preds - target| ** gamma` in group 0 over that in group 1, or in the two groups of `pair`."""

    def __init__(
        self,
        gamma: float = 1,
        *,
        task: Task | None = None,
        given: Given = None,
        at: Any = None,
        pair: Pair | None = None,
        num_groups: int = 2,
        num_classes: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(measures.mistreatment(gamma, task, given, pair, at), num_groups, num_classes, **kwargs)


class MeanLpFairness(FairnessMetric):
    """One less the mean over rows of `|E[preds | group 0, target] - E[preds | group 1, target]| ** beta`."""

    higher_is_better = True

    def __init__(
        self,
        beta: float = 1,
        *,
        task: Task,
        target_strata: Conditioning | None = None,
        given: Given = None,
        at: Any = None,
        pair: Pair | None = None,
        num_groups: int = 2,
        num_classes: int | None = None,
        **kwargs: Any,
    ) -> None:
        measure = measures.lp_fairness(beta, task, target_strata, given, pair, at)
        super().__init__(measure, num_groups, num_classes, **kwargs)


class FairnessGap(FairnessMetric):
    """The largest difference between two groups under `criterion`; for a mix, that of its worst part."""

    higher_is_better = False

    def __init__(
        self, criterion: Criterion, *, num_groups: NumGroups = 2, num_classes: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(Measure(criterion), num_groups, num_classes, **kwargs)


class FairnessRatio(FairnessMetric):
    """The lowest group mean over the highest. With `favorable_label`, of the rates of that outcome."""

    higher_is_better = True

    def __init__(
        self,
        criterion: Criterion,
        *,
        favorable_label: int | None = None,
        num_groups: NumGroups = 2,
        num_classes: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(measures.Ratio(criterion, favorable_label), num_groups, num_classes, **kwargs)


class DistributionGap(FairnessGap):
    """The largest `"ks"`, `"wasserstein"`, `"mmd"`, `"tv"` or `"kl"` distance between two groups' distributions.

    It takes the options of `DistributionParity`, and `bins`: the number of bins of equal weight, or their inner edges.
    """

    def __init__(
        self, distance: str, *, num_groups: NumGroups = 2, num_classes: int | None = None, **kwargs: Any
    ) -> None:
        options = {field.name: kwargs.pop(field.name) for field in fields(Divergence) if field.name in kwargs}
        super().__init__(Divergence(distance, **options), num_groups=num_groups, num_classes=num_classes, **kwargs)
