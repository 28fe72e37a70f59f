"""Each group's distribution function within each stratum, from one sort."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..sample import take
from .part import Part

_BLOCK_ENTRIES = 1 << 22


def upper_pairs(table: Tensor) -> Tensor:
    """`(..., groups, groups)` to `(..., pairs)`, in the order of `contrast.pairs`."""
    first, second = torch.triu_indices(table.shape[-1], table.shape[-1], 1, device=table.device)
    return table[..., first, second]


class Entries:
    """One entry per row and group that it is in: its `row`, flat `cell`, and `share` of that cell's weight."""

    def __init__(self, part: Part) -> None:
        placement = part.cells.placement
        weight = placement.slot_weights()
        weight = torch.ones_like(placement.index, dtype=torch.float64) if weight is None else weight
        self.row, slot = weight.nonzero().T
        self.cell = placement.index[self.row, slot]
        self.share = weight[self.row, slot] / part.cells.mass.flatten()[self.cell]
        self.shape = placement.shape
        self.size = part.cells.mass.numel()
        # Once in order of stratum, each place has the same stratum whatever the values.
        self.first_cell = torch.repeat_interleave((self.cell // self.shape[-1]).bincount()) * self.shape[-1]
        self.opens = self.first_cell.diff(prepend=self.cell.new_full((1,), -1)) != 0
        self.stratum_start, _ = _runs(self.opens)


class Ranks:
    """The entries in order of stratum and then of value."""

    def __init__(self, entries: Entries, values: Tensor) -> None:
        self.entries = entries
        self.groups = entries.shape[-1]
        values = take(values, entries.row)
        order = _order(values.detach())
        if entries.size > self.groups:
            order = take(order, (take(entries.cell, order) // self.groups).argsort(stable=True))
        self.values, self.cell, self.share = (take(column, order) for column in (values, entries.cell, entries.share))
        self.group = self.cell - entries.first_cell
        self.tie_start, self.tie_stop = _runs(entries.opens | (self.values != self.values.roll(1)))

    def leads(self) -> Iterator[tuple[Tensor, Tensor]]:
        """How far each entry's own group leads each group in the share of weight below its value, and up to it.

        Both are `(some groups, entries)`; the groups come in blocks, to bound the memory.
        """
        everyone = torch.arange(self.groups, device=self.cell.device)
        blocks = everyone.split(max(_BLOCK_ENTRIES // max(len(self.cell), 1), 1))
        own = [torch.zeros_like(self.share), torch.zeros_like(self.share)]
        for block in blocks:
            inside, *levels = self._levels(block)
            own = [total + (level * inside).sum(0) for total, level in zip(own, levels, strict=True)]
        for block in blocks:
            below, upto = levels if len(blocks) == 1 else self._levels(block)[1:]
            yield own[0] - below, own[1] - upto

    def _levels(self, block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inside = self.group == block[:, None]
        running = torch.nn.functional.pad((self.share * inside).cumsum(1), (1, 0))
        places = self.entries.stratum_start, self.tie_start, self.tie_stop
        base, below, upto = (running.gather(1, place.expand_as(inside)) for place in places)
        return inside, below.sub_(base), upto.sub_(base)

    def by_cell(self, values: Tensor, reduce: str) -> Tensor:
        """Reduce `(some groups, entries)` values over each cell's entries."""
        table = values.new_zeros(len(values), self.entries.size)
        return table.scatter_reduce_(1, self.cell.expand_as(values), values, reduce)

    def square(self, blocks: list[Tensor]) -> Tensor:
        """Join the results of `by_cell` into `(labels, strata, groups, groups)`."""
        return torch.cat(blocks).T.reshape(*self.entries.shape, self.groups)


def _runs(opens: Tensor) -> tuple[Tensor, Tensor]:
    """Where each position's run starts and stops, given the positions that open one."""
    starts, run = opens.nonzero()[:, 0], opens.cumsum(0).sub_(1)
    return take(starts, run), take(torch.cat([starts[1:], starts.new_full((1,), len(opens))]), run)


def _order(values: Tensor) -> Tensor:
    """Torch sorts integers up to five times as fast. A float's bits rise with it once a negative one's are flipped."""
    bits = values.double().view(torch.int64)
    return torch.where(bits < 0, bits ^ torch.iinfo(torch.int64).max, bits).argsort()


def wasserstein(entries: Entries, values: Tensor) -> Tensor:
    """The area between distribution functions, `(labels, strata, pairs)`.

    Summed by parts, the area is linear in the values. Tied rows share their step's coefficient by weight, so the
    gradient does not depend on the order in which the sort left them.
    """
    ranks = Ranks(entries, values)
    centred = ranks.values - take(ranks.values.detach(), entries.stratum_start)
    blocks = []
    for below, upto in ranks.leads():
        mean_sign = (below + upto) / (below.abs() + upto.abs()).clamp(min=1e-13)
        blocks.append(ranks.by_cell(mean_sign * -ranks.share * centred, "sum"))
    halves = ranks.square(blocks)
    return upper_pairs(halves + halves.mT)


def kolmogorov_smirnov(entries: Entries, values: Tensor) -> Tensor:
    """The widest gap between distribution functions, `(labels, strata, pairs)`."""
    ranks = Ranks(entries, values)
    leads = ranks.square([ranks.by_cell(upto, "amax") for _, upto in ranks.leads()])
    return upper_pairs(torch.maximum(leads, leads.mT))
