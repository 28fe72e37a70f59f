"""Each metric's formula, shared by its function and its class: what to compare, and what to read from that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..criteria import Criterion, DisparateMistreatment, EqualizedOdds, Kernel, Notion, Parity
from ..criteria.conditioning import Conditioning
from ..criteria.contrast import Distances, Means, power
from ..criteria.part import Part
from ..groups import Attribute
from ..inputs import MISSING, Label, Task, list_labels, plain_label, require_choice, require_number
from ..sample import Sample
from .point import closeness
from .roster import NumGroups, Roster

Given = Conditioning | Sequence[Conditioning] | None
Pair = tuple[Label, Label]
NEGATIVE_PREDS = (
    "`preds` has negative values, and disparate impact takes absolute values, so logits of -2 and 2 would look "
    'fair. Pass probabilities or decisions, or task="regression".'
)


@dataclass(frozen=True)
class Measure:
    """One number read from a criterion's comparisons. As it stands, the gap of the worst part."""

    criterion: Criterion

    def __post_init__(self) -> None:
        if not isinstance(self.criterion, Criterion):
            raise TypeError(f"`criterion` must be a criterion such as DemographicParity(); got {self.criterion!r}.")
        object.__setattr__(self, "criterion", self.bind())

    def bind(self) -> Criterion:
        return self.criterion.standalone()

    @property
    def refuses_negatives(self) -> bool:
        return False

    def choose(self, attribute: Attribute) -> Attribute:
        """The groups to compare."""
        return attribute

    def lay_out(self, sample: Sample, attributes: Sequence[Sequence[Attribute]]) -> list[Part]:
        """No parts where the metric is undefined."""
        return self.criterion.parts(sample, attributes)

    def prepare(self, part: Part, roster: Roster | None) -> Part:
        if roster is None or part.notion.grouping != "intersect":
            return part
        return replace(part, included=part.included & roster.required(part.cells.census[..., 0].sum((0, 1)) > 0))

    def finish(self, comparisons: Sequence[Distances]) -> Tensor:
        return torch.stack([comparison.gap() for comparison in comparisons]).amax()

    @torch.no_grad()
    def on_rows(
        self, preds: Any, target: Any, groups: Any, covariates: Any, sample_weight: Any, num_groups: NumGroups | None
    ) -> Tensor:
        outputs, sample = self.criterion.read_sample(preds, target, groups, covariates, sample_weight)
        if self.refuses_negatives and (outputs < 0).any():
            raise ValueError(NEGATIVE_PREDS)
        roster = None if num_groups is None else Roster.declare(num_groups, self.criterion)
        groupings = [notion.grouping for _, notion in self.criterion.terms]
        if roster is None:
            attributes = [sample.attributes(grouping) for grouping in groupings]
        else:
            codes, strays = roster.encode([column.to(sample.device) for column in roster.columns(groups, sample.size)])
            if strays:
                raise ValueError(roster.describe_strays(int(strays)))
            attributes = [roster.attributes(codes, grouping) for grouping in groupings]
        chosen = [[self.choose(attribute) for attribute in found] for found in attributes]
        parts = self.lay_out(sample, chosen) if sample.total > 0 else []
        if not parts or not all(part.has_pairs for part in parts):
            return torch.full((), math.nan, dtype=torch.float64, device=sample.device)
        return self.finish([self.prepare(part, roster).compare(outputs.double()) for part in parts])


@dataclass(frozen=True)
class Ratio(Measure):
    favorable_label: int | None = None

    def bind(self) -> Criterion:
        for _, notion in self.criterion.terms:
            if not notion.has_ratio:
                raise ValueError(f"{type(notion).__name__} has no ratio. Measure its gap instead.")
        if self.favorable_label is not None and self.criterion.stated_task() == "regression":
            raise ValueError('`favorable_label` is a class, but the criterion has task="regression". Leave it out.')
        return self.criterion.standalone(self.favorable_label)

    def prepare(self, part: Part, roster: Roster | None) -> Part:
        require_choice("favorable_label", self.favorable_label, (None, *range(max(part.sample.width, 2))))
        label = None if self.favorable_label is None else int(self.favorable_label)
        return replace(super().prepare(part, roster), favorable_label=label)

    def finish(self, comparisons: Sequence[Distances]) -> Tensor:
        return torch.stack([comparison.ratio() for comparison in comparisons]).amin()


@dataclass(frozen=True)
class PairMeasure(Measure):
    """A measure on the rows of two groups, in total or `at` one value of the covariates."""

    pair: Pair | None = None
    at: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pair is not None:
            pair = plain_label(self.pair)
            if not isinstance(pair, tuple) or len(pair) != 2 or pair[0] == pair[1]:
                raise ValueError(f"`pair` must name two different groups, such as (0, 2); got {self.pair!r}.")
            object.__setattr__(self, "pair", pair)
        if self.at is not None:
            if self.notion.given is None:
                raise ValueError("`at` is a value of the covariates, so it needs `given`. Pass both or neither.")
            point = plain_label(self.at.tolist() if hasattr(self.at, "tolist") else self.at)
            object.__setattr__(self, "at", point if isinstance(point, tuple) else (point,))

    @property
    def notion(self) -> Notion:
        return self.criterion.terms[0][1]

    def choose(self, attribute: Attribute) -> Attribute:
        pair, labels = self.pair or (0, 1), attribute.labels
        if labels == pair:
            return attribute
        if self.pair is None and not set(labels) <= {0, 1}:
            raise ValueError(
                f"This metric compares group 0 with group 1, but the groups are {list_labels(labels)}. "
                "Name two of them with `pair=(first, second)`."
            )
        if len(labels) > 1 and not set(pair) <= set(labels):
            raise ValueError(f"`pair` is {pair}, but the groups are {list_labels(labels)}. Name two of those.")
        codes = torch.full_like(attribute.codes, MISSING)
        for position, label in enumerate(pair):
            if label in labels:
                codes.masked_fill_(attribute.codes == labels.index(label), position)
        return Attribute(attribute.name, pair, codes, False)

    def lay_out(self, sample: Sample, attributes: Sequence[Sequence[Attribute]]) -> list[Part]:
        attribute, notion = attributes[0][0], self.notion
        if not attribute.complete:
            sample = _reweighted(sample, (attribute.codes[:, 0] != MISSING).double())
        if self.at is not None and sample.total > 0:
            rows_per_weight = sample.rows_per_weight
            sample = replace(_reweighted(sample, closeness(notion, sample, self.at)), covariates={})
            # As in total, a window that holds under 2.5 rows of a group says nothing.
            mass = sample.mean(attribute.indicators().T.double()) * sample.total * rows_per_weight
            if any(isinstance(conditioning, Kernel) for conditioning in notion.conditionings) and mass.min() <= 2.5:
                return []
            notion = replace(notion, given=None)
        return notion.parts(sample, attributes) if sample.total > 0 else []


def _reweighted(sample: Sample, factor: Tensor) -> Sample:
    return replace(sample, weight=factor if sample.weight is None else sample.weight * factor)


@dataclass(frozen=True)
class Quotient(PairMeasure):
    """The first group's mean over the second's, averaged over strata."""

    @property
    def refuses_negatives(self) -> bool:
        return isinstance(self.notion, Magnitude) and self.notion.task != "regression"

    def finish(self, comparisons: Sequence[Distances]) -> Tensor:
        (comparison,) = comparisons
        assert isinstance(comparison, Means)
        weights = comparison.scope.penalty_weights
        quotients = comparison.means[..., :1, :] / comparison.means[..., 1:, :]
        return torch.where(comparison.scope.defined, torch.where(weights > 0, weights * quotients, 0).sum(), math.nan)


@dataclass(frozen=True)
class Complement(PairMeasure):
    """One less the penalty."""

    def finish(self, comparisons: Sequence[Distances]) -> Tensor:
        (comparison,) = comparisons
        return torch.where(comparison.scope.defined, 1 - comparison.penalty(), math.nan)


@dataclass(frozen=True, kw_only=True)
class Magnitude(Parity):
    """The statistic of disparate impact."""

    alpha: float = 1

    tasks: ClassVar[tuple[str, ...]] = ("binary", "regression")

    @property
    def reads_target(self) -> bool:
        return False

    def statistic(self, preds: Tensor, target: Tensor) -> Tensor:
        if preds.shape[-1] > 1:
            raise ValueError(
                f"`preds` must have shape (n,) or (n, 1) for disparate impact; got {tuple(preds.shape)}. "
                "Pass one class's column."
            )
        return power(preds, self.alpha)


def _without_debiasing(given: Given) -> Given:
    """A slope correction can take a local mean to zero or below, where a quotient means nothing."""
    if isinstance(given, list | tuple):
        return [replace(each, debias=False) if isinstance(each, Kernel) else each for each in given]
    return replace(given, debias=False) if isinstance(given, Kernel) else given


def impact(alpha: float, task: Task | None, given: Given, pair: Pair | None, at: Any) -> Measure:
    require_number("alpha", alpha, 0, math.inf)
    require_choice("task", task, (None, *Magnitude.tasks))
    return Quotient(Magnitude(alpha=alpha, task=task, given=_without_debiasing(given)), pair, at)


def mistreatment(gamma: float, task: Task | None, given: Given, pair: Pair | None, at: Any) -> Measure:
    require_number("gamma", gamma, 0, math.inf)
    return Quotient(DisparateMistreatment(a=gamma, task=task, given=_without_debiasing(given)), pair, at)


def lp_fairness(
    beta: float, task: Task, target_strata: Conditioning | None, given: Given, pair: Pair | None, at: Any
) -> Measure:
    require_number("beta", beta, 0, math.inf)
    return Complement(EqualizedOdds(a=beta, task=task, target_strata=target_strata or Kernel(), given=given), pair, at)
