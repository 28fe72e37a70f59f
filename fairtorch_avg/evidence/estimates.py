"""The mean of a per-row value in each cell, with confidence limits that hold for small counts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from ..criteria.cells import divide
from ..criteria.placement import Placement
from ..solvers.points import Array, to_array

Terms = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Estimates:
    """Arrays of one shape, `(heads, labels, strata, groups, K)`.

    Values lie between `floor` and `floor + span`. `share` is a cell's mean on that scale, from 0 to 1, `variance`
    the variance of its rows on the same scale, and `size` its effective number of rows. An empty cell is NaN.
    """

    share: Array
    variance: Array
    size: Array
    floor: Array
    span: Array

    @property
    def mean(self) -> Array:
        return self.floor + self.span * self.share

    def rise(self, risk: float) -> Array:
        """How far the true mean may lie above `mean`. It lies further with a chance of at most `risk`."""
        return self.span * _reach(self.share, self.variance, self.size, risk)

    def fall(self, risk: float) -> Array:
        return self.span * _reach(1 - self.share, self.variance, self.size, risk)

    def interval(self, confidence: float) -> tuple[Array, Array]:
        risk = (1 - confidence) / 2
        return self.mean - self.fall(risk), self.mean + self.rise(risk)

    def complement(self) -> Estimates:
        """The estimates of one minus the value."""
        return replace(self, share=1 - self.share, floor=1 - self.floor - self.span)

    def map(self, function: Callable[[Array], Array]) -> Estimates:
        return Estimates(*(function(getattr(self, field.name)) for field in fields(self)))

    @staticmethod
    def join(pieces: Sequence[Estimates]) -> Estimates:
        return Estimates(*(np.concatenate([getattr(p, field.name) for p in pieces]) for field in fields(Estimates)))


def _reach(share: Array, variance: Array, size: Array, risk: float) -> Array:
    """The distance from a mean of values in [0, 1] to its upper limit.

    Add one unseen row at 1, and give all rows flat Dirichlet weights: the limit is a quantile of their mean, here
    of the beta law with the same two moments. For values of 0 and 1 that is the Clopper-Pearson limit exactly. For
    others it tends to the normal limit, while the unseen row guards against a tail that few rows would miss.
    """
    room = 1 - share
    below = size * room / (size + 1)
    spread = (size * variance + below * room) / ((size + 1) * (size + 2))
    with np.errstate(divide="ignore", invalid="ignore"):
        count = below * (1 - below) / spread - 1
        limit = betaincinv(count * below, count * (1 - below), risk)
    return np.where(room < 1e-12, room, (room - limit).clip(0))


def _extremes(numerator: Tensor, denominator: Tensor | None) -> tuple[Tensor, Tensor]:
    if denominator is None:
        return numerator.amin(-2, keepdim=True), numerator.amax(-2, keepdim=True)
    values, counted = divide(numerator, denominator), denominator > 0
    low, high = torch.where(counted, values, torch.inf), torch.where(counted, values, -torch.inf)
    return low.amin(-2, keepdim=True), high.amax(-2, keepdim=True)


def estimate(placement: Placement, terms: Terms, corners: Terms | None = None) -> Estimates:
    """Estimates from `(heads, n, K)` numerators and optional denominators, which act as weights.

    `corners` are the terms of the most extreme rows that could occur. Without them the range of all rows stands in.
    """
    numerator, denominator = terms
    floor, top = _extremes(numerator, denominator)
    if corners is not None:
        lowest, highest = _extremes(*corners)
        floor = torch.where(lowest.isfinite(), torch.minimum(floor, lowest), floor)
        top = torch.where(highest.isfinite(), torch.maximum(top, highest), top)
    span = top - floor
    values = (numerator if denominator is None else divide(numerator, denominator)) - floor
    values /= torch.where(span > 0, span, 1)

    def moments(power: int) -> tuple[Tensor, Tensor, Tensor]:
        weight = values.new_ones(values.shape[-2], 1) if denominator is None else denominator**power
        weighted = values if denominator is None else values * weight
        mass, first, second = (placement.add(term, power=power) for term in (weight, weighted, weighted * values))
        return mass, first, second

    mass, first, second = moments(1)
    share = (first / mass).clamp(0, 1)
    if denominator is not None:
        # Such rows make the quotient of sums no weighted mean of the rows' values, so these limits would not hold.
        irregular = ((denominator < 0) | ((denominator == 0) & (numerator != 0))).any(-2, keepdim=True)
        share = share.masked_fill(irregular[:, None, None], torch.nan)
    variance = (second / mass - share.square()).clamp(min=0)
    size = mass
    if placement.weight is not None or denominator is not None:
        squares, first, second = moments(2)
        # Kish's size assumes that heavy rows vary like the rest. Where they vary more, fewer rows are in effect.
        scatter = second - 2 * share * first + share.square() * squares
        size = mass.square() / torch.maximum(squares, torch.where(variance > 1e-12, scatter / variance, 0))
    scale = (end[:, None, None] for end in (floor, span))
    return Estimates(*map(to_array, torch.broadcast_tensors(share, variance, size, *scale)))
