"""The strong forms of fairness: groups have the same distribution, not only the same mean."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ..inputs import require_choice, require_number
from .base import Notion
from .cells import divide
from .conditioning import Buckets, Conditioning, Discrete, Kernel
from .contrast import Distances, Scope, pairs
from .embedding import embed
from .part import Part
from .ranks import Entries, upper_pairs, wasserstein

CLASSIFIER_BANDWIDTH = 0.25


@dataclass(frozen=True)
class DistributionParity(Notion):
    """Groups have the same distribution of predictions or residuals. The penalty is the squared distance.

    Args:
        distance: `"wasserstein"` (of order one, in the predictions' units) or `"mmd"` (Gaussian kernel, from 0 to
            the square root of 2). As a loss, only the MMD can be debiased.
        of: `"predictions"`, or `"residuals"`, which are `preds - target`.
        given_target: Compare within each value of the target: the strong form of equalized odds.
        target_strata: How `given_target` holds a regression target fixed.
        bandwidth: The MMD's, in the predictions' units. By default 0.25 for a classifier and half the target's
            standard deviation for a regression; never read from the predictions, which could then game it.

    >>> DistributionParity()(torch.tensor([-1.0, 1.0, -3.0, 3.0]), None, ["a", "a", "b", "b"])
    tensor(4.)
    """

    distance: str = "wasserstein"
    of: Literal["predictions", "residuals"] = field(default="predictions", kw_only=True)
    given_target: bool = field(default=False, kw_only=True)
    target_strata: Discrete | Buckets = field(default_factory=Buckets, kw_only=True)
    bandwidth: float | None = field(default=None, kw_only=True)

    distances: ClassVar[tuple[str, ...]] = ("wasserstein", "mmd")
    has_ratio: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("distance", self.distance, self.distances)
        require_choice("of", self.of, ("predictions", "residuals"))
        if any(isinstance(conditioning, Kernel) for conditioning in self.conditionings):
            raise ValueError("Distributions cannot be compared `given` a Kernel. Use Buckets(...) or Discrete().")
        if not isinstance(self.target_strata, Discrete | Buckets):
            raise ValueError(f"`target_strata` must be Buckets(...) or Discrete() here; got {self.target_strata!r}.")
        if self.bandwidth is not None:
            require_number("bandwidth", self.bandwidth, 0, math.inf)
            if self.distance != "mmd":
                raise ValueError(f'`bandwidth` is for distance="mmd", not {self.distance!r}. Leave it out.')

    @property
    def conditions_on_target(self) -> bool:  # type: ignore[override]
        return self.given_target

    @property
    def constant_is_fair(self) -> bool:  # type: ignore[override]
        return self.of == "predictions"

    @property
    def _chooses_bandwidth(self) -> bool:
        return self.distance == "mmd" and self.bandwidth is None

    @property
    def needs_task(self) -> bool:
        return self.given_target or self._chooses_bandwidth

    @property
    def reads_target(self) -> bool:
        return self.given_target or self.of == "residuals" or (self._chooses_bandwidth and self.task == "regression")

    @property
    def target_conditioning(self) -> Conditioning | None:
        return self.target_strata if self.given_target and self.task == "regression" else None

    def _columns(self, part: Part, outputs: Tensor) -> Tensor:
        """`(..., width, n)`: the values whose distributions are compared."""
        return (outputs.double() if self.of == "predictions" else outputs - part.sample.outcomes()).mT

    def _bandwidth(self, part: Part) -> float:
        if self.bandwidth is not None:
            return self.bandwidth
        if self.task != "regression":
            return CLASSIFIER_BANDWIDTH
        target = part.sample.require_target().detach().double()
        shifted = target - target[0]  # so that a constant target has no variance at all
        return math.sqrt(part.sample.mean((shifted - part.sample.mean(shifted)).square())) / 2 or 1.0

    def between(self, part: Part, entries: Entries, values: Tensor) -> Tensor:
        """`(labels, strata, pairs)` distances for one column of values."""
        if self.distance == "wasserstein":
            return wasserstein(entries, values)
        return torch.linalg.vector_norm(torch.sub(*pairs(embed(entries, values / self._bandwidth(part)))), dim=-1)

    def compare(self, part: Part, outputs: Tensor) -> Distances:
        columns, entries = self._columns(part, outputs), Entries(part)
        found = torch.stack([self.between(part, entries, values) for values in columns.flatten(0, -2)])
        distances = found.unflatten(0, columns.shape[:-1]).movedim(-4, -1)
        return Distances(torch.where(part.scope.pair_support > 0, distances, 0), part.scope)

    def loss(self, part: Part, outputs: Tensor) -> Tensor:
        if self.distance != "mmd" or not self.unbiased:
            return super().loss(part, outputs)
        cells, entries, bandwidth = part.cells, Entries(part), self._bandwidth(part)
        # The U-statistic leaves out each row's product with itself, which is 1; this is their share of all products.
        own = divide(cells.placement.add(part.attribute.indicators().double(), power=2), cells.mass * cells.mass.mT)
        several = own.diagonal(dim1=-2, dim2=-1)[..., None] < 1 - 1e-9
        scope = Scope(cells.support(cells.mass) * several, cells.share[..., None], part.included)
        embeddings = (embed(entries, values / bandwidth) for values in self._columns(part, outputs))
        products = torch.stack([divide(mean @ mean.mT - own, 1 - own) for mean in embeddings]).sum(0)
        within = products.diagonal(dim1=-2, dim2=-1)[..., None]
        return (scope.penalty_weights[..., 0] * upper_pairs(within + within.mT - 2 * products)).sum()
