"""Stream a pass's rows into sums of a fixed size, and make a problem of those."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from ..criteria import Criterion, DisparateMistreatment
from ..criteria.cells import Cells
from ..criteria.conditioning import MAX_STRATA, Levels
from ..criteria.part import Part
from ..criteria.placement import Placement
from ..fitting.recipe import Data, Recipe
from ..groups import Attribute
from ..head_state import Layout
from ..member_inputs import check_member_inputs
from ..members import MemberInputs, Members
from ..options import FitOptions, HeadOptions
from ..sample import Sample, rows_per_weight
from ..solvers.moments import Moments, PartSums
from ..solvers.problem import Problem
from .batches import Table
from .rows import as_data, require_same_columns
from .shards import Shard
from .tally import Basis, CellSums, Labels, Tally, Totals


def require_streamable(criterion: Criterion) -> None:
    for _, notion in criterion.terms:
        name = type(notion).__name__
        squared = type(notion) is DisparateMistreatment and notion.a == 2 and notion.given is None
        if not notion.is_prediction and not squared:
            raise ValueError(
                f"`keep_rows=False` streams sums, which do not suffice for {name} as given. Keep the rows, or use "
                "DemographicParity, EqualizedOdds or an unconditional DisparateMistreatment with a=2."
            )
        conditionings = [*notion.conditionings, *filter(None, [notion.target_conditioning])]
        if vague := [conditioning for conditioning in conditionings if not conditioning.is_explicit]:
            raise ValueError(
                f"With `keep_rows=False`, the strata of {name} must be known before the rows, but {vague[0]!r} depends "
                "on them. In `given` or `target_strata`, use Discrete(values=...), Buckets([edges]) or "
                "Kernel(bandwidth=..., grid=(low, high))."
            )


@dataclass(frozen=True, kw_only=True)
class SummedSample(Sample):
    """A sample of which only totals are left."""

    totals: Totals

    @property
    def total(self) -> float:
        return self.totals.weight

    @property
    def rows_per_weight(self) -> float:
        return rows_per_weight(self.totals.weight, self.totals.squares, self.totals.whole)

    @property
    def lowest_target(self) -> float:
        return self.totals.lowest_target


@dataclass(frozen=True, kw_only=True)
class SummedPart(Part):
    marginal: Cells
    counts: Tensor
    grouped: float

    @property
    def marginal_cells(self) -> Cells:
        return self.marginal

    def row_counts(self) -> Tensor:
        return self.counts

    def grouped_share(self) -> float:
        return self.grouped / self.sample.total


@dataclass(frozen=True)
class _Outline:
    """All of a part that is the same for any rows."""

    name: str
    term: int
    attribute: Attribute
    classes: int | None
    placement: Placement

    @classmethod
    def of(cls, part: Part, term: int) -> _Outline:
        placement = part.cells.placement
        index, positions = (None if t is None else t[:0].clone() for t in (placement.index, placement.positions))
        assert index is not None
        attribute = replace(part.attribute, codes=index[:, :1], complete=False)
        empty = replace(placement, index=index, share=None, weight=None, positions=positions)
        return cls(part.name, term, attribute, None if part.label is None else part.label.size, empty)

    def part(self, criterion: Criterion, sample: Sample, labels: Labels, sums: CellSums, grouped: float) -> Part:
        coefficient, notion = criterion.terms[self.term]
        classes, strata, _ = self.placement.shape
        placement = replace(self.placement, shape=(classes, strata, len(labels)))
        cells = marginal = Cells(placement, sample.rows_per_weight, sums.census)
        included = torch.ones(classes, len(labels), dtype=torch.bool, device=sample.device)
        if notion.labels is not None:
            included[[other for other in range(classes) if other not in notion.labels]] = False
        if notion.given is not None or notion.target_conditioning is not None:
            marginal = Cells(Placement((classes, 1, len(labels)), placement.index, None, None), 1, sums.marginal_census)
        label = None if self.classes is None else Levels(placement.index[:, 0], self.classes)
        attribute = replace(self.attribute, labels=labels)
        return SummedPart(
            *(self.name, coefficient, notion, sample, attribute, label, cells, included),
            marginal=marginal,
            counts=sums.counts[:, 0],
            grouped=grouped,
        )


class SumStore:
    """Sums alone. Given a `fitted` layout they are of its members; otherwise groups join as they appear."""

    def __init__(
        self, head: HeadOptions, options: FitOptions, criterion: Criterion, fitted: Layout | None = None
    ) -> None:
        self._head, self._options, self._criterion, self._fitted = head, options, criterion, fitted
        self._tally: Tally | None = None
        self._outlines: list[_Outline] = []
        self._columns: list[tuple[str, str]] = []

    def add(self, chunk: Table) -> None:
        self._columns = self._columns or list(chunk)
        require_same_columns([self._columns, list(chunk)])
        try:
            tally = self._sum(as_data({key: chunk[key] for key in self._columns}))
        except ValueError as error:
            done = 0 if self._tally is None else self._tally.totals.size
            error.add_note(f"Counts and positions refer to the rows that follow the first {done:,} of this process.")
            raise
        self._tally = tally if self._tally is None else self._tally + tally

    def _sum(self, data: Data) -> Tally:
        data = data if self._fitted is None else data.matched(self._fitted)
        columns = (data.target, data.groups, data.covariates, data.sample_weight)
        allow_missing = self._options.missing_groups == "ignore"
        sample = Sample.read(data.preds, *columns, task=self._head.task, allow_missing=allow_missing)
        found = [sample.attributes(notion.grouping) for _, notion in self._criterion.terms]
        # Rows that have no group at all still count for the error, and a table needs a group.
        parts = self._criterion.parts(sample, [[replace(a, labels=a.labels or (0,)) for a in term] for term in found])
        if not self._outlines:
            self._require_fixed_strata(sample)
            terms = [term for term, attributes in enumerate(found) for _ in attributes]
            self._outlines = list(map(_Outline.of, parts, terms))
        basis, members, inputs = self._members(data, sample, found[0])
        moments = Moments.of(members, partial(members.features, inputs), sample, parts, all_grams=True)
        sums = []
        for part, held in zip(parts, moments.parts, strict=True):
            assert held.grams is not None
            censuses = (part.cells.census, part.marginal_cells.census, part.row_counts()[:, None])
            sums.append(CellSums(*censuses, held.grams, held.local, held.marginal))
        labels = tuple(attribute.labels for term in found for attribute in term)
        grouped = tuple(part.grouped_share() * sample.total if sample.total else 0.0 for part in parts)
        return Tally(Totals.of(sample), basis, moments.gram, labels, tuple(sums), grouped)

    def _require_fixed_strata(self, sample: Sample) -> None:
        """Past the limit, only the combinations that occur are numbered, which differs from chunk to chunk."""
        for _, notion in self._criterion.terms:
            strata = math.prod(axis.size for axis in notion.lay_out(sample)[1] if isinstance(axis, Levels))
            if strata > MAX_STRATA:
                raise ValueError(
                    f"`given` makes {strata:,} strata; with `keep_rows=False` the limit is {MAX_STRATA:,}. "
                    "Use fewer values or edges, or keep the rows."
                )

    def _members(
        self, data: Data, sample: Sample, attributes: tuple[Attribute, ...]
    ) -> tuple[Basis, Members, MemberInputs]:
        head, correctors = self._head, 0 if data.correctors is None else data.correctors.shape[1]
        groups: tuple[Any, ...]
        if self._fitted is not None:
            members = self._fitted.members
            groups = tuple(enumerate(members.groups))
            inputs = check_member_inputs(self._fitted, data.preds, data.correctors, data.groups)
        else:
            groups = tuple((i, label) for i, a in enumerate(attributes) for label in a.labels if head.group_aware)
            origin = sample.mean(sample.require_target().double()) if head.task == "regression" and sample.total else 0
            backbones = ("",) * data.preds.shape[1]
            members = Members(backbones, head.width, True, ("",) * correctors, ("",) * len(groups), float(origin))
            inputs = check_member_inputs(Layout(head, members, ()), data.preds, data.correctors, None)
            if groups:
                inputs = inputs._replace(indicators=torch.cat([a.indicators() for a in attributes], 1))
        return Basis(len(members.backbones), head.width, correctors, groups, members.origin), members, inputs

    def _gather(self, shard: Shard) -> Tally:
        found = [entry for entry in shard.gather((self._tally, self._outlines, self._columns)) if entry[0] is not None]
        require_same_columns([columns for *_, columns in found])
        _, self._outlines, self._columns = found[0]
        tally = reduce(add, [tally for tally, *_ in found if tally is not None])
        if not tally.totals.weight > 0:
            raise ValueError("`sample_weight` is zero for all rows. Pass rows that have weight.")
        return tally

    def _parts(self, tally: Tally) -> list[Part]:
        totals, width, allow_missing = tally.totals, self._head.width, self._options.missing_groups == "ignore"
        groups, covariates = (
            {name: None for argument, name in self._columns if argument == wanted}
            for wanted in ("groups", "covariates")
        )
        sample = SummedSample(
            totals.size, width, tally.gram.device, None, groups, covariates, None, allow_missing, totals=totals
        )
        # With no group in any row, this drops the stand-in's cells.
        sums = [part if labels else part.placed([], 0) for part, labels in zip(tally.parts, tally.labels, strict=True)]
        entries = zip(self._outlines, tally.labels, sums, tally.grouped, strict=True)
        return [outline.part(self._criterion, sample, labels, own, weight) for outline, labels, own, weight in entries]

    def _problem(self, recipe: Recipe, tally: Tally, parts: list[Part]) -> Problem:
        moments = Moments(tally.gram, tuple(PartSums(sums.local, sums.marginal, sums.grams) for sums in tally.parts))
        return Problem(recipe.layout, recipe.options, recipe.criterion, parts[0].sample, parts, None, moments)

    def calibrate(self, recipe: Recipe, shard: Shard) -> tuple[Recipe, Problem]:
        tally = self._gather(shard)
        parts = self._parts(tally)
        members = recipe.layout.members
        if self._head.task == "regression":
            shift, square = (tally.gram[-1, [tally.basis.one, -1]] / tally.totals.weight).tolist()
            members = members.around(tally.basis.origin + shift, math.sqrt(max(square - shift**2, 0)))
        attributes = [part.attribute for part, outline in zip(parts, self._outlines, strict=True) if outline.term == 0]
        layout = recipe.with_groups(members, parts[0].sample, attributes)
        recipe, parts = replace(recipe, layout=layout).covering(parts)
        return recipe, self._problem(recipe, tally.in_basis(replace(tally.basis, origin=members.origin)), parts)

    def on_fresh(self, recipe: Recipe, shard: Shard) -> Problem:
        tally = self._gather(shard)
        if len(tally.labels) != len(recipe.coverage):
            raise ValueError("`groups` has other columns than in the fit. Pass the same ones, in the same order.")
        tally = tally.including([entry.labels for entry in recipe.coverage])
        return self._problem(recipe, tally, recipe.covered_as_fitted(self._parts(tally)))
