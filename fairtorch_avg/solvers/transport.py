"""The Wasserstein distance, for a head in which each group bends the same base score with its own ramps.

With the rows kept in the order of that score, the groups' quantile functions are linear in the weights and the
area between them bounds the distance from above, exactly so for rising bends. That makes the problem convex.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from ..criteria.contrast import Bound
from ..criteria.ranks import upper_pairs
from ..ramps import Ramps, own_ramps
from .matching import Matching
from .points import Array, Points, to_array
from .problem import Problem
from .quantiles import Quantiles, group_quantiles
from .route import Route, inside, spread_evenly

_BAND_VALUES, _MOST_BANDS, _BANDS_PER_SLOT = 1 << 16, 512, 4
_RAMP_RIDGE = 0.02  # of one row: enough to settle what no row decides
_SURVEY = np.geomspace(0.1, 3000, 8)
_NEAR_PARITY = np.array([1 / 4, 1 / 16, 1 / 64])
_MARGIN = 1e-4
_TOLERANCE, _ROUGHLY = 1e-3, 2e-2
_RESCALINGS = 6


class _Bend(NamedTuple):
    """One group's functions of the base score, in coordinates `z` whose squares sum to the squared error."""

    curves: Array  # (bands, slots): each coordinate's quantile function
    moves: Array  # (slots, members): its change to the weights
    one: Array  # the coordinates of the constant 1
    base: Array  # of the base score less the origin
    target: Array  # of the best fit to the target less the origin
    freedom: Array  # how far the rows, not the ridge, decide each coordinate


def _bend(problem: Problem, ramps: Ramps, group: Quantiles, bands: int, slots: int) -> _Bend:
    members, knots = problem.members, ramps.knots[group.group]
    own = members.bending(group.group)
    # The member `low + q * (high - low)` loads on one feature, `q`.
    features = problem.loading[own].abs().argmax(1)
    sums = to_array(problem.moments.gram[features]) / problem.sample.total
    products = sums[:, to_array(features)]
    ridge = (np.arange(len(own)) > 1) * _RAMP_RIDGE * products[0, 0] / group.rows
    root = np.linalg.cholesky(products + np.diag(ridge))
    # Groups with fewer knots are filled up with coordinates that do nothing.
    fill = np.eye(slots, len(own))
    whiten, (one, *line) = fill @ np.linalg.inv(root), root[:2] @ fill.T
    level = knots[0] if knots else float(group.scores.mean())
    base = (level - members.origin) * one + ((knots[-1] - level) * line[0] if knots else 0)

    table, scores, edges = Ramps((), (knots,)).table(), group.scores[:, None], np.linspace(0, 1, bands + 1)
    values = torch.cat([torch.ones_like(scores), own_ramps(scores, table.new_ones(1, 1), table)], 1)
    moves = np.zeros((slots, len(members.names)))
    moves[:, own] = whiten / (members.high - members.low)
    moves[:, len(members.backbones)] = -moves.sum(1)  # `constant low` keeps the sum at one, and moves no score
    return _Bend(
        group.means(values, edges) @ whiten.T,
        moves,
        one,
        base,
        whiten @ sums[:, -1],
        np.diag(whiten @ products @ whiten.T),
    )


class TransportRoute(Route):
    """Its `z` is `(covered groups, slots)`, and zero where all those groups get their common mean."""

    count = 20

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        ramps = problem.members.ramps
        assert ramps is not None
        self._base = np.pad(ramps.base, (0, len(problem.members.names) - len(ramps.base)))
        groups = group_quantiles(problem, self._base)
        self._pair_count, slots = math.comb(len(groups), 2), 1 + max(map(len, ramps.knots))
        bands = max(min(_BAND_VALUES // self._pair_count, _MOST_BANDS), _BANDS_PER_SLOT * slots)
        bends = _Bend(*map(np.stack, zip(*(_bend(problem, ramps, g, bands, slots) for g in groups), strict=True)))
        gain = bends.target - bends.base
        # The base score has already fitted each group's level and slope.
        wanted = bends.base + gain * self._trust(np.square(gain).sum(), bends.freedom[:, 2:].sum())
        mean = bends.one * (bends.one * wanted).sum() / np.square(bends.one).sum()
        self._moves, self._base_z = bends.moves, bends.base - mean
        self._matching = Matching(bends.curves, wanted - mean)

    def _trust(self, gain: float, freedom: float) -> float:
        """James and Stein's share of the ramps' gain in accuracy that is not the fit of noise."""
        problem, options = self.problem, self.problem.options
        if not options.shrinkage or (options.shrinkage == "auto" and options.lambdas is not None) or gain <= 0:
            return 1.0
        noise = self._base @ problem.error_form(problem.moments.gram) @ self._base / problem.sample.total
        return float(np.clip(1 - freedom * noise / problem.sample.effective_rows / gain, 0, 1))

    def _weights(self, z: Array) -> Array:
        return self.coordinates.tidy(self._base + np.tensordot(z - self._base_z, self._moves, 2))

    def _measured(self, z: list[Array], converged: bool | list[bool]) -> Points:
        return self.problem.measure(self._weights(np.array(z))).having({"converged": converged})

    def _at(self, lam: float) -> tuple[Array, bool]:
        if lam in (0, math.inf):
            return self._matching.wanted if lam else self._matching.nearest_equal(), True
        give = lam * self._pair_count / self.problem.parts[0].coefficient
        found = self._matching.solve(np.zeros(self._pair_count), give, _TOLERANCE)
        return found.z, found.converged

    def solve(self, lambdas: Array) -> Points:
        z, converged = map(list, zip(*map(self._at, lambdas), strict=True))
        return self._measured(z, converged).having({"lambda": lambdas})

    def default_lambdas(self) -> Array:
        survey = _SURVEY * self.problem.parts[0].coefficient
        gaps = np.array([self._matching.distances(self._at(lam)[0]).max() for lam in survey])
        even = spread_evenly(survey, gaps**2, self.count - len(_NEAR_PARITY))
        # Most of the way to parity is cheap, and even steps would skip the turn at which it becomes dear.
        return np.unique(np.append(even, even[1] * _NEAR_PARITY))

    def _real_distances(self, z: Array) -> Array:
        (part,) = self.problem.parts
        found = part.compare(self.problem.outputs(self._weights(z[None]))[0]).differences.flatten()
        return to_array(found[upper_pairs(torch.outer(part.included[0], part.included[0]))])

    def meet(self, bound: Bound, front: Points) -> Points:
        matching, aim = self._matching, inside(bound, _MARGIN).value
        equal = matching.nearest_equal()
        known = Points.join(front, self._measured([0 * equal, equal, matching.wanted], True))
        if known.take(-1).meets(bound) or not aim:
            return known.best(bound)
        match = matching.solve(np.full(self._pair_count, aim), 0, _ROUGHLY)
        for tolerance in (_ROUGHLY, _TOLERANCE):
            # Bands hide part of a pair's distance, and clipping removes part of it.
            seen, real = matching.distances(match.z), self._real_distances(match.z)
            match = matching.solve(aim * np.where(real > aim / 10, seen / real.clip(aim / 10), 1), 0, tolerance, match)
        z = match.z
        # The distances are proportional to the way from `equal`, unless scores are clipped.
        for _ in range(_RESCALINGS):
            found = self._measured([z], match.converged)
            known = Points.join(known, found)
            if found.meets(inside(bound)) and not found.meets(inside(bound, 10 * _MARGIN)):
                return known.best(bound)
            z = equal + (z - equal) * aim / max(found["gap"][0], aim / 2)
        return self.close_in(bound, known)
