"""Exact searches along one line after another, for when scores are too few or too coarse for derivatives."""

from __future__ import annotations

import math

import numpy as np

from ..criteria.contrast import Bound
from .boundary import Lines
from .coordinates import Coordinates
from .points import Array, Points

_PRICES = (0.1, 0.3, 1, 3, 10, 100)
_MOST_DIRECTIONS = 48


def search(lines: Lines, coordinates: Coordinates, axes: Array, bound: Bound, start: Points) -> Points:
    """Minimise the error plus a rising price for the excess over the bound. Returns the best head of each line."""
    problem, weights, visited = lines.problem, start.weights[0], [start]
    members, most = problem.members, _MOST_DIRECTIONS // (1 if lines.is_exact else 4)
    corners = np.eye(len(weights))[-most:]
    zero = np.eye(1, len(weights), len(members.backbones) if members.constants else 0)
    moves = coordinates.locate(corners) - coordinates.locate(zero)
    lengths = np.linalg.norm(moves, axis=1)
    order = [index for index in np.argsort(lengths) if lengths[index] > 1e-9]  # an order that no name affects
    steps = 0.1 * np.vstack([moves[order] / lengths[order, None], axes[:most]]) @ coordinates.basis.T

    def line(direction: Array) -> Points:
        if coordinates.nonnegative:
            return lines.measure(weights, direction - weights, (0, 0.5), 128, bound)
        reach = 0.75 if lines.is_exact else 0.2
        return lines.measure(weights, direction, (-reach, reach), 256, bound)

    for price in _PRICES:
        for direction in corners[order] if coordinates.nonnegative else steps:
            found = line(direction)
            found = found.take(found["error"] < problem.constant_error)
            if len(found):
                merit = np.nan_to_num(found["error"] + price * found["excess"], nan=math.inf).round(12)
                weights = found.weights[np.lexsort((np.abs(found.weights - weights).sum(1), merit))[0]]
                visited.append(found.best(bound))
        if Points.join(*visited).meets(bound):
            break
    return Points.join(*visited)
