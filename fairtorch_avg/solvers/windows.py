"""Pick one option per group, at the least total cost, so that their positions fit in a common window."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .points import Array

_COST_STEPS = 2**32  # rounding makes equal costs tie, whatever the order of the rows that were summed
_OPTION_BITS = 16
_EMPTY = 1 << 54
_FIRST_SLACK = _COST_STEPS // 128
_CLOSE_ENOUGH = _COST_STEPS // 2000
_CELLS_ACROSS = {1: (256, 4096), 2: (8, 64)}
_MOST_CELLS = 1 << 22
_LONGEST_SIDE = {1: 1 << 14, 2: 400}


class Windows:
    """`costs` is `(groups, options)`, from -1 to 1, and `positions` is `(axes, groups, options)`.

    `placed`, `(axes, groups)`, is false where a group need not fit in the window.
    """

    def __init__(self, costs: Array, positions: Array, placed: Array) -> None:
        self._positions, self._placed = positions, placed
        self._costs = np.rint(costs * _COST_STEPS).astype(np.int64)
        self._costs -= self._costs.min(1, keepdims=True)

    def unbounded(self) -> Array:
        """`(1, groups)`: each group's cheapest option."""
        return self._costs.argmin(1)[None]

    def spread(self, options: Array) -> float:
        """The side of the smallest window around one option per group."""
        positions = self._positions[:, range(len(options)), options]
        return max(float(np.ptp(along[placed])) for along, placed in zip(positions, self._placed, strict=True))

    def within(self, side: float) -> Array:
        """`(1, groups)`: the cheapest options in a window of that side, as far as its cells can tell; or none."""
        found, groups = np.zeros((0, len(self._costs)), np.int64), range(len(self._costs))
        for cells in _CELLS_ACROSS[len(self._placed)]:
            # A window of that many cells is small enough, and one with another cell holds all that is.
            tried = self.cheapest(side * (cells + 1) / cells, [cells, cells + 1])
            fitting = np.vstack([found, *(options for options in tried if self.spread(options) <= side)])
            costs = self._costs[groups, fitting].sum(1)
            found = fitting[np.argsort(costs, kind="stable")[:1]]
            if len(tried) and len(found) and costs.min() <= self._costs[groups, tried[-1]].sum() + _CLOSE_ENOUGH:
                break
        return found

    def cheapest(self, side: float, widths: Sequence[int]) -> Array:
        """`(windows, groups)`: the options for square windows of rising `widths`, in cells. The last has that `side`.

        Where that would take too many cells, they are made larger. If no options fit a window, there are none.
        """
        # An option that costs more by itself than some whole solution is in no better one, and most options do.
        most = self._costs.max()
        slack = _FIRST_SLACK if len(self._placed) > 1 else most
        while True:
            chosen = self._among(self._costs <= slack, side, widths)
            needed = self._costs[range(len(self._costs)), chosen[0]].sum() if len(chosen) else math.inf
            if slack >= min(needed, most):
                return chosen
            slack = min(needed, 4 * slack)

    def _among(self, allowed: Array, side: float, widths: Sequence[int]) -> Array:
        groups, options = allowed.nonzero()
        positions, placed = self._positions[:, groups, options], self._placed[:, groups]
        starts = np.searchsorted(groups, range(len(allowed)))
        low = np.maximum.reduce(np.minimum.reduceat(positions, starts, 1), 1, where=self._placed, initial=-math.inf)
        high = np.minimum.reduce(np.maximum.reduceat(positions, starts, 1), 1, where=self._placed, initial=math.inf)
        longest = min(_LONGEST_SIDE[len(low)], (_MOST_CELLS / len(allowed)) ** (1 / len(low)))
        steps = min(widths[-1], int(longest * side / ((high - low).max().clip(0) + 2 * side)))
        if steps < 1 or (low - high).max() >= side:
            return np.zeros((0, len(allowed)), np.int64)

        # The cells are counted from zero, so that what is left out does not move them.
        cells, first, last = (np.floor(values * (steps / side)).astype(np.int64) for values in (positions, low, high))
        cells, shape = (cells - (first - steps + 1)[:, None]) * placed, np.maximum(last - first + 2 * steps - 1, 1)
        inside = ((cells >= 0) & (cells < shape[:, None])).all(0)
        groups, options = groups[inside], options[inside]
        table = np.full((len(allowed), *shape), _EMPTY)
        index = np.ravel_multi_index((groups, *cells[:, inside]), table.shape)
        np.minimum.at(table.reshape(-1), index, self._costs[groups, options] << _OPTION_BITS | options)
        for axis, group in zip(*(~self._placed).nonzero(), strict=True):
            table[group] = table[group].min(axis, keepdims=True)
        return _best_windows(table, sorted({max(width * steps // widths[-1], 1) for width in widths}))


def _best_windows(table: Array, widths: Sequence[int]) -> Array:
    """`table` has each group's best cost and option in each cell, and is used up."""
    flat, width, best = table.reshape(len(table), -1), 1, []
    views = [table.swapaxes(0, axis) for axis in range(1, table.ndim)]
    for wanted in widths:
        while width < wanted:
            shift = min(width, wanted - width)
            for view in views:
                np.minimum(view[:-shift], view[shift:], out=view[:-shift])
            width += shift
        best.append(flat[:, flat.sum(0).argmin()].copy())
        if len(best) == 1 and best[0].max() == _EMPTY:
            return np.zeros((0, len(table)), np.int64)
    return np.array(best) & ((1 << _OPTION_BITS) - 1)
