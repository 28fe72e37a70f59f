"""Ways to hold a covariate, or a continuous target, fixed while groups are compared."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..inputs import Label, as_vector, encode_labels, list_labels, plain_label, require_finite, require_number
from ..sample import Sample
from .grid import Grid

MAX_STRATA = 10_000


@dataclass(frozen=True)
class Levels:
    """A column cut into `size` strata."""

    codes: Tensor
    size: int


@dataclass(frozen=True)
class Positions:
    """A continuous column, centred and measured in bandwidths. `reach` fixes the grid to `[-reach, reach]`.

    `spread` is the standard deviation, or with a fixed grid a stand-in that does not depend on the rows.
    """

    values: Tensor
    bandwidth: float
    debias: bool
    reach: float | None = None
    spread: float = math.inf


@dataclass(frozen=True)
class Discrete:
    """Each distinct value is a stratum. Listing the `values` lets a fit stream."""

    values: Sequence[Label] | None = None

    def __post_init__(self) -> None:
        if self.values is not None:
            object.__setattr__(self, "values", tuple(map(plain_label, self.values)))

    @property
    def is_explicit(self) -> bool:
        return self.values is not None

    def lay_out(self, column: Any, name: str, sample: Sample, dimensions: int) -> Levels:
        codes, labels = encode_labels(column, name, limit=MAX_STRATA)
        codes = codes.to(sample.device)
        if self.values is None:
            return Levels(codes, len(labels))
        if unknown := [label for label in labels if label not in self.values]:
            raise ValueError(f"`{name}` has {list_labels(unknown)}, which `Discrete(values=...)` does not list.")
        return Levels(codes.new_tensor([self.values.index(label) for label in labels])[codes], len(self.values))


@dataclass(frozen=True)
class Buckets:
    """That many buckets of equal weight, or the buckets between the given inner edges (closed on the right)."""

    bins: int | Sequence[float] = 10

    def __post_init__(self) -> None:
        if isinstance(self.bins, numbers.Integral):
            require_number("bins", self.bins, 1, MAX_STRATA, closed=True)
            object.__setattr__(self, "bins", int(self.bins))
            return
        edges = as_vector(self.bins, "bins").double()
        if not edges.isfinite().all() or (edges.diff() <= 0).any():
            raise ValueError(f"`bins` must be a count or increasing finite edges; got {self.bins!r}.")
        object.__setattr__(self, "bins", tuple(edges.tolist()))

    @property
    def is_explicit(self) -> bool:
        return not isinstance(self.bins, int)

    def edges(self, values: Tensor, weight: Tensor | None) -> Tensor:
        if not isinstance(self.bins, int):
            return values.new_tensor(self.bins)
        ordered, order = values.sort()
        return ordered[quantile_rows(order, weight, torch.arange(1, self.bins).double() / self.bins)].unique()

    def lay_out(self, column: Any, name: str, sample: Sample, dimensions: int) -> Levels:
        values = read_continuous(column, name, sample)
        edges = self.edges(values, sample.weight)
        return Levels(torch.bucketize(values, edges), len(edges) + 1)


@dataclass(frozen=True)
class Kernel:
    """Gaussian kernel regression.

    Args:
        bandwidth: In the column's units. By default `std / n ** (1 / (4 + d))` for `d` kernel columns;
            `"cv"` picks the multiple of that with the least leave-one-out error in smoothing the predictions.
        debias: Remove the part of a difference that comes only from where each group's rows lie inside the
            window. Without it (the paper's estimator) a perfect predictor looks unfair.
        grid: The lowest and highest value that the column may take. With a numeric bandwidth it lets a fit
            stream.
    """

    bandwidth: float | Literal["cv"] | None = None
    debias: bool = True
    grid: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.bandwidth not in (None, "cv"):
            require_number("bandwidth", self.bandwidth, 0, math.inf)
            object.__setattr__(self, "bandwidth", float(self.bandwidth or 0))
        if self.grid is not None:
            low, high = map(float, self.grid)
            require_number("grid[1]", high, low, math.inf)
            object.__setattr__(self, "grid", (low, high))

    @property
    def is_explicit(self) -> bool:
        return self.grid is not None and isinstance(self.bandwidth, float)

    def lay_out(self, column: Any, name: str, sample: Sample, dimensions: int) -> Positions:
        values = read_continuous(column, name, sample)
        centred = values - sample.mean(values)
        mean_square = float(sample.mean(centred.square()))
        if isinstance(self.bandwidth, float):
            bandwidth = self.bandwidth
        else:
            rows = sample.effective_rows
            variance = mean_square * rows / max(rows - 1, 1)
            bandwidth = math.sqrt(variance) / rows ** (1 / (4 + dimensions)) or 1.0
            if self.bandwidth == "cv":
                bandwidth *= _cross_validated_multiple(centred / bandwidth, sample)
        if self.grid is None:
            return Positions(centred / bandwidth, bandwidth, self.debias, None, math.sqrt(mean_square) / bandwidth)
        low, high = self.grid
        if values.min() < low or values.max() > high:
            raise ValueError(
                f"`{name}` runs from {float(values.min()):g} to {float(values.max()):g}, outside "
                f"`Kernel(grid={self.grid})`. Widen the grid."
            )
        reach = (high - low) / 2 / bandwidth
        return Positions((values - (low + high) / 2) / bandwidth, bandwidth, self.debias, reach, reach / 3)


Conditioning = Discrete | Buckets | Kernel


def read_continuous(column: Any, name: str, sample: Sample) -> Tensor:
    values = as_vector(column, name).detach().to(sample.device, torch.float64).contiguous()
    require_finite(name, values)
    return values


def quantile_rows(order: Tensor, weight: Tensor | None, levels: Tensor) -> Tensor:
    """The positions along `order` at which the running share of weight reaches each level."""
    running = (torch.ones_like(order, dtype=torch.float64) if weight is None else weight[order]).cumsum(0)
    return torch.searchsorted(running, levels.to(running) * running[-1] * (1 - 1e-12))


def _cross_validated_multiple(positions: Tensor, sample: Sample) -> float:
    assert sample.pilot is not None
    response = sample.pilot()
    response = response - sample.mean(response.T)
    weight = torch.ones_like(positions) if sample.weight is None else sample.weight * sample.rows_per_weight
    columns = torch.cat([torch.ones_like(response[:, :1]), response], 1)

    def leave_one_out_error(multiple: float) -> float:
        grid, nodes, shares = Grid.over([positions / multiple], [None], [math.inf])
        sums = columns.new_zeros(grid.size, columns.shape[1])
        for node, share in zip(nodes.T, shares.T, strict=True):
            sums.index_add_(0, node, columns * (share * weight)[:, None])
        local = (grid.smooth(sums, 0)[nodes] * shares[..., None]).sum(1) - columns * weight.clamp(max=1)[:, None]
        # The added mass pulls a row without neighbours to the overall mean.
        fitted = local[:, 1:] / (local[:, :1].clamp(min=0) + 0.1)
        return float(sample.mean((fitted - response).square().sum(1)))

    return min((2 ** (step / 2) for step in range(-4, 7)), key=leave_one_out_error)
