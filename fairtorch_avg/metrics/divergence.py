"""Distances between distributions that can be measured but not trained on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..criteria import Buckets, DistributionParity
from ..criteria.cells import divide
from ..criteria.contrast import pairs
from ..criteria.part import Part
from ..criteria.ranks import Entries, kolmogorov_smirnov
from ..inputs import require_number


@dataclass(frozen=True, kw_only=True)
class Divergence(DistributionParity):
    """Adds Kolmogorov-Smirnov, and total variation and Kullback-Leibler on a histogram that all groups share."""

    bins: int | Sequence[float] = 10

    distances: ClassVar[tuple[str, ...]] = ("ks", "wasserstein", "mmd", "tv", "kl")

    def __post_init__(self) -> None:
        super().__post_init__()
        bins = Buckets(self.bins).bins
        require_number("bins", bins if isinstance(bins, int) else len(bins) + 1, 1, float("inf"))
        object.__setattr__(self, "bins", bins)

    def _edges(self, part: Part, values: Tensor) -> Tensor:
        edges = Buckets(self.bins).edges(values, part.sample.weight)
        if not isinstance(self.bins, int):
            return edges
        # A value that fills a bin gets its own; otherwise decisions that are nearly all 1 would share a single bin.
        shares = torch.stack([part.sample.mean((values == edge).double()) for edge in edges])
        crowded = edges[shares * self.bins > 1 - 1e-9]
        return torch.cat([edges, crowded.nextafter(crowded.new_tensor(-torch.inf))]).unique()

    def between(self, part: Part, entries: Entries, values: Tensor) -> Tensor:
        if self.distance == "ks":
            return kolmogorov_smirnov(entries, values)
        if self.distance not in ("tv", "kl"):
            return super().between(part, entries, values)
        edges = self._edges(part, values)
        counts = part.cells.histogram(torch.bucketize(values.contiguous(), edges), len(edges) + 1)
        first, second = pairs(divide(counts, part.cells.mass))
        if self.distance == "tv":
            return (first - second).abs().sum(-1) / 2
        both_ways = [(p.xlogy(p) - p.xlogy(q)).sum(-1) for p, q in [(first, second), (second, first)]]
        return torch.maximum(*both_ways)
