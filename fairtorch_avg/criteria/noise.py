"""Sampling noise in the groups' means: taking it out of a loss, and telling how large a gap it makes."""

from __future__ import annotations

import torch
from torch import Tensor

from .cells import Cells, divide
from .contrast import Scope, pairs
from .part import Part


def _centred(numerator: Tensor, denominator: Tensor | None) -> Tensor:
    """Shift every mean by the same amount, so that sums of squares keep their digits for values near 1e9."""
    if denominator is None:
        return numerator - numerator.detach().mean(-2, keepdim=True)
    return numerator - denominator * divide(*(t.detach().sum(-2, keepdim=True) for t in (numerator, denominator)))


def debiased_penalty(part: Part, numerator: Tensor, denominator: Tensor | None) -> Tensor:
    """The mean squared difference between groups, less an estimate of each difference's variance."""
    cells = part.cells
    numerator = _centred(numerator, denominator)
    mass = cells.mass if denominator is None else cells.sums(denominator)
    overlap = part.attribute.indicators() if part.attribute.codes.shape[1] > 1 else None
    scatter, squares = cells.residual_products(numerator, denominator, overlap)
    shared: Tensor | float = 0.0
    if overlap is not None:
        covariance = divide(scatter, mass[..., None, :] * mass[..., None, :, :] - squares)
        first, second = torch.triu_indices(overlap.shape[1], overlap.shape[1], 1, device=mass.device)
        shared = covariance[..., first, second, :]
        scatter, squares = (t.diagonal(dim1=-3, dim2=-2).transpose(-1, -2) for t in (scatter, squares))
    # A cell with one row has no variance to estimate, so it is left out.
    distinct = mass.square() - squares
    several = distinct.detach() > 1e-9 * squares.detach()
    scope = Scope(cells.support(mass.detach()) * several, cells.share[..., None], part.included)
    differences = torch.sub(*pairs(divide(cells.sums(numerator), mass)))
    noise = torch.add(*pairs(divide(scatter, distinct * several))) - 2 * shared
    return (scope.penalty_weights * (differences.square() - noise)).sum()


def noisy_means(cells: Cells, numerator: Tensor, denominator: Tensor | None) -> tuple[Tensor, Tensor]:
    """Seeded draws, along a first axis, of the cells' means around a common value; and the cells' mass.

    The terms are `(heads, n, K)`. Every head gets the same draws.
    """
    heads, mass = len(numerator), cells.mass if denominator is None else cells.sums(denominator)
    # Side by side, the heads share the sums that do not depend on them.
    top = _centred(numerator, denominator).mT.flatten(0, 1).T
    found = cells.residual_products(top, None if denominator is None else denominator.mT.flatten(0, 1).T, None)
    scatter, squares = (sums.unflatten(-1, (heads, -1)).movedim(-2, 0) for sums in found)
    spread = divide(squares, mass.square())
    pooled = divide(scatter.sum(-2, keepdim=True), (squares * (1 - spread)).sum(-2, keepdim=True))
    deviation = (pooled * spread).clamp(min=0).sqrt()
    # Draws go to groups by their rank in noise, so that names do not matter.
    rank, table = deviation.argsort(-2).argsort(-2), deviation.shape[1:]
    draws = max(min(2000, 40_000 // (table.numel() * table[-2])), 8)
    noise = torch.randn(draws, 1, *table, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return noise.to(deviation.device).take_along_dim(rank[None], -2) * deviation, mass
