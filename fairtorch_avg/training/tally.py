"""The sums of some rows, and how those of different rows add up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from ..groups import MAX_GROUPS
from ..inputs import Label, label_order
from ..sample import Sample

Labels = tuple[Label, ...]


@dataclass(frozen=True)
class Totals:
    """What a `Sample` says of its rows as a whole."""

    size: int
    weight: float
    squares: float
    whole: bool
    lowest_target: float

    @classmethod
    def of(cls, sample: Sample) -> Totals:
        return cls(sample.size, *sample.weight_sums, sample.lowest_target)

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.size + other.size,
            self.weight + other.weight,
            self.squares + other.squares,
            self.whole and other.whole,
            min(self.lowest_target, other.lowest_target),
        )


@dataclass(frozen=True)
class Basis:
    """The features that sums are taken of. `groups` names those that have members of their own."""

    backbones: int
    width: int
    correctors: int
    groups: tuple[tuple[int, Label], ...]
    origin: float

    @property
    def one(self) -> int:
        """The position of the constant, which is the first feature after the vector-valued ones."""
        return self.backbones + len(self.groups)

    def _positions(self, target: Basis) -> list[int]:
        """Where each feature stands in `target`, counting the classes of one as one."""
        groups = list(map(target.groups.index, self.groups))
        return [
            *range(self.backbones),
            *(self.backbones + group for group in groups),
            *range(target.one, target.one + 1 + self.correctors),
            *(target.one + 1 + self.correctors + group for group in groups),
        ]

    def _change(self, target: Basis) -> Tensor:
        """The matrix that gives the features of `target` from these: a new group's are zero on these rows."""
        positions, shift = self._positions(target), self.origin - target.origin
        own = torch.eye(len(positions), dtype=torch.float64)
        own[: self.backbones, self.one] = shift
        own[self.backbones : self.one, self.one + 1 + self.correctors :].diagonal().fill_(shift)
        change = own.new_zeros(target.one + 1 + self.correctors + len(target.groups), len(own))
        change[positions] = own
        return change

    def move_grams(self, grams: Tensor, target: Basis) -> Tensor:
        """As `gram_of` lays them out: each scalar feature acts on every class, and the target comes last."""
        change = self._change(target)
        if self.width > 1:  # the origin is fixed, so features only change places
            vector, scalar = change[: target.one, : self.one], change[target.one :, self.one :]
            change = torch.block_diag(vector, torch.kron(scalar.contiguous(), torch.eye(self.width).double()))
        change = torch.block_diag(change, change.new_ones(1, 1)).to(grams.device)
        change[-1, self.one] = self.origin - target.origin
        return change @ grams @ change.T

    def move_sums(self, sums: Tensor, census: Tensor, target: Basis) -> Tensor:
        """As `feature_columns` lays them out: without the constant, whose sums are the census."""
        split, change = self.one * self.width, self._change(target).to(sums.device)
        vector, scalar = sums[..., :split].unflatten(-1, (-1, self.width)), sums[..., split:]
        scalar = torch.cat([census.unflatten(-1, (sums.shape[-2], -1))[..., :1], scalar], -1)
        on_vector, on_scalar = change[: target.one], change[target.one + 1 :, self.one :]
        vector = on_vector[:, : self.one] @ vector + (scalar @ on_vector[:, self.one :].T)[..., None]
        return torch.cat([vector.flatten(-2), scalar @ on_scalar.T], -1)


@dataclass(frozen=True)
class CellSums:
    """One part's sums. Every tensor's axes begin with (labels, strata, groups)."""

    census: Tensor
    marginal_census: Tensor
    counts: Tensor
    grams: Tensor
    local: Tensor | None
    marginal: Tensor | None

    def _tensors(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def __add__(self, other: CellSums) -> CellSums:
        pairs = zip(self._tensors(), other._tensors(), strict=True)
        added: list[Any] = [None if first is None else first + second for first, second in pairs]
        return CellSums(*added)

    def placed(self, positions: list[int], groups: int) -> CellSums:
        """In a table of more groups, where these stand at `positions`."""

        def spread(sums: Any) -> Any:
            if sums is None:
                return None
            table = sums.new_zeros(*sums.shape[:2], groups, *sums.shape[3:])
            table[:, :, positions] = sums[:, :, : len(positions)]
            return table

        return CellSums(*map(spread, self._tensors()))

    def moved(self, source: Basis, target: Basis) -> CellSums:
        local, marginal = (
            None if sums is None else source.move_sums(sums, census, target)
            for sums, census in ((self.local, self.census), (self.marginal, self.marginal_census))
        )
        return replace(self, grams=source.move_grams(self.grams, target), local=local, marginal=marginal)


@dataclass(frozen=True)
class Tally:
    """`labels`, `parts` and `grouped`, the weight of rows that have a group, hold one entry per part."""

    totals: Totals
    basis: Basis
    gram: Tensor
    labels: tuple[Labels, ...]
    parts: tuple[CellSums, ...]
    grouped: tuple[float, ...]

    def in_basis(self, basis: Basis) -> Tally:
        if basis == self.basis:
            return self
        parts = tuple(part.moved(self.basis, basis) for part in self.parts)
        return replace(self, basis=basis, gram=self.basis.move_grams(self.gram, basis), parts=parts)

    def including(self, labels: Sequence[Labels]) -> Tally:
        """With `labels` listed even where they have no rows."""
        merged = tuple(
            tuple(sorted({*own, *more}, key=label_order)) for own, more in zip(self.labels, labels, strict=True)
        )
        if (most := max(map(len, merged))) > MAX_GROUPS:
            raise ValueError(
                f"`groups` has at least {most} distinct values; the limit is {MAX_GROUPS}. If it is an id or a "
                "measurement, pass another column or bin it."
            )
        parts = tuple(
            part if own == every else part.placed(list(map(every.index, own)), len(every))
            for part, own, every in zip(self.parts, self.labels, merged, strict=True)
        )
        return replace(self, labels=merged, parts=parts)

    def __add__(self, other: Tally) -> Tally:
        totals = self.totals + other.totals
        # Sums stay centred on the mean so far, so that targets near 1e9 keep their digits.
        share = other.totals.weight / totals.weight if totals.weight else 0.0
        basis = replace(
            self.basis,
            groups=tuple(sorted({*self.basis.groups, *other.basis.groups}, key=label_order)),
            origin=self.basis.origin + share * (other.basis.origin - self.basis.origin),
        )
        first, second = self.including(other.labels).in_basis(basis), other.including(self.labels).in_basis(basis)
        parts = tuple(own + added for own, added in zip(first.parts, second.parts, strict=True))
        grouped = tuple(own + added for own, added in zip(self.grouped, other.grouped, strict=True))
        return Tally(totals, basis, first.gram + second.gram, first.labels, parts, grouped)
