"""Rows sorted into equal blocks whose rows share their cells, so that one batched product sums over all cells."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..criteria.products import BLOCK
from ..sample import ALL, rows_where, take
from .problem import Problem

_CACHED_VALUES = 1 << 23
_SMALLEST_BLOCK = 16


class Blocks(NamedTuple):
    """`kinds` is `(blocks,)`, `features` `(features, blocks, rows)`, and the others `(blocks, rows)`."""

    kinds: Tensor
    features: Tensor
    outcomes: Tensor
    weight: Tensor

    def take(self, chosen: slice) -> Blocks:
        return Blocks(self.kinds[chosen], self.features[:, chosen], self.outcomes[chosen], self.weight[chosen])


class SortedRows:
    """The rows of a problem with one score per row and no kernel.

    Rows of one kind are in the same cells of every part, so one of them, the kind's delegate, can carry their sum
    into those cells. The cells weigh it by the delegate's weight, so the blocks' weights are relative to that.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        weight = problem.sample.weight
        kept = ALL if weight is None else rows_where(weight > 0)
        codes, order = take(_kind_codes(problem), kept).sort(stable=True)
        self._order = kept[order] if isinstance(kept, Tensor) else order
        counts = codes.unique_consecutive(return_counts=True)[1]
        self._size = min(max(len(order) // (4 * len(counts)), _SMALLEST_BLOCK), BLOCK)
        ends, blocks = counts.cumsum(0), (counts + self._size - 1) // self._size
        self.delegates, self._kinds = self._order[ends - 1], torch.repeat_interleave(blocks)
        earlier = torch.arange(len(self._kinds), device=order.device) - (blocks.cumsum(0) - blocks)[self._kinds]
        self._starts, self._ends = (ends - counts)[self._kinds] + earlier * self._size, ends[self._kinds]

    def pieces(self, rows: int) -> Iterator[Blocks]:
        """About `rows` rows at a time."""
        step = max(rows // self._size, 1)
        for start in range(0, len(self._kinds), step):
            chosen = slice(start, start + step)
            yield self._gather(chosen) if self._cached is None else self._cached.take(chosen)

    @cached_property
    def _cached(self) -> Blocks | None:
        values = len(self._kinds) * self._size * (self.problem.loading.shape[1] + 2)
        return self._gather(ALL) if values <= _CACHED_VALUES else None

    def _gather(self, chosen: slice) -> Blocks:
        sample, kinds, ends = self.problem.sample, self._kinds[chosen], self._ends[chosen, None]
        places = self._starts[chosen, None] + torch.arange(self._size, device=ends.device)
        # A kind's last block is filled up with copies of its delegate, which get no weight.
        rows, weight = take(self._order, torch.minimum(places, ends - 1).flatten()), (places < ends).double()
        if sample.weight is not None:
            weight *= take(sample.weight, rows).view_as(weight) / sample.weight[self.delegates[kinds], None]
        found = self.problem.features(rows)
        features = torch.cat([found.vector[..., 0].T, found.with_one().T]).unflatten(1, weight.shape)
        return Blocks(kinds, features, sample.outcomes(rows).view_as(weight), weight)


def most_kinds(problem: Problem) -> int:
    """No more kinds of rows than this can exist."""
    return math.prod(
        (math.prod(placement.shape) + (placement.share is not None)) ** placement.index.shape[1]
        for placement in (part.cells.placement for part in problem.parts)
    )


def _kind_codes(problem: Problem) -> Tensor:
    codes = torch.zeros(problem.sample.size, dtype=torch.int32, device=problem.sample.device)
    for placement in (part.cells.placement for part in problem.parts):
        index, size = placement.index, math.prod(placement.shape)
        if placement.share is not None:
            index, size = torch.where(placement.share > 0, index, size), size + 1
        for column in index.T:
            codes.mul_(size).add_(column)
    return codes
