"""A search on the real gap, for when scores or groups are too few or too coarse for derivatives."""

from __future__ import annotations

import math

import numpy as np

from ..criteria.contrast import Bound
from .coordinates import Coordinates
from .points import Array, Points
from .problem import Problem

_ROUNDS = 24
_VALUES_PER_ROUND = 1 << 20
_FEWEST_HEADS, _MOST_HEADS = 24, 160
_FIRST_PRICE, _LAST_PRICE = 0.3, 10
_FIRST_REACH = 0.15
_KEPT_MOVES = 128


def search(problem: Problem, coordinates: Coordinates, directions: Array, bound: Bound, known: Points) -> Points:
    """The cross-entropy method on the error plus a rising price for the excess over the bound.

    Each round draws heads around the best so far, spread as those have lately moved; at first along `directions`,
    `(k, members)`. Returns each round's best head. The draws are seeded, so they depend on the directions alone.
    """
    cost = problem.sample.size * problem.members.width * (1 if problem.head.positive_rate is None else 8)
    count = min(max(_VALUES_PER_ROUND // (cost + problem.table_size), _FEWEST_HEADS), _MOST_HEADS)
    generator, kept = np.random.default_rng(0), max(count // 8, 6)

    def best_of(points: Points, excess: Array, price: float) -> Points:
        merit = np.where(problem.beats_constant(points), points["error"] + price * excess, math.inf)
        return points.take(np.argsort(merit.round(12), kind="stable")[:kept])

    elite = problem.measure(best_of(known, known.shortfall(bound).clip(0), _FIRST_PRICE).weights, bound=bound)
    centre, moves, visited = elite.weights.mean(0), _FIRST_REACH * directions, []
    for price in np.geomspace(_FIRST_PRICE, _LAST_PRICE, _ROUNDS):
        drawn = coordinates.tidy(centre + generator.standard_normal((count, len(moves))) @ moves)
        found = Points.join(elite, problem.measure(drawn, bound=bound))
        visited.append(found.best(bound))
        elite = best_of(found, found["excess"], price)
        latest = (elite.weights - centre) / math.sqrt(len(elite))
        centre, moves = elite.weights.mean(0), np.vstack([moves[-_KEPT_MOVES:], latest]) * math.sqrt(0.5)
    return Points.join(*visited)
