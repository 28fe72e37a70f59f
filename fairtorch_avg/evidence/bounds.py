"""Confidence limits for the gap and the ratio, from those of the groups' means.

Two groups' margins add in quadrature (the method of variance estimates recovery). That fails for small counts, so
there each group gets half of the risk and the margins add plainly, which is valid for any number of rows.

The worst that a gap may be needs no correction for the number of pairs: if that limit is wrong, it is wrong for the
one pair that is truly furthest apart. The best that it may be rests on any one pair, so the pairs share its risk.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from ..criteria import Kernel, Parity
from ..criteria.base import Notion
from ..criteria.contrast import Bound
from ..criteria.part import Part
from ..solvers.points import Array, to_array
from .estimates import Estimates

FEW = 5  # a cell with fewer 0s or 1s than this has a small count


def obstacle(notion: Notion, on_ratio: bool = False) -> str | None:
    """Why this notion's gap, or ratio, has no valid limits, and what to use instead. `None` if it has."""
    name = type(notion).__name__
    if not isinstance(notion, Parity):
        return f"{name} does not compare means, so it has no confidence limits here. Use a criterion that does."
    if notion.pools_columns:
        return f"{name} with `knots` has no confidence limits here. Use it on decisions, or use PredictiveParity."
    if any(isinstance(conditioning, Kernel) for conditioning in notion.conditionings):
        return f"{name} given a Kernel has an unknown smoothing bias, so no valid limits. Use `given=Buckets(...)`."
    if isinstance(notion.target_conditioning, Kernel):
        return (
            f"{name} holds a continuous target fixed with a Kernel, which has an unknown smoothing bias, so no "
            "valid limits. Use `target_strata=Buckets(...)`."
        )
    if on_ratio and (notion.given is not None or notion.target_conditioning is not None):
        return f"The ratio of {name} over strata has no confidence limits here. Use `max_gap`."
    return None


def _sides(first: NDArray[Any], second: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Two `(..., groups, K)` arrays, set to broadcast over ordered pairs: `(..., groups, groups, K)`."""
    return first[..., :, None, :], second[..., None, :, :]


def _lowest_quotient(top: Array, fall: Array, bottom: Array, rise: Array) -> Array:
    """The largest `c` for which `top - c * bottom` is still at least its margin, `hypot(fall, c * rise)`."""
    surplus = (top**2 - fall**2).clip(0)
    return surplus / (top * bottom + np.sqrt((bottom * fall) ** 2 + rise**2 * surplus))


@dataclass(frozen=True)
class Comparison:
    """One part's estimates for some heads. Each limit is `(heads,)`, and NaN if a covered cell has no rows.

    `overlapping` says that groups share rows in a way that may correlate their means negatively.
    """

    part: Part
    estimates: Estimates
    overlapping: bool = False

    @cached_property
    def _included(self) -> NDArray[np.bool_]:
        return self.part.scope.included.cpu().numpy()

    @cached_property
    def _present(self) -> NDArray[np.bool_]:
        return self._included[:, None, :, None] & ~np.isnan(self.estimates.share)

    @cached_property
    def _pairs(self) -> NDArray[np.bool_]:
        """`(heads, labels, strata, groups, groups, K)`: the ordered pairs that can be compared."""
        return (
            np.logical_and(*_sides(self._present, self._present))
            & ~np.eye(self._included.shape[1], dtype=bool)[..., None]
        )

    @cached_property
    def pair_count(self) -> int:
        """The number of comparisons that the gap is the largest of."""
        sizes = self._included.sum(1)
        return int((sizes * (sizes - 1)).sum()) // 2 * self.estimates.share.shape[-1]

    def _if_defined(self, limits: Array) -> Array:
        stranded = self._included[..., None] & ~self._pairs.any((2, 4))
        defined = ~stranded.any((1, 2, 3)) & bool(self.part.scope.defined) & self._included.any()
        return np.where(defined, limits, math.nan)

    def _margins(self, estimates: Estimates, risk: float) -> tuple[Array, Array, NDArray[np.bool_]]:
        """Per ordered pair: how far the first mean may rise and the second fall, and whether those must be added."""
        rise, fall = _sides(estimates.rise(risk), estimates.fall(risk))
        few = estimates.size * np.minimum(estimates.share, 1 - estimates.share) < FEW - 1e-6
        added = np.logical_or(*_sides(few, few)) | self.overlapping
        if not (added & self._pairs).any():
            return rise, fall, added
        wide_rise, wide_fall = _sides(estimates.rise(risk / 2), estimates.fall(risk / 2))
        return np.where(added, wide_rise, rise), np.where(added, wide_fall, fall), added

    def _margin(self, risk: float) -> Array:
        """How far each of the `_differences` may rise."""
        rise, fall, added = self._margins(self.estimates, risk)
        return np.where(added, rise + fall, np.hypot(rise, fall))

    def _widest(self, values: Array) -> Array:
        """`(heads, labels, strata, K)`: the largest value among pairs, and at least zero."""
        return np.where(self._pairs, values, 0).max((3, 4))

    @cached_property
    def _differences(self) -> Array:
        # Without the common floor, values near 1e9 keep their digits.
        above_floor = self.estimates.span * self.estimates.share
        return np.subtract(*_sides(above_floor, above_floor))

    def _over_strata(self, gaps: Array, risk: float) -> tuple[Array, Array, Array]:
        """Each stratum's weight; the mean of `gaps` by it; and that mean's margin for the weights being sampled."""
        mass = to_array(self.part.cells.share)[..., None] * self._pairs.any((3, 4))
        weights = mass / np.maximum(mass.sum(2, keepdims=True), 1e-300)
        mean = (weights * gaps).sum(2)
        # A row in several groups is counted once.
        rows = np.where(self._present, self.estimates.size, 0).sum((2, 3)) / self.part.attribute.codes.shape[1]
        variance = (weights * (gaps - mean[:, :, None]) ** 2).sum(2) / np.maximum(rows, 1)
        return weights, mean, -ndtri(risk) * np.sqrt(variance)

    def highest_gap(self, risk: float) -> Array:
        margins = self._margin(risk)
        if margins.shape[2] == 1:
            return self._if_defined(self._widest(self._differences + margins).max((1, 2, 3)))
        # The measured gap is at least the measured mean difference of the pairs that are truly widest. That mean
        # is unbiased, and its margin is at most what the noisiest pair of each stratum would give.
        weights, gap, drift = self._over_strata(self._widest(self._differences), risk)
        noise = np.linalg.norm(weights * self._widest(margins), axis=2)
        return self._if_defined((gap + np.hypot(noise, drift)).max((1, 2)))

    def lowest_gap(self, risk: float) -> Array:
        """`risk` is that of each of the `pair_count` comparisons."""
        strata = self.estimates.share.shape[2]
        each = risk if strata == 1 else risk / (2 * strata + 1)
        margins = self._margin(each).swapaxes(3, 4)
        _, gap, drift = self._over_strata(self._widest(self._differences - margins), each)
        return self._if_defined((gap - drift).clip(0).max((1, 2)))

    def _quotients(self, risk: float) -> Array:
        """Lower limits for each ordered pair's quotient of the rates of the good outcome."""
        estimates, favorable = self.estimates, self.part.favorable_label if self.part.notion.is_prediction else None
        if favorable is not None and estimates.share.shape[-1] > 1:
            estimates = estimates.map(lambda values: values[..., favorable, None])
        elif favorable == 0:
            estimates = estimates.complement()
        bottom, top = _sides(estimates.mean, estimates.mean)
        rise, fall, added = self._margins(estimates, risk)
        with np.errstate(divide="ignore", invalid="ignore"):
            quotients = np.where(added, (top - fall) / (bottom + rise), _lowest_quotient(top, fall, bottom, rise))
        quotients = np.where(top > fall, quotients, 0)
        negative = np.expand_dims((self._present & (estimates.mean < 0)).any((1, 2, 3, 4), keepdims=True), -1)
        return np.where(negative | (obstacle(self.part.notion, True) is not None), math.nan, quotients)

    def lowest_ratio(self, risk: float) -> Array:
        return self._if_defined(np.where(self._pairs, self._quotients(risk), 1).min((1, 2, 3, 4, 5)))

    def highest_ratio(self, risk: float) -> Array:
        """`risk` is that of each of the `pair_count` comparisons."""
        return self._if_defined(1 / np.where(self._pairs, self._quotients(risk), 1).max((1, 2, 3, 4, 5)))

    def if_alike(self, growth: float) -> Comparison:
        """What `growth` times as many rows would show if the groups were alike."""
        found, size = self.estimates, np.where(self._present, self.estimates.size, 0)

        def pooled(values: Array) -> Array:
            total = np.nansum(size * values, 3, keepdims=True) / np.maximum(size.sum(3, keepdims=True), 1e-300)
            return np.where(self._present, total, math.nan)

        share = pooled(found.share)
        variance = pooled(found.variance + (found.share - share) ** 2)
        return replace(self, estimates=replace(found, share=share, variance=variance, size=found.size * growth))


@dataclass(frozen=True)
class Limits:
    """Limits on the gap and ratio of a whole criterion, which are those of its worst part."""

    comparisons: tuple[Comparison, ...]

    @property
    def pair_count(self) -> int:
        return max(sum(comparison.pair_count for comparison in self.comparisons), 1)

    def worst(self, on_ratio: bool, risk: float) -> Array:
        """The highest gap, or lowest ratio, that each head may have. It is worse with a chance of at most `risk`."""
        if on_ratio:
            return np.min([comparison.lowest_ratio(risk) for comparison in self.comparisons], 0)
        return np.max([comparison.highest_gap(risk) for comparison in self.comparisons], 0)

    def best(self, on_ratio: bool, risk: float) -> Array:
        """The lowest gap, or highest ratio, that each head may have."""
        if on_ratio:
            return np.min([comparison.highest_ratio(risk / self.pair_count) for comparison in self.comparisons], 0)
        return np.max([comparison.lowest_gap(risk / self.pair_count) for comparison in self.comparisons], 0)

    def interval(self, on_ratio: bool, confidence: float) -> tuple[Array, Array]:
        best, worst = (limit(on_ratio, (1 - confidence) / 2) for limit in (self.best, self.worst))
        return (worst, best) if on_ratio else (best, worst)

    def shows(self, bound: Bound, risk: float) -> NDArray[np.bool_]:
        """Which heads meet the bound beyond that risk. An undefined limit shows nothing."""
        worst = self.worst(bound.on_ratio, risk)
        return worst >= bound.value if bound.on_ratio else worst <= bound.value

    def take(self, head: int) -> Limits:
        return Limits(tuple(replace(c, estimates=c.estimates.map(lambda v: v[head, None])) for c in self.comparisons))

    def growth_needed(self, bound: Bound, risk: float) -> float:
        """By what factor the rows must grow for a head with no gap to show the bound four times in five."""
        with_luck = math.erfc(-(ndtri(risk) + ndtri(0.1 / self.pair_count)) / math.sqrt(2)) / 2
        low, high = -10.0, 30.0
        for _ in range(12):
            middle = (low + high) / 2
            alike = Limits(tuple(comparison.if_alike(2**middle) for comparison in self.comparisons))
            low, high = (low, middle) if alike.shows(bound, with_luck).all() else (middle, high)
        return 2**high if high < 30 else math.inf
