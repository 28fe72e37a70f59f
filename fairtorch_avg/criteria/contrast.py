"""Contrasts between groups: the penalty that solvers minimise, and the gap and ratio that users read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .cells import divide

MOST_ROWS = 0.5


@dataclass(frozen=True)
class Bound:
    """A goal on the gap, or on the ratio."""

    value: float
    on_ratio: bool = False


def pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    """The two sides of every pair of groups (axis -2), in the order of `torch.triu_indices`."""
    if table.shape[-2] == 2:
        return table[..., :1, :], table[..., 1:, :]
    first, second = torch.triu_indices(table.shape[-2], table.shape[-2], 1, device=table.device)
    return table.index_select(-2, first), table.index_select(-2, second)


def power(values: Tensor, exponent: float) -> Tensor:
    """`|values| ** exponent`, with a finite gradient at zero."""
    if exponent == 2:
        return values.square()
    if exponent >= 1:
        return values.abs() if exponent == 1 else values.abs() ** exponent
    return torch.where(values != 0, values.abs().clamp(min=1e-30) ** exponent, 0)


class Scope:
    """What can be compared, and with what weight.

    Args:
        support: `(..., labels, strata, groups, K)` from 0 to 1; `K` may be 1.
        share: `(..., labels, strata, 1)`, the weight of each stratum's rows.
        included: `(labels, groups)`, the cells that the criterion covers. Each must be comparable.
    """

    def __init__(self, support: Tensor, share: Tensor, included: Tensor) -> None:
        self.included = included & (included.sum(1, keepdim=True) > 1)
        self.support = support * self.included[:, None, :, None]
        self.share = share * self.included.any(1)[:, None, None]
        self.pair_support = torch.minimum(*pairs(self.support))
        self.comparable = self.pair_support.amax(-2)
        self.stratum_weight = self.share * self.comparable

    @cached_property
    def penalty_weights(self) -> Tensor:
        """Weights over (labels, strata, pairs) that sum to one in each column."""
        strata = divide(self.stratum_weight, self.stratum_weight.sum((-3, -2), keepdim=True))
        return divide(self.pair_support, self.pair_support.sum(-2, keepdim=True)) * strata[..., None, :]

    @cached_property
    def gap_weights(self) -> Tensor:
        """Weights that average one chosen pair per stratum over the strata of each label."""
        return self.pair_support * divide(self.share, self.stratum_weight.sum(-2, keepdim=True))[..., None, :]

    @cached_property
    def left_out(self) -> Tensor:
        """The share of rows in strata that cannot be compared."""
        return 1 - (self.stratum_weight.sum((-3, -2)) / self.share.sum((-3, -2))).amin(-1)

    @cached_property
    def stranded(self) -> Tensor:
        """`(..., labels, groups)`: covered cells that meet no other group in any stratum."""
        met = (self.support * self.stratum_weight[..., None, :]).sum(-3) > 0
        return self.included & ~met.all(-1)

    @cached_property
    def defined(self) -> Tensor:
        return ~self.stranded.flatten(-2).any(-1) & (self.left_out <= MOST_ROWS)


class Distances:
    """Differences between pairs of groups, `(..., labels, strata, pairs, K)`. Leading axes are heads."""

    def __init__(self, differences: Tensor, scope: Scope, exponent: float = 2) -> None:
        self.differences, self.scope, self.exponent = differences, scope, exponent

    def _if_defined(self, values: Tensor) -> Tensor:
        return torch.where(self.scope.defined, values, math.nan)

    def penalty(self) -> Tensor:
        """The mean over pairs and strata, summed over columns. What cannot be compared adds nothing."""
        return (self.scope.penalty_weights * power(self.differences, self.exponent)).sum((-4, -3, -2, -1))

    def residuals(self) -> Tensor:
        """`(..., terms)`, linear in the differences, whose squares sum to the squared penalty."""
        return (self.scope.penalty_weights.sqrt() * self.differences).flatten(-4)

    def _widest(self, values: Tensor) -> Tensor:
        """`(..., labels, K)`: the mean over strata of the largest value among pairs."""
        weighted = self.scope.gap_weights * values
        return (weighted[..., 0, :] if weighted.shape[-2] == 1 else weighted.amax(-2)).sum(-2)

    def gap(self) -> Tensor:
        return self._if_defined(self._widest(self.differences.abs()).amax((-2, -1)))

    def worst_stratum(self) -> Tensor:
        weights = self.scope.pair_support * (self.scope.share > 0)[..., None, :]
        return self._if_defined((weights * self.differences.abs()).amax((-4, -3, -2, -1)))

    def ratio(self) -> Tensor:
        return torch.full_like(self.differences[..., 0, 0, 0, 0], math.nan)

    def excess(self, bound: Bound) -> Tensor:
        """`(..., constraints)`, all at most zero where the bound is met."""
        return self._widest(self.differences.abs()).flatten(-2) - bound.value


class Means(Distances):
    """The groups' means, `(..., labels, strata, groups, K)`.

    `favorable` maps the means to those whose ratio counts: the rates of the good outcome.
    """

    def __init__(self, means: Tensor, scope: Scope, exponent: float = 2, favorable: int | None = None) -> None:
        first, second = pairs(means)
        super().__init__(first - second, scope, exponent)
        self.means, self.favorable = means, favorable

    def _favorable_means(self, means: Tensor) -> Tensor:
        if self.favorable is not None and means.shape[-1] > 1:
            return means[..., self.favorable, None]
        return 1 - means if self.favorable == 0 else means

    def _ends(self, chooser: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        """`(..., labels, K)`: the lower and higher of `means`, averaged over the widest pairs of `chooser`."""
        lead = torch.sub(*pairs(chooser))
        weights = self.scope.gap_weights
        if lead.shape[-2] > 1:
            widest = torch.where(weights > 0, weights * lead.abs(), -1).argmax(-2, keepdim=True)
            weights = weights * torch.zeros_like(lead).scatter_(-2, widest, 1)
        first, second = pairs(means)
        low, high = torch.where(lead > 0, second, first), torch.where(lead > 0, first, second)
        return (weights * low).sum((-3, -2)), (weights * high).sum((-3, -2))

    def ratio(self) -> Tensor:
        """The lowest mean over the highest, for the worst label and column. NaN for 0 / 0 or a negative mean."""
        means = self._favorable_means(self.means)
        low, high = self._ends(means, means)
        ratios = torch.where((low >= 0) & (high > 0), low / high, math.nan)
        return self._if_defined(torch.where(self.scope.included.any(1)[:, None], ratios, 1).amin((-2, -1)))

    def excess(self, bound: Bound, means: Tensor | None = None) -> Tensor:
        """As for any distance. Given other `means`, the linear piece that is active here, evaluated there."""
        chooser, means = self.means, self.means if means is None else means
        factor, allowed = (bound.value, 0.0) if bound.on_ratio else (1.0, bound.value)
        if bound.on_ratio:
            chooser, means = self._favorable_means(chooser), self._favorable_means(means)
        if means.shape[-3] > 1:
            low, high = self._ends(chooser, means)
            return (factor * high - low).flatten(-2) - allowed
        # With one stratum every ordered pair is its own smooth constraint.
        first, second = pairs(means)
        weights = self.scope.gap_weights
        both = [weights * (factor * first - second), weights * (factor * second - first)]
        return torch.cat(both, -2).flatten(-4) - allowed
