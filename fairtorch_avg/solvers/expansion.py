"""Second-order models of a programme, each from one pass over the rows.

A row's terms depend on the weights through its score alone. So their values at the score and a little to either side
give the derivatives of every sum, whatever the statistic. Unlike autograd, differences also see how a sum bends
because rows cross a kink.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from .blocks import Blocks, SortedRows
from .points import Array, Evaluation, to_array
from .programme import Programme

_PIECE_SCORES = 1 << 15  # with more, a CPU maps every temporary afresh, which costs more than the arithmetic
_PIECE_PRODUCTS = 1 << 19
_GPU_PIECES = 32  # how many times larger a piece is there, where each call has a fixed cost
_MOST_POINTS = 32  # in one pass
_STENCIL = 1e-3  # of the target's spread


@dataclass(frozen=True)
class Expansions:
    """At each point `z`, the values and derivatives of the error and then of each residual.

    The values are exact. The derivatives are averages over scores up to `blur` away.
    """

    z: Array
    blur: Array
    values: Array
    slopes: Array
    curvatures: Array

    def take(self, index: Array) -> Expansions:
        return Expansions(*(field[index] for field in vars(self).values()))

    def join(self, other: Expansions) -> Expansions:
        return Expansions(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def objectives(self, prices: Array) -> Array:
        """`(prices, points)`: `error + price * |residuals|^2`, or infinity where an expansion is of no use."""
        usable = np.isfinite(self.curvatures).all((1, 2, 3))
        return np.where(usable, self.values[:, 0] + prices[:, None] * (self.values[:, 1:] ** 2).sum(1), np.inf)


class Expander:
    """Expands the cells' sums in the features' coefficients. What follows from the sums is cheap, and is
    differentiated by evaluating it on a small stencil.
    """

    def __init__(self, programme: Programme) -> None:
        self.programme, self.problem, self.rows = programme, programme.problem, SortedRows(programme.problem)
        size, count, device = programme.coordinates.size, self.problem.loading.shape[1], self.problem.sample.device
        self._step = _STENCIL * programme.score_scale
        self._pairs = first, second = np.triu_indices(size + 1)
        axes = self._step * np.eye(size + 1, size, -1)
        self._stencil = torch.as_tensor(axes[first] + axes[second], device=device)
        self._halved_squares = torch.as_tensor(1 - np.equal(*np.triu_indices(count)) / 2, device=device)

    def expand(self, z: Array, blur: Array) -> Expansions:
        if len(z) > _MOST_POINTS:
            half = len(z) // 2
            return self.expand(z[:half], blur[:half]).join(self.expand(z[half:], blur[half:]))
        programme, problem, delegates = self.programme, self.problem, self.rows.delegates
        weights = programme.weights((self._stencil.new_tensor(z)[:, None] + self._stencil).flatten(0, 1))
        coefficients = programme.coefficients(weights).unflatten(0, (len(z), -1))
        spacing = coefficients.new_tensor(blur)
        monomials = self._monomials((coefficients - coefficients[:, :1]) / spacing[:, None, None])
        (errors,), *statistics = (
            [(monomials @ term.flatten(2)).flatten(0, 1).unflatten(1, term.shape[2:]) for term in terms]
            for terms in self._summed_differences(coefficients[:, 0], spacing)
        )
        weight = problem.sample.weight
        error = (errors if weight is None else errors * weight[delegates, None]).sum((1, 2)) / problem.sample.total
        error += programme.error_without_rows(weights)
        comparisons = [
            problem.compare_sums(part, *(part.cells.sums(term, delegates) for term in terms))
            for part, terms in zip(problem.parts, statistics, strict=True)
        ]
        columns = torch.cat([error[:, None], Evaluation(error, problem.parts, comparisons).residuals()], 1)
        return Expansions(z, blur, *self._derivatives(to_array(columns.unflatten(0, (len(z), -1)).mT)))

    def _monomials(self, moves: Tensor) -> Tensor:
        """What multiplies each of the summed differences, for moves of the coefficients in units of the spacing."""
        by_feature = moves.movedim(-1, 0)
        squares = _pair_products(by_feature, by_feature).movedim(0, -1) * self._halved_squares
        return torch.cat([torch.ones_like(moves[..., :1]), moves / 2, squares], -1)

    def _derivatives(self, on_stencil: Array) -> tuple[Array, Array, Array]:
        (rows, columns), size = self._pairs, self._stencil.shape[1] + 1
        table = np.empty((*on_stencil.shape[:2], size, size))
        table[..., rows, columns] = table[..., columns, rows] = on_stencil
        first = (table[..., 1:] - table[..., :1]) / self._step
        second = (first[..., 1:, :] - first[..., :1, :]) / self._step
        return table[..., 0, 0], first[..., 0, :] - second.diagonal(0, -2, -1) * self._step / 2, second

    def _summed_differences(self, coefficients: Tensor, spacing: Tensor) -> list[list[Tensor]]:
        """For each of the programme's `row_terms`, `(heads, monomials, kinds, K)`."""
        heads, kind_count = len(coefficients), len(self.rows.delegates)
        shifts = torch.outer(spacing.new_tensor([-1, 0, 1]), spacing)[..., None] + self.problem.members.origin
        rows = min(_PIECE_SCORES // heads, _PIECE_PRODUCTS // len(self._halved_squares))
        totals: list[list[Tensor]] = []
        for blocks in self.rows.pieces(rows if spacing.is_cpu else rows * _GPU_PIECES):
            scores = (coefficients @ blocks.features.flatten(1) + shifts).view(3 * heads, -1, 1)
            found = _by_block(self.programme.row_terms(scores, blocks.outcomes.view(-1, 1)), blocks)
            totals = totals or [[sums.new_zeros(kind_count, *sums.shape[1:]) for sums in terms] for terms in found]
            for total, sums in zip(chain(*totals), chain(*found), strict=True):
                total.index_add_(0, blocks.kinds, sums)
        return [[total.unflatten(1, (heads, -1)).permute(1, 3, 0, 2) for total in terms] for terms in totals]


def _pair_products(left: Tensor, right: Tensor) -> Tensor:
    """`left[i] * right[j]` for `i <= j`, in the order of `torch.triu_indices`."""
    count = len(left)
    products = left.new_empty(count * (count + 1) // 2, *left.shape[1:])
    for index, into in enumerate(products.split(list(range(count, 0, -1)))):
        torch.mul(left[index], right[index:], out=into)
    return products


def _by_block(row_terms: list[list[Tensor]], blocks: Blocks) -> list[list[Tensor]]:
    """`(blocks, heads * K, monomials)`: the sums of each term, of its first difference times each feature, and of its
    second difference times each pair of features.
    """
    weighted = blocks.features * blocks.weight
    singles, pairs = weighted.permute(1, 2, 0), _pair_products(weighted, blocks.features).permute(1, 2, 0)

    def summed(term: Tensor) -> Tensor:
        below, at, above = term.mT.reshape(3, -1, *blocks.weight.shape).transpose(1, 2).unbind()
        second = (above + below).sub_(at, alpha=2)
        plain = blocks.weight[:, None].bmm(at.mT).mT  # five times as fast as the other way round
        return torch.cat([plain, (above - below).bmm(singles), second.bmm(pairs)], -1)

    return [[summed(term) for term in terms] for terms in row_terms]
