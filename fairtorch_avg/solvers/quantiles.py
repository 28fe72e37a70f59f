"""Each group's quantile function of one score, and the knots at which a group may bend that score."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from ..criteria import DistributionParity
from ..criteria.ranks import Entries
from ..ramps import Ramps
from ..sample import rows_per_weight
from .coordinates import Coordinates
from .points import Array, to_array
from .problem import Problem

_MOST_RAMPS = 1000
_MOST_PIECES = 20
_ROWS_PER_PIECE = 4
_LATTICE, _NARROWEST_RAMP = 4096, 4
_TIED = 1e-4  # of the span between the constants


class Quantiles:
    """One group's rows in order of score. `rows` is how many they count for."""

    def __init__(self, group: int, scores: Tensor, shares: Tensor, rows: float) -> None:
        self.group, self.rows = group, rows
        self.scores, order = scores.cpu().sort()
        self._shares = shares.cpu()[order]
        self._levels = np.append(0, to_array(self._shares).cumsum())

    def means(self, values: Tensor, edges: Array) -> Array:
        """`(bands, K)`: the means of `(rows, K)` values, in order of score, between shares of the group's weight."""
        shares, levels = to_array(self._shares), self._levels
        totals = (np.append(0, (column * shares).cumsum()) for column in to_array(values).T)
        sums = [np.diff(np.interp(edges, levels, total)) for total in totals]
        return np.stack(sums, 1) / np.diff(edges)[:, None]

    def at(self, levels: Array) -> Array:
        """The scores of the rows that hold these shares."""
        return to_array(self.scores)[np.searchsorted(self._levels[1:-1], levels.round(12) + 1e-13)]


def group_quantiles(problem: Problem, weights: Array) -> list[Quantiles]:
    """Of one head's scores, for each group that the goal covers."""
    (part,) = problem.parts
    entries = Entries(part)
    scores = problem.scores(weights[None])[0, entries.row, 0]
    whole, masses = problem.sample.weight_sums[2], part.cells.mass.flatten().tolist()
    found = []
    for group in part.included[0].nonzero()[:, 0].tolist():
        own, mass = entries.cell == group, masses[group]
        shares = entries.share[own]
        rows = mass * rows_per_weight(mass, float((mass * shares).square().sum()), whole)
        found.append(Quantiles(group, scores[own], shares, rows))
    return found


def ramps_suit(problem: Problem) -> bool:
    """Whether the best head is a rising function of one score in each group, which the weights are free to follow."""
    head, options, notion = problem.head, problem.options, problem.parts[0].notion
    return (
        head.group_aware
        and head.constants
        and not head.nonnegative
        and head.width == 1
        and (options.solver, options.loss) == ("auto", "squared")
        and len(problem.parts) == 1
        and isinstance(notion, DistributionParity)
        and (notion.distance, notion.of, notion.given, notion.given_target)
        == ("wasserstein", "predictions", None, False)
        and notion.grouping != "membership"
    )


def lay_ramps(problem: Problem) -> Ramps:
    """Knots at the same quantiles, in every group, of the most accurate head that has no ramps."""
    members, coordinates = problem.members, Coordinates.of(problem)
    base = coordinates.tidy(coordinates.centre)
    groups = group_quantiles(problem, base)
    levels = _knot_levels(min(group.rows for group in groups), _MOST_RAMPS // len(groups))
    knots = {group.group: _knots(group, levels, members.low, members.high - members.low) for group in groups}
    return Ramps(tuple(base.tolist()), tuple(knots.get(group, ()) for group in range(len(members.groups))))


def _knot_levels(rows: float, allowed: int) -> Array:
    """The inner knots' quantiles: pairs of neighbouring rows of the smallest group."""
    rows = round(rows, 6)  # a sum of weights
    pieces = max(min(int(rows / _ROWS_PER_PIECE), int(4.5 * rows**0.2), _MOST_PIECES, allowed // 2), 1)
    between = np.round(np.arange(1, pieces) / pieces * rows)
    # A sample's quantile function is a staircase, which the other groups can match only with steps of their own.
    return np.concatenate([between - 0.5, between + 0.5]) / rows


def _knots(group: Quantiles, levels: Array, low: float, span: float) -> tuple[float, ...]:
    """Each knot is next to a row, which pins its output: a knot between rows could spike unseen.

    They lie on a lattice, so that no ramp is steep enough to magnify rounding and no knot is a row's own score.
    """
    ends = to_array(group.scores[[0, -1]])
    if np.ptp(ends) <= _TIED * span:
        return ()  # its rows say nothing of a slope, and a line through them would fling other scores far off
    spacing = span * 2.0 ** math.floor(math.log2(np.ptp(ends) / span / _LATTICE))
    first, last, *inner = np.round((np.append(ends, np.sort(group.at(levels))) - low) / spacing)
    nodes = [first - 1]
    for node in inner:
        if nodes[-1] + _NARROWEST_RAMP <= node <= last - _NARROWEST_RAMP:
            nodes.append(node)
    return tuple(float(low + spacing * node) for node in (*nodes, last + 1))
