"""What every way of solving offers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from ..criteria.contrast import Bound
from .coordinates import Coordinates
from .cuts import least_norm
from .points import Array, Points, to_array
from .problem import Problem

MARGIN = 2e-6  # of the bound: keeps a head on the right side of it after float32 rounding
Test = Callable[[Points], NDArray[np.bool_]]


def inside(bound: Bound, margin: float = MARGIN) -> Bound:
    """A slightly stricter bound."""
    return Bound(min(bound.value * (1 + margin), 1), True) if bound.on_ratio else Bound(bound.value * (1 - margin))


def within(bound: Bound) -> Test:
    return lambda points: points.shortfall(inside(bound)) <= 0


def spread_evenly(lambdas: Array, unfairness: Array, count: int) -> Array:
    """Zero, infinity and lambdas between whose root unfairness is evenly spaced, given a rising sample of both."""
    position = np.maximum.accumulate(np.sqrt(np.nan_to_num(unfairness).clip(0)))
    levels = np.linspace(position[0], position[-1], count)[1:-1]
    between = np.exp(np.interp(levels, position, np.log(lambdas)))
    return np.unique(np.concatenate([[0], between, [math.inf]]))


class Route:
    count = 50

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.coordinates = Coordinates.of(problem)

    def solve(self, lambdas: Array) -> Points:
        """The minimisers of `unfairness + lam * error`."""
        raise NotImplementedError

    def default_lambdas(self) -> Array:
        raise NotImplementedError

    def front(self) -> Points:
        chosen = self.problem.options.lambdas
        return self.solve(self.default_lambdas() if chosen is None else np.array(chosen))

    def meet(self, bound: Bound, front: Points) -> Points:
        """The most accurate head found within the bound, or else the nearest to it."""
        return self.close_in(bound, front)

    def close_in(self, bound: Bound, points: Points) -> Points:
        """The best of `points`, moved towards the nearest more accurate one for as long as the bound holds."""
        best = points.best(bound)
        better = points.take(points["error"] < best["error"])
        if not best.meets(bound) or not len(better):
            return best
        nearest = better.take(better.shortfall(bound).argmin())
        return Points.join(best, self.towards(best, nearest, within(bound))).best(bound)

    def towards(self, start: Points, end: Points, passes: Test) -> Points:
        """The last head that passes on the way from one point to another."""
        step, tidy = end.weights - start.weights, self.coordinates.tidy
        found = self.last_passing(passes, lambda t: self.problem.measure(tidy(start.weights + t[:, None] * step)))
        return found.having({"converged": start["converged"] & end["converged"]})

    def last_passing(self, passes: Test, at: Callable[[Array], Points]) -> Points:
        """The point `at(t)` with the largest `t` in [0, 1] that passes, by nested grids."""
        low, high = 0.0, 1.0
        steps, rounds = (64, 4) if self.problem.is_summable else (4, 7)
        for _ in range(rounds):
            grid = np.linspace(low, high, steps + 1)
            points = at(grid)
            last = np.flatnonzero(passes(points)).max(initial=0)
            low, high = grid[last], grid[min(last + 1, steps)]
            if low == high:
                break
        return points.take(last)

    def nearest_allowed(self, z: Array) -> Array:
        """The nearest coordinates whose weights are nonnegative, if they must be."""
        limits = self.coordinates.limits
        return z if limits is None else z + least_norm(limits[0], limits[1] - limits[0] @ z)

    @cached_property
    def penalty_rows(self) -> Array:
        """The `contrast_rows` of all the parts."""
        return np.vstack([self.contrast_rows(index) for index in range(len(self.problem.parts))])

    def contrast_rows(self, index: int) -> Array:
        """`(terms, members)`: for linear scores, the part's squared penalty is `|rows @ weights|^2`."""
        problem, part = self.problem, self.problem.parts[index]
        sums = problem.score_sums(part.cells, problem.loading)
        # Pairs of groups far outnumber the groups, so few members' pairs are worked on at once.
        batches = sums.split(problem.heads_at_once(on_rows=False))
        rows = torch.cat([problem.compare_sums(part, batch).residuals() for batch in batches])
        rows = rows.mul_(math.sqrt(part.coefficient)).T
        return to_array(torch.linalg.qr(rows, mode="r").R if len(rows) > rows.shape[1] else rows)
