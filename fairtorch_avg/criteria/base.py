"""The classes that notions of fairness derive from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..groups import GROUPINGS, Attribute, Grouping
from ..inputs import TASKS, Task, require_choice
from ..sample import Sample
from . import quadratic
from .cells import Cells, divide
from .conditioning import Conditioning, Kernel, Levels, Positions
from .contrast import Distances, Means, Scope
from .criterion import Criterion
from .noise import debiased_penalty, noisy_means
from .part import Part
from .placement import place

Statistic = Tensor | tuple[Tensor, Tensor]
MAX_COMPARISONS = 20_000_000


@dataclass(frozen=True, kw_only=True)
class Notion(Criterion):
    """Something that should be the same for all groups within each stratum.

    Args:
        given: How to condition on `covariates`: one conditioning for all columns, or a list with one each.
        grouping: How to read several group columns.
        task: Supplied by a head. On its own, a notion that reads the target requires it.
        unbiased: As a loss, subtract the sampling variance that inflates a squared difference.
    """

    given: Conditioning | Sequence[Conditioning] | None = None
    grouping: Grouping | None = None
    task: Task | None = None
    unbiased: bool = True

    tasks: ClassVar[tuple[str, ...]] = TASKS
    conditions_on_target: ClassVar[bool] = False
    constant_is_fair: ClassVar[bool] = False
    is_prediction: ClassVar[bool] = False  # the statistic is the prediction itself, so linear in the weights
    has_ratio: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_choice("grouping", self.grouping, (None, *GROUPINGS))
        require_choice("task", self.task, (None, *TASKS))
        if self.task not in (None, *self.tasks):
            raise ValueError(
                f"{type(self).__name__} is not defined for task={self.task!r}, only for "
                f"{' and '.join(self.tasks)}. Choose another criterion."
            )
        if isinstance(self.given, list):
            object.__setattr__(self, "given", tuple(self.given))
        if not all(isinstance(conditioning, Conditioning) for conditioning in self.conditionings):
            raise TypeError(
                f"`given` must be Discrete(), Buckets(...), Kernel() or a list of them; got {self.given!r}."
            )

    @property
    def terms(self) -> tuple[tuple[float, Notion], ...]:
        return ((1.0, self),)

    @property
    def conditionings(self) -> tuple[Conditioning, ...]:
        if self.given is None:
            return ()
        return tuple(self.given) if isinstance(self.given, Sequence) else (self.given,)

    @property
    def needs_task(self) -> bool:
        return self.conditions_on_target

    @property
    def reads_target(self) -> bool:
        return self.conditions_on_target or not self.is_prediction

    @property
    def exponent(self) -> float:
        """The power of the difference between groups in the penalty."""
        return 2

    @property
    def labels(self) -> tuple[int, ...] | None:
        """The class labels within which groups are compared, if not all."""
        return None

    @property
    def target_conditioning(self) -> Conditioning | None:
        """How a continuous target is held fixed, if it is."""
        return Kernel() if self.conditions_on_target and self.task == "regression" else None

    def for_head(self, task: Task, output: str | None = None, favorable_label: int | None = None) -> Self:
        if self.task not in (None, task):
            raise ValueError(f"{type(self).__name__} has task={self.task!r} but the head has task={task!r}. Use one.")
        return self if self.task == task else replace(self, task=task)

    def covariate_columns(self, sample: Sample) -> list[tuple[Conditioning, Any, str]]:
        """Each column of the covariates with its conditioning and its name in messages."""
        if self.given is None:
            return []
        each = self.conditionings * (1 if isinstance(self.given, Sequence) else len(sample.covariates))
        if not sample.covariates or len(each) != len(sample.covariates):
            raise ValueError(
                f"`given` has {len(self.conditionings)} conditioning(s) but `covariates` has "
                f"{len(sample.covariates)} column(s). Pass `covariates` with one column for each."
            )
        return [
            (conditioning, column, "covariates" if len(each) == 1 else f"covariates[{name!r}]")
            for conditioning, (name, column) in zip(each, sample.covariates.items(), strict=True)
        ]

    def lay_out(self, sample: Sample) -> tuple[Levels | None, list[Levels | Positions]]:
        """The rows' class labels, if those are held fixed, and their place along every other conditioning."""
        columns = self.covariate_columns(sample)
        label = None
        if self.target_conditioning is not None:
            columns.append((self.target_conditioning, sample.require_target(), "target"))
        elif self.conditions_on_target:
            label = Levels(sample.require_target().long(), max(sample.width, 2))
        dimensions = sum(isinstance(conditioning, Kernel) for conditioning, _, _ in columns)
        return label, [conditioning.lay_out(column, name, sample, dimensions) for conditioning, column, name in columns]

    def part(
        self,
        name: str,
        coefficient: float,
        sample: Sample,
        attribute: Attribute,
        label: Levels | None,
        axes: Sequence[Levels | Positions],
    ) -> Part:
        placement = place(sample, attribute, label, axes)
        labels, strata, groups = placement.shape
        if labels * strata * math.comb(groups, 2) * sample.width > MAX_COMPARISONS:
            raise ValueError(
                f"{name} would compare {groups} groups in {labels * strata:,} strata for {sample.width} output(s): "
                f"over the limit of {MAX_COMPARISONS:,} comparisons. Use fewer groups or coarser `Buckets`."
            )
        covered = torch.ones(labels, groups, dtype=torch.bool, device=sample.device)
        if self.labels is not None:
            require_choice("label", max(self.labels), range(labels))
            covered[[other for other in range(labels) if other not in self.labels]] = False
        return Part(
            name, coefficient, self, sample, attribute, label, Cells(placement, sample.rows_per_weight), covered
        )

    def compare(self, part: Part, outputs: Tensor) -> Distances:
        """Compare the groups on `(..., n, width)` outputs."""
        raise NotImplementedError

    def loss(self, part: Part, outputs: Tensor) -> Tensor:
        return self.compare(part, outputs).penalty()


@dataclass(frozen=True, kw_only=True)
class Parity(Notion):
    """The mean of a per-row statistic is equal across groups. Subclass it and write `statistic`."""

    def statistic(self, preds: Tensor, target: Tensor) -> Statistic:
        """Each row's value, or its numerator and denominator.

        `preds` is `(..., n, width)` and `target` is `(n, width)`, one-hot for a multiclass task; otherwise
        `width` is 1. Return `(..., n, K)`: each of the `K` columns is compared by itself.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `statistic(self, preds, target)`.")

    @property
    def pools_columns(self) -> bool:
        """Whether the columns are strata, to be averaged by the weight of their denominators."""
        return False

    def terms_of(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """The statistic as a numerator and an optional denominator, both `(..., n, K)`."""
        value = self.statistic(preds, target)
        terms = value if isinstance(value, tuple) else (value,)
        if any(term.ndim < 2 or term.shape[-2] != preds.shape[-2] for term in terms):
            raise ValueError(
                f"{type(self).__name__}.statistic must return shape (..., n, K) with n = {preds.shape[-2]}; got "
                f"{[tuple(term.shape) for term in terms]}. Keep the last axis, for example with `keepdim=True`."
            )
        if any(term.shape != preds.shape for term in terms):
            terms = torch.broadcast_tensors(*terms, preds[..., :1])[:-1]
        return terms[0].to(preds.dtype), terms[1].to(preds.dtype) if len(terms) > 1 else None

    def row_terms(self, part: Part, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.sample_terms(part.sample, outputs)

    def sample_terms(self, sample: Sample, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.is_prediction:
            return outputs, None
        # A statistic that does not read the target must work without one, so it gets a stand-in.
        return self.terms_of(outputs, sample.outcomes() if self.reads_target else outputs)

    def compare(self, part: Part, outputs: Tensor) -> Means:
        numerator, denominator = self.row_terms(part, outputs)
        return self.compare_sums(
            part, part.cells.sums(numerator), None if denominator is None else part.cells.sums(denominator)
        )

    def compare_sums(self, part: Part, numerator: Tensor, denominator: Tensor | None = None) -> Means:
        """Compare the groups given the cells' local sums."""
        favorable = part.favorable_label if self.is_prediction else None
        if denominator is None:
            return Means(divide(numerator, part.cells.mass), part.scope, self.exponent, favorable)
        means, share = divide(numerator, denominator), part.cells.share[..., None]
        support = part.cells.support(denominator.detach())
        if self.pools_columns:
            columns = denominator.sum(-2)
            share = (share * divide(columns, columns.sum(-1, keepdim=True))).flatten(-2)[..., None]
            means, support = (t.transpose(-1, -2).flatten(-3, -2)[..., None] for t in (means, support))
        return Means(means, Scope(support, share, part.included), self.exponent)

    def loss(self, part: Part, outputs: Tensor) -> Tensor:
        """Where the statistic is the prediction, `outputs` need not be float64."""
        if self.exponent == 2 and not self.pools_columns:
            numerator, denominator = self.row_terms(part, outputs)
            if denominator is None and numerator.ndim == 2 and quadratic.applies(part):
                return quadratic.squared_penalty(part, numerator)
            if self.unbiased:
                return debiased_penalty(part, numerator.double(), denominator)
        return super().loss(part, outputs.double())

    def noise_floor(self, part: Part, outputs: Tensor) -> Tensor:
        """The gap to expect from sampling alone, were the groups alike within each stratum, for each head."""
        numerator, denominator = self.row_terms(part, outputs)
        means, mass = noisy_means(part.cells, numerator, denominator)
        return self.compare_sums(part, means * mass, None if denominator is None else mass).gap().mean(0)
