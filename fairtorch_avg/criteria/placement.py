"""Place rows in (label, stratum, group) cells and add up their values. All sums here are additive over rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..groups import Attribute
from ..inputs import MISSING, encode_labels
from ..sample import ALL, Rows, Sample, take
from .conditioning import MAX_STRATA, Levels, Positions, quantile_rows
from .grid import GRID_TOO_LARGE, MAX_CELLS, NODES_PER_BANDWIDTH, Grid
from .products import products

MAX_QUERIES = 2048
_DENSE_CELLS = 16
_CHUNK = 1 << 17


def scatter_rows(values: Tensor, index: Tensor, weight: Tensor | None, size: int) -> Tensor:
    """Add `(..., n, K)` values into `(..., size, K)`. `index` and `weight` are `(n, slots)`."""
    weight = None if weight is None else weight.to(values.dtype)
    if values.shape == index.shape and index.shape[1] == 1:
        return values.new_zeros(size, 1).scatter_add_(0, index, values if weight is None else values * weight)
    lead, (rows, width) = values.shape[:-2], values.shape[-2:]
    columns = values.transpose(-1, -2).reshape(math.prod(lead) * width, rows)
    if size <= min(_DENSE_CELLS, 2 * len(columns) - 1):
        # A product with the indicator matrix beats scattering column by column.
        sums = columns.new_zeros(size, len(columns))
        for start in range(0, rows, _CHUNK):
            chunk = slice(start, start + _CHUNK)
            indicator = _indicator(index[chunk].T, None if weight is None else weight[chunk].T, size, columns)
            sums = sums + products(indicator.T, columns[:, chunk].T)
        sums = sums.T
    else:
        sums = columns.new_zeros(len(columns), size)
        for slot in range(index.shape[1]):
            entries = columns if weight is None else columns * weight[:, slot]
            sums = sums.scatter_add(1, index[:, slot].expand(columns.shape), entries)
    return sums.reshape(*lead, width, size).transpose(-1, -2)


def _indicator(slots: Tensor, weight: Tensor | None, size: int, like: Tensor) -> Tensor:
    """`(size, n)`: each row's weight in each cell."""
    if weight is not None:
        return like.new_zeros(size, slots.shape[1]).scatter_add_(0, slots, weight)
    # Comparing floats in place is twice as fast as scattering ones.
    cells = torch.arange(size, dtype=like.dtype, device=like.device)[:, None]
    return (slots.to(like.dtype) - cells).eq_(0)


def tally(index: Tensor, weight: Tensor | None, size: int) -> Tensor:
    """The float64 weight at each index. A weighted `bincount` is refused on CUDA when a run must be deterministic."""
    return (
        index.bincount(minlength=size).double()
        if weight is None
        else weight.new_zeros(size).scatter_add_(0, index, weight)
    )


@dataclass(frozen=True)
class Placement:
    """Each row's cells, `(n, slots)`, in a table of `shape` (labels, strata, groups).

    A row has several slots if it is in several groups or between grid nodes; `share` is its part in each.
    `positions` are the kernel columns whose local slope is to be removed.
    """

    shape: tuple[int, int, int]
    index: Tensor
    share: Tensor | None
    weight: Tensor | None
    positions: Tensor | None = None
    grid: Grid | None = None

    @property
    def is_kernel(self) -> bool:
        return self.grid is not None

    def slot_weights(self, rows: Rows = ALL, power: int = 1) -> Tensor | None:
        share = None if self.share is None else self.share[rows]
        if self.weight is None:
            return share
        weight = (self.weight[rows, None] ** power).expand(-1, self.index.shape[1])
        return weight if share is None else weight * share

    def add(self, values: Tensor, rows: Rows = ALL, power: int = 1) -> Tensor:
        """Sum `(..., rows, K)` values, by weights raised to `power`, into `(..., labels, strata, groups, K)`."""
        sums = scatter_rows(values, take(self.index, rows), self.slot_weights(rows, power), math.prod(self.shape))
        return sums.reshape(*values.shape[:-2], *self.shape, values.shape[-1])

    def count(self) -> Tensor:
        """The number of rows in each cell, flat and in int64. Not for kernels, which share a row among cells."""
        index = self.index.flatten()
        inside = index.new_ones(()).expand_as(index) if self.share is None else self.share.flatten().long()
        return index.new_zeros(math.prod(self.shape)).scatter_add_(0, index, inside)

    def add_by_column(self, values: Tensor | None, column: Tensor, width: int) -> Tensor:
        """As `add`, for an `(n, width)` matrix whose one entry per row is `values` (or 1), at `column`."""
        weight = self.slot_weights()
        if values is not None:
            weight = values[:, None].expand_as(self.index) if weight is None else values[:, None] * weight
        index = column[:, None].add(self.index, alpha=width).flatten()
        size = math.prod(self.shape) * width
        return tally(index, None if weight is None else weight.flatten(), size).reshape(*self.shape, width)

    def smooth(self, sums: Tensor, power: int = 1) -> Tensor:
        if self.grid is None:
            return sums
        return self.grid.smooth(sums.unflatten(-3, (-1, self.grid.size)), -3, power).flatten(-4, -3)

    def stratum_weights(self, mass: Tensor) -> Tensor:
        """The `(labels, strata)` weight of rows, from the unsmoothed mass of the cells."""
        return mass.sum(-1)


@dataclass(frozen=True, kw_only=True)
class QueryPlacement(Placement):
    """Exact kernel sums at a bounded number of query rows, which are the strata. `index` has no stratum."""

    points: Tensor
    levels: Tensor
    queries: Tensor
    query_weights: Tensor

    @property
    def is_kernel(self) -> bool:
        return True

    def add(self, values: Tensor, rows: Rows = ALL, power: int = 1) -> Tensor:
        labels, strata, groups = self.shape
        points, levels, index = self.points[rows], self.levels[rows], self.index[rows]
        weight = self.slot_weights(rows, power)
        sums = values.new_zeros(*values.shape[:-2], labels * groups, strata, values.shape[-1])
        for cell in index.unique().tolist():
            inside, slot = (index == cell).nonzero().T
            for chunk, slots in zip(inside.split(512), slot.split(512), strict=True):
                distance = torch.cdist(self.points[self.queries], points[chunk])
                kernel = distance.square_().mul_(-0.5 * power).clamp_(min=-60).exp_()
                kernel *= self.levels[self.queries, None] == levels[chunk]
                if weight is not None:
                    kernel *= weight[chunk, slots]
                sums[..., cell, :, :] += kernel.to(values.dtype) @ values[..., chunk, :]
        return sums.unflatten(-3, (labels, groups)).transpose(-2, -3)

    def add_by_column(self, values: Tensor | None, column: Tensor, width: int) -> Tensor:
        entries = torch.nn.functional.one_hot(column, width).double()
        return self.add(entries if values is None else entries * values[:, None])

    def stratum_weights(self, mass: Tensor) -> Tensor:
        return self.query_weights


def place(
    sample: Sample, attribute: Attribute, label: Levels | None, axes: Sequence[Levels | Positions] = ()
) -> Placement:
    """Place the rows by their `label`, along every conditioning axis, and by group."""
    groups, labels = len(attribute.labels), 1 if label is None else label.size
    index = attribute.codes if attribute.complete else attribute.codes.clamp(min=0)
    share = None if attribute.complete else (attribute.codes != MISSING).double()
    levels = _joint_levels([axis for axis in axes if isinstance(axis, Levels)])
    kernels = [axis for axis in axes if isinstance(axis, Positions)]
    sloped = [kernel.values for kernel in kernels if kernel.debias]
    positions = torch.stack(sloped, 1) if len(sloped) > 1 else sloped[0][:, None] if sloped else None
    strata = 1 if levels is None else levels.size
    grid = None
    if len(kernels) in NODES_PER_BANDWIDTH:
        grid, nodes, shares = Grid.over(
            [k.values for k in kernels], [k.reach for k in kernels], [k.spread for k in kernels]
        )
    if kernels and (grid is None or labels * strata * grid.size * groups > MAX_CELLS):
        if any(kernel.reach is not None for kernel in kernels):
            raise ValueError(GRID_TOO_LARGE)
        nowhere = torch.zeros_like(index[:, 0])
        level_codes, label_codes = (nowhere if axis is None else axis.codes for axis in (levels, label))
        points = torch.stack([kernel.values for kernel in kernels], 1)
        queries, weights = _query_rows(sample, attribute, [*points.T, level_codes, label_codes])
        by_label = weights * (label_codes[queries] == torch.arange(labels, device=sample.device)[:, None])
        return QueryPlacement(
            (labels, len(queries), groups),
            index + label_codes[:, None] * groups,
            share,
            sample.weight,
            positions,
            points=points,
            levels=level_codes,
            queries=queries,
            query_weights=by_label,
        )
    stride = groups
    if grid is not None:
        index = (nodes.mul_(groups)[:, :, None] + index[:, None]).flatten(1)
        share = shares if share is None else (shares[:, :, None] * share[:, None]).flatten(1)
        stride, strata = groups * grid.size, strata * grid.size
    if levels is not None:
        index = index.add(levels.codes[:, None], alpha=stride)
    if label is not None:
        index = index.add(label.codes[:, None], alpha=strata * groups)
    return Placement((labels, strata, groups), index, share, sample.weight, positions, grid)


def _joint_levels(axes: Sequence[Levels]) -> Levels | None:
    joint = axes[0] if axes else None
    for axis in axes[1:]:
        assert joint is not None
        joint = Levels(joint.codes * axis.size + axis.codes, joint.size * axis.size)
        if joint.size > MAX_STRATA:
            codes, present = encode_labels(joint.codes, "covariates, combined", limit=MAX_STRATA)
            joint = Levels(codes, len(present))
    return joint


def _query_rows(sample: Sample, attribute: Attribute, keys: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Rows that stand for the sample, and their weights. Sorting makes the choice independent of row order."""
    weight = (attribute.codes != MISSING).sum(1).double() * (1 if sample.weight is None else sample.weight)
    order = torch.arange(sample.size, device=sample.device)
    if sample.size <= MAX_QUERIES:
        return order, weight
    for key in keys:
        order = order[key[order].argsort(stable=True)]
    chosen = quantile_rows(order, weight, (torch.arange(MAX_QUERIES).double() + 0.5) / MAX_QUERIES)
    return order[chosen], (weight.sum() / MAX_QUERIES).expand(MAX_QUERIES)
