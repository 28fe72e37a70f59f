"""From additive sums to the local sums that are compared between groups."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..sample import ALL, Rows
from .placement import Placement

_CHUNK_VALUES = 1 << 19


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
        self._kept: Rows = ALL
        if placement.grid is not None:
            self._kept = (placement.stratum_weights(self.census[..., 0]).sum(0) > 0).nonzero()[:, 0]
        self._local = self._smooth(self.census)
        self.mass = self._local if placement.positions is None else self._local[..., :1]
        self.rows_per_weight = rows_per_weight

    @cached_property
    def share(self) -> Tensor:
        return self.placement.stratum_weights(self.census[..., 0])[:, self._kept]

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

    def _over_chunks(self, summed: Callable[[slice], Tensor], like: Tensor, copies: int = 1) -> Tensor:
        """Add up sums of a few rows at a time, which need `copies` temporaries of their share of `like`."""
        count = len(self.placement.index)
        # A chunk smaller than the table would spend its time on the table. Autograd would keep every chunk anyway.
        size = max(_CHUNK_VALUES * count // max(like.numel() * copies, 1), math.prod(self.placement.shape), 4096)
        if count <= size or like.requires_grad or not like.is_cpu:
            return summed(ALL)
        total = summed(slice(size))
        for start in range(size, count, size):
            total += summed(slice(start, start + size))
        return total

    def accumulate(self, values: Tensor, rows: Rows = ALL) -> Tensor:
        """Additive sums of `(..., rows, K)` values."""

        def summed(values: Tensor, rows: Rows) -> Tensor:
            sums = [self.placement.add(values, rows)]
            sums += [self.placement.add(values * f[:, None], rows) for f in self._factors(rows, values.dtype)]
            return torch.cat(sums, -1) if len(sums) > 1 else sums[0]

        if rows is not ALL:
            return summed(values, rows)
        return self._over_chunks(lambda rows: summed(values if rows is ALL else values[..., rows, :], rows), values)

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
        top, slope = self._finish(self.accumulate(numerator))
        bottom, bottom_slope = (self.mass, None) if denominator is None else self._finish(self.accumulate(denominator))
        mean = divide(top, bottom)
        # A residual is a per-cell linear form in the row's numerator, denominator and, with a slope, 1 and position.
        form = [torch.ones_like(mean), -mean]
        if slope is not None:
            slope = slope if bottom_slope is None else slope - mean[..., None, :] * bottom_slope
            form += [(slope * self._geometry[1][..., None]).sum(-2), *(-slope).unbind(-2)]
        given, width = [numerator] if denominator is None else [numerator, denominator], numerator.shape[-1]
        first, second, places = _distinct_pairs(width, len(given), len(form))

        def summed(rows: slice) -> Tensor:
            own = [term[rows].T for term in given]  # rows last, as they are added up
            shared = torch.stack([torch.ones_like(own[0][0]), *self._factors(rows, numerator.dtype)])
            columns = torch.cat([*own, shared])
            products = columns[first] * columns[second]
            if overlap is not None:
                products = overlap[rows].T[:, None] * products
            return self.placement.add(products.flatten(0, -2).T, rows, power=2).unflatten(-1, products.shape[:-1])

        copies = 3 * len(first) // width * (1 if overlap is None else overlap.shape[1])
        sums = self._over_chunks(summed, numerator, copies)
        sums = self._smooth(sums.flatten(3), power=2).unflatten(-1, sums.shape[3:])
        sums = sums[..., places].unflatten(-1, (width, len(form), len(form)))
        left = right = forms = torch.stack(torch.broadcast_tensors(*form), -1)
        if overlap is not None:
            left, right = forms[..., None, :, :], forms[..., None, :, :, :]
        return (left[..., None] * sums * right[..., None, :]).sum((-1, -2)), sums[..., 1, 1]


def _distinct_pairs(width: int, given: int, terms: int) -> tuple[list[int], list[int], list[int]]:
    """The two columns of each distinct product of a residual's terms, and their `(width, terms, terms)` table, flat.

    The columns are `width` numerators, as many denominators if two terms are `given`, 1, and the positions.
    """
    one = given * width
    found: dict[tuple[int, int], int] = {}
    places = []
    for column in range(width):
        own = [column, one if given == 1 else width + column, *range(one, one + terms - 2)]
        places += [found.setdefault((min(a, b), max(a, b)), len(found)) for a in own for b in own]
    return [a for a, _ in found], [b for _, b in found], places
