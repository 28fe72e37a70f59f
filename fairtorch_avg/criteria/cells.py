"""From additive sums to the local sums that are compared between groups."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from ..sample import ALL, Rows
from .placement import Placement


def divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """A quotient whose value and gradient stay finite. Callers mask the entries with no denominator."""
    return numerator / torch.where(denominator > 0, denominator, 1)


class Cells:
    """Local sums of per-row values, in a table of (labels, strata, groups).

    `accumulate` is additive over batches and processes, and `finish` is linear. `census` is the additive
    sum that describes the rows themselves; pass a merged one to finish merged sums.
    """

    def __init__(self, placement: Placement, rows_per_weight: float = 1.0, census: Tensor | None = None) -> None:
        self.placement = placement
        self.census = self._take_census() if census is None else census
        self.share = placement.stratum_weights(self.census[..., 0])
        self._kept: Rows = ALL
        if placement.grid is not None:
            self._kept = (self.share.sum(0) > 0).nonzero()[:, 0]
            self.share = self.share[:, self._kept]
        self._local = self._smooth(self.census)
        self.mass = self._local if placement.positions is None else self._local[..., :1]
        self.rows_per_weight = rows_per_weight

    @property
    def _dimensions(self) -> int:
        return 0 if self.placement.positions is None else self.placement.positions.shape[1]

    def _take_census(self) -> Tensor:
        placement = self.placement
        if placement.share is None and placement.weight is None and not placement.is_kernel:
            counts = placement.index[:, 0].bincount(minlength=math.prod(placement.shape))
            return counts.double().reshape(*placement.shape, 1)
        ones = torch.ones(1, 1, dtype=torch.float64, device=placement.index.device).expand(len(placement.index), 1)
        return self.accumulate(ones if placement.positions is None else torch.cat([ones, placement.positions], 1))

    def _smooth(self, sums: Tensor, power: int = 1) -> Tensor:
        return sums if self.placement.grid is None else self.placement.smooth(sums, power)[..., self._kept, :, :]

    def _factors(self, rows: Rows, dtype: torch.dtype) -> list[Tensor]:
        positions = self.placement.positions
        return [] if positions is None else list(positions[rows].to(dtype).T)

    def accumulate(self, values: Tensor, rows: Rows = ALL) -> Tensor:
        """Additive sums of `(..., rows, K)` values."""
        sums = [self.placement.add(values, rows)]
        sums += [self.placement.add(values * factor[:, None], rows) for factor in self._factors(rows, values.dtype)]
        return torch.cat(sums, -1) if len(sums) > 1 else sums[0]

    def finish(self, sums: Tensor) -> Tensor:
        """Local sums, `(..., labels, strata, groups, K)`. Divided by `mass` they are the means to compare."""
        return self._finish(sums)[0]

    def sums(self, values: Tensor, rows: Rows = ALL) -> Tensor:
        return self.finish(self.accumulate(values, rows))

    def histogram(self, column: Tensor, width: int) -> Tensor:
        """As `sums`, for the one-hot matrix of each row's `column` below `width`."""
        factors = [None, *self._factors(ALL, torch.float64)]
        return self.finish(torch.cat([self.placement.add_by_column(f, column, width) for f in factors], -1))

    def support(self, mass: Tensor) -> Tensor:
        """How far, from 0 to 1, a cell of this mass can be compared. Kernel windows fade in, to mute the tails."""
        if self.placement.is_kernel:
            return ((mass * self.rows_per_weight - 2.5) / 5).clamp(0, 1)
        return (mass > 0).to(mass.dtype)

    @cached_property
    def _geometry(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each group's local mean position, the pooled one, and the inverse within-group covariance."""
        moments = self._local.unflatten(-1, (1 + self._dimensions, -1))
        first = moments[..., 0, 1:]
        centre = divide(first, self.mass)
        total = self.mass.sum(-2, keepdim=True)
        scatter = (moments[..., 1:, 1:] - centre[..., None] * first[..., None, :]).sum(-3, keepdim=True)
        ridge = (1e-9 * total[..., None] + 1e-30) * torch.eye(self._dimensions, device=total.device)
        return centre, divide(first.sum(-2, keepdim=True), total), torch.linalg.inv(scatter + ridge)

    def _finish(self, sums: Tensor) -> tuple[Tensor, Tensor | None]:
        local = self._smooth(sums)
        if not self._dimensions:
            return local, None
        centre, pooled, inverse = self._geometry
        blocks = local.double().unflatten(-1, (1 + self._dimensions, -1))
        plain = blocks[..., 0, :]
        covariance = (blocks[..., 1:, :] - centre[..., None] * plain[..., None, :]).sum(-3, keepdim=True)
        slope = (inverse[..., None] * covariance[..., None, :, :]).sum(-2)
        return plain - self.mass * ((centre - pooled)[..., None] * slope).sum(-2), slope

    def residual_products(
        self, numerator: Tensor, denominator: Tensor | None, overlap: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Per cell, the sums by squared weights of squared residuals and of squared denominators.

        With `overlap`, the rows' `(n, groups)` memberships, they are the sums of products over the rows that two
        groups share, and have a second group axis.
        """
        denominator = torch.ones_like(numerator) if denominator is None else denominator
        (top, top_slope), (bottom, bottom_slope) = (self._finish(self.accumulate(v)) for v in (numerator, denominator))
        mean = divide(top, bottom)
        # A residual is a per-cell linear form in these per-row terms.
        terms, form = [numerator, denominator], [torch.ones_like(mean), -mean]
        if top_slope is not None and bottom_slope is not None:
            slope = top_slope - mean[..., None, :] * bottom_slope
            terms += [
                torch.ones_like(numerator),
                *(f[:, None].expand_as(numerator) for f in self._factors(ALL, numerator.dtype)),
            ]
            form += [(slope * self._geometry[1][..., None]).sum(-2), *(-slope).unbind(-2)]
        stacked, forms = torch.stack(terms, -1), torch.stack(form, -1)
        products = stacked[..., None] * stacked[..., None, :]
        left = right = forms
        if overlap is not None:
            products = overlap[:, :, None, None, None] * products[:, None]
            left, right = forms[..., None, :, :], forms[..., None, :, :, :]
        sums = self._smooth(self.placement.add(products.flatten(1), power=2), power=2).unflatten(-1, products.shape[1:])
        return (left[..., None] * sums * right[..., None, :]).sum((-1, -2)), sums[..., 1, 1]
