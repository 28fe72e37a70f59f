"""What is to be fitted, and the checked problem that it makes of given rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..criteria import Criterion, DisparateMistreatment, Parity
from ..criteria.config import from_config, to_config
from ..criteria.contrast import MOST_ROWS
from ..criteria.part import Part
from ..group_coding import GroupCoding
from ..groups import Attribute
from ..head_state import Layout
from ..inputs import Label, for_autograd, list_labels, match_columns, plain_label, require_aligned
from ..member_inputs import check_member_inputs
from ..members import Members
from ..options import FitOptions, Goal, HeadOptions
from ..predictions import raw_outputs, read_corrector, read_preds
from ..sample import Sample
from ..solvers.problem import Problem
from ..solvers.quantiles import lay_ramps, ramps_suit

MAX_MEMBERS = 6000


@dataclass(frozen=True)
class Data:
    """Rows as a fit takes them. `preds` is `(n, backbones, width)`, after any sigmoid or softmax."""

    preds: Tensor
    target: Any
    groups: Any
    covariates: Any = None
    sample_weight: Any = None
    correctors: Tensor | None = None

    @classmethod
    def read(cls, layout: Layout, preds: Any, correctors: Any = None, **columns: Any) -> Data:
        """From raw predictions in hand."""
        require_aligned(preds=preds, correctors=correctors, **columns)
        raw = raw_outputs(preds, layout.members.backbones if layout.named else None)
        if correctors is not None:
            correctors = read_corrector(correctors, names=layout.columns.correctors).detach()
        return cls(read_preds(raw, layout.options, layout.logits).detach(), correctors=correctors, **columns)

    def matched(self, layout: Layout, remedy: str = "Pass those.") -> Data:
        """With the columns of `groups` and `covariates` named and ordered as in the fit."""
        tables = {
            name: match_columns(getattr(self, name), name, fitted, remedy)
            for name in ("groups", "covariates")
            if (fitted := getattr(layout.columns, name)) and getattr(self, name) is not None
        }
        return replace(
            self, groups=tables.get("groups", self.groups), covariates=tables.get("covariates", self.covariates)
        )


def bind_criterion(criterion: Criterion, head: HeadOptions, options: FitOptions) -> Criterion:
    """The criterion as this head will use it. Combinations that make no sense are refused by name."""
    if not isinstance(criterion, Criterion):
        raise TypeError(f"`criterion` must be a criterion such as `DemographicParity()`; got {criterion!r}.")
    options.require_suits(head)
    criterion = criterion.for_head(head.task, head.output, options.favorable_label)
    for _, notion in criterion.terms:
        name = type(notion).__name__
        if head.group_aware and isinstance(notion, DisparateMistreatment):
            raise ValueError(
                f"{name} with group_aware=True can only equalise errors by making the better-served group's "
                "predictions worse. Use group_aware=False, or EqualizedOdds."
            )
        if head.output == "decision" and (not isinstance(notion, Parity) or notion.pools_columns):
            raise ValueError(
                f'{name} as given compares continuous predictions, so it does not suit output="decision". '
                "For decisions use DemographicParity, EqualizedOdds or Sufficiency without `knots`."
            )
    return criterion


def require_goal_suits(goal: Goal, head: HeadOptions, options: FitOptions, criterion: Criterion) -> None:
    if goal.kind != "min_ratio":
        return
    for _, notion in criterion.terms:
        if not notion.has_ratio or (notion.is_prediction and head.task != "regression" and head.output == "score"):
            raise ValueError(
                f"`min_ratio` needs a statistic that cannot be negative, but {type(notion).__name__} on "
                f"output={head.output!r} can be. Use `max_gap`."
            )
        if notion.is_prediction and head.task != "regression" and options.favorable_label is None:
            raise ValueError(
                "`min_ratio` compares rates of the good outcome, so the fit needs `favorable_label`: 1 if a "
                "decision of 1 is good for a person, 0 if it is bad."
            )


def require_distinct_members(members: Members) -> None:
    if len(set(members.names)) < len(members.names):
        raise ValueError(f"Members need distinct names; got {list_labels(members.names, 30)}. Rename the models.")


def require_distinct_names(part: Part) -> None:
    """Figures are reported by name, so groups such as 1 and "1" would be shown with each other's."""
    named: dict[str, Label] = {}
    for group, label in enumerate(part.attribute.labels):
        if (other := named.setdefault(part.cell_name(0, group), label)) != label:
            raise ValueError(
                f"`groups` has the labels {other!r} and {label!r}, here or in the fit, which differ but read the same. "
                "Give the column one type throughout, or rename one of them."
            )


@dataclass(frozen=True)
class Coverage:
    """The groups that one part met in the calibration rows, and the (label, group) cells left out of the goal."""

    labels: tuple[Label, ...]
    excluded: tuple[tuple[int, Label], ...]


@dataclass(frozen=True)
class Recipe:
    """A fit without its rows. `coverage` is empty, and the layout lacks what rows decide, until `calibrate`."""

    layout: Layout
    options: FitOptions
    criterion: Criterion
    coverage: tuple[Coverage, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {
            "layout": self.layout.to_dict(),
            "options": asdict(self.options),
            "criterion": to_config(self.criterion),
            "coverage": [[entry.labels, entry.excluded] for entry in self.coverage],
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Recipe:
        coverage = tuple(Coverage(*(tuple(map(plain_label, field)) for field in entry)) for entry in data["coverage"])  # type: ignore[arg-type]
        return cls(
            Layout.from_dict(data["layout"]), FitOptions(**data["options"]), from_config(data["criterion"]), coverage
        )

    def sample(self, data: Data) -> Sample:
        sample = Sample.read(
            data.preds,
            data.target,
            data.groups,
            data.covariates,
            data.sample_weight,
            task=self.layout.options.task,
            allow_missing=self.options.missing_groups == "ignore",
        )
        sample.require_target()
        if not sample.total > 0:
            raise ValueError("There are no rows, or `sample_weight` is zero for all. Pass rows that have weight.")
        return sample

    def calibrate(self, data: Data) -> tuple[Recipe, Problem]:
        """Lay out the members for these rows, and check that the criterion can be measured on them."""
        sample = self.sample(data)
        layout = self.laid_out(sample)
        # The solvers differentiate float64 values, to which any others are converted, and so copied, anyway.
        preds, correctors = (
            for_autograd(values) if values is not None and values.dtype == torch.float64 else values
            for values in (data.preds, data.correctors)
        )
        assert preds is not None
        inputs = check_member_inputs(layout, preds, correctors, data.groups)
        recipe, parts = replace(self, layout=layout).covering(self.criterion.parts(sample))
        problem = Problem(layout, self.options, self.criterion, sample, parts, inputs)
        if not ramps_suit(problem):
            return recipe, problem
        with torch.no_grad():
            layout = replace(layout, members=replace(layout.members, ramps=lay_ramps(problem)))
        require_distinct_members(layout.members)
        return replace(recipe, layout=layout), Problem(layout, self.options, self.criterion, sample, parts, inputs)

    def laid_out(self, sample: Sample) -> Layout:
        members = replace(self.layout.members, ramps=None)
        if self.layout.options.task == "regression":
            target = sample.require_target().double()
            mean = float(sample.mean(target))
            members = members.around(mean, math.sqrt(sample.mean((target - mean).square_())))
        return self.with_groups(members, sample, sample.attributes(self.criterion.terms[0][1].grouping))

    def with_groups(self, members: Members, sample: Sample, attributes: Sequence[Attribute]) -> Layout:
        """The layout of these members and, for a group-aware head, those of the first term's `attributes`."""
        coding = None
        if self.layout.options.group_aware:
            grouping = self.criterion.terms[0][1].grouping
            coding = GroupCoding.of(list(sample.groups), attributes, grouping, sample.allow_missing)
            members = replace(members, groups=coding.names)
        if len(members.names) > MAX_MEMBERS:
            raise ValueError(
                f"The head would have {len(members.names):,} members; the limit is {MAX_MEMBERS:,}. Check that `preds` "
                "is (rows, backbones), or use fewer backbones, groups or corrector columns."
            )
        require_distinct_members(members)
        columns = replace(self.layout.columns, groups=tuple(sample.groups), covariates=tuple(sample.covariates))
        return replace(self.layout, members=members, coding=coding, columns=columns)

    def covering(self, parts: Sequence[Part]) -> tuple[Recipe, list[Part]]:
        """Decide which cells the goal covers."""
        covered = [self._cover(part) for part in parts]
        coverage = tuple(
            Coverage(p.attribute.labels, tuple((y, p.attribute.labels[g]) for y, g in (~p.included).nonzero().tolist()))
            for p in covered
        )
        return replace(self, coverage=coverage), covered

    def _cover(self, part: Part) -> Part:
        require_distinct_names(part)
        labels = part.attribute.labels
        if len(labels) < 2:
            raise ValueError(
                f"`groups` has only {'the group ' + repr(labels[0]) if labels else 'missing values'} for {part.name}, "
                "so there is nothing to compare. Pass calibration rows of two or more groups."
            )
        counts, included = part.row_counts(), part.included
        if len(counts) > 2:
            included = included & (counts.sum(1, keepdim=True) > 0)  # a class that never occurs is no one's cell
        small = included & (counts < max(self.options.min_group_size, 1))
        names = [f"{part.cell_name(y, g)!r} ({int(counts[y, g])} rows)" for y, g in small.nonzero().tolist()]
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        if names and self.options.small_groups == "error":
            raise ValueError(
                f"`groups` has too few rows for {part.name} in {listed}: `min_group_size` is "
                f"{self.options.min_group_size}. Add rows, merge groups, lower `min_group_size`, or pass "
                '`small_groups="report"` to leave them outside the goal.'
            )
        part = replace(part, included=included & ~small, favorable_label=self.options.favorable_label)
        if not part.scope.included.any():
            raise ValueError(
                f"No two `groups` are left to compare for {part.name} without {listed or 'the empty ones'}. "
                "Add rows, merge groups or lower `min_group_size`."
            )
        if not part.scope.defined:
            stranded = [part.cell_name(y, g) for y, g in part.scope.stranded.nonzero().tolist()]
            left_out = float(part.scope.left_out)
            who = f"{left_out:.0%} of the rows" if left_out > MOST_ROWS else f"the rows of {list_labels(stranded)}"
            raise ValueError(
                f"For {part.name}, {who} lie in strata of the `covariates` or target that hold no other group. "
                "Use fewer covariates, coarser `Buckets` or a wider `Kernel`."
            )
        return replace(part, included=part.scope.included)

    def on_fresh(self, data: Data) -> Problem:
        """The same members and goal on other rows. A covered group that has no rows here makes the gap NaN."""
        data = data.matched(self.layout)
        sample = self.sample(data)
        inputs = check_member_inputs(self.layout, data.preds, data.correctors, data.groups)
        parts = self.covered_as_fitted(self.criterion.parts(sample, self.attributes_as_fitted(sample)))
        return Problem(self.layout, self.options, self.criterion, sample, parts, inputs)

    def attributes_as_fitted(self, sample: Sample) -> list[list[Attribute]]:
        """Each term's attributes, which list the fit's groups even where they have no rows."""
        found = [sample.attributes(notion.grouping) for _, notion in self.criterion.terms]
        if sum(map(len, found)) != len(self.coverage):
            raise ValueError("`groups` has other columns than in the fit. Pass the same ones, in the same order.")
        known = iter(self.coverage)
        return [[attribute.including(next(known).labels) for attribute in term] for term in found]

    def covered_as_fitted(self, parts: Sequence[Part]) -> list[Part]:
        covered = []
        for part, coverage in zip(parts, self.coverage, strict=True):
            require_distinct_names(part)
            labels, included = part.attribute.labels, part.included.clone()
            for label, group in coverage.excluded:
                included[label, labels.index(group)] = False
            if self.options.small_groups == "report":
                new = torch.tensor([label not in coverage.labels for label in labels], device=included.device)
                included &= ~(new & (part.row_counts() < self.options.min_group_size))
            covered.append(replace(part, included=included, favorable_label=self.options.favorable_label))
        return covered
