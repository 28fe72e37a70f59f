"""Exact solutions when both the unfairness and the error are quadratic in the weights."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from scipy.optimize import nnls

from ..criteria.contrast import Bound
from .cuts import LinearMeans, shortest_within
from .points import Array, Points
from .route import MARGIN, Route, inside, spread_evenly

_WEAKEST_LEVER = 1e-7  # a direction that moves the gap less than this per unit of error is rounding noise
_NEARLY_ZERO = 1e-10


class RidgePath:
    """Minimises `|offset + slopes @ z|^2 + lam * |z|^2` for every `lam`, from one decomposition."""

    def __init__(self, offset: Array, slopes: Array) -> None:
        left, strengths, directions = np.linalg.svd(slopes, full_matrices=False)
        felt = strengths > _WEAKEST_LEVER
        self.strengths, self.directions, self.pull = strengths[felt], directions[felt], offset @ left[:, felt]
        self.total = offset @ offset

    def at(self, lambdas: Array) -> Array:
        return -(self.pull * self.strengths / (self.strengths**2 + lambdas[:, None])) @ self.directions

    def unfairness(self, lambdas: Array) -> Array:
        left = self.pull * lambdas[:, None] / (self.strengths**2 + lambdas[:, None])
        return (left**2).sum(1) + max(self.total - self.pull @ self.pull, 0)


class QuadraticRoute(Route):
    """Demographic parity, equalized odds, their conditional forms and mixes, on linear scores."""

    @cached_property
    def _path(self) -> RidgePath:
        return RidgePath(self.penalty_rows @ self.coordinates.centre, self.penalty_rows @ self.coordinates.basis)

    def _on_simplex(self, lambdas: Array) -> Array:
        # The nonnegative u that minimises u'Hu + (sum(u) - 1)^2 is proportional to the minimiser on the simplex.
        values, vectors = np.linalg.eigh(self.coordinates.form)
        root = (vectors * np.sqrt(values.clip(0))).T
        unit = math.sqrt(np.diag(self.coordinates.form).min().clip(0) + self.problem.target_variance) or 1.0
        system = np.vstack([self.penalty_rows, root / unit, np.ones(len(root))])
        wanted = np.eye(len(system))[-1]
        solutions = []
        for lam in lambdas.clip(_NEARLY_ZERO):
            system[: len(self.penalty_rows)] = self.penalty_rows / (unit * math.sqrt(lam))
            solutions.append(nnls(system, wanted, maxiter=100 * len(root))[0])
        return self.coordinates.tidy(np.array(solutions))

    def solve(self, lambdas: Array) -> Points:
        simplex = self.coordinates.nonnegative
        weights = self._on_simplex(lambdas) if simplex else self.coordinates.weights(self._path.at(lambdas))
        return self.problem.measure(weights).having({"lambda": lambdas})

    def default_lambdas(self) -> Array:
        strengths = self._path.strengths**2 if len(self._path.strengths) else np.ones(1)
        if self.coordinates.nonnegative:
            trial = np.geomspace(strengths.max() * 1e-6, strengths.max() * 1e3, 37)
            return spread_evenly(trial, ((self._on_simplex(trial) @ self.penalty_rows.T) ** 2).sum(1), self.count)
        trial = np.geomspace(strengths.min() * 1e-4, strengths.max() * 1e4, 400)
        return spread_evenly(trial, self._path.unfairness(trial), self.count)

    def meet(self, bound: Bound, front: Points) -> Points:
        problem, coordinates = self.problem, self.coordinates
        # Only a ratio depends on the origin, which would cost a gap its digits if targets are huge.
        origin = problem.members.origin if bound.on_ratio else 0.0
        unit = math.sqrt(problem.target_variance) or 1.0
        at, along = problem.coefficients(coordinates.centre[None]), problem.coefficients(unit * coordinates.basis.T)
        models = [
            LinearMeans(
                problem.compare_sums(part, problem.score_sums(part.cells, at, origin)[0]),
                problem.compare_sums(part, problem.score_sums(part.cells, along)).means,
            )
            for part in problem.parts
        ]
        limits = (-unit * coordinates.basis, coordinates.centre) if coordinates.nonnegative else None
        tolerance = max(MARGIN / 2 * (unit if bound.on_ratio else bound.value), 1e-12 * unit)
        x, converged = shortest_within(models, inside(bound), limits, 1e-6 * unit, tolerance)
        found = problem.measure(coordinates.weights(unit * x[None])).having({"converged": converged})
        return found if found.meets(bound) else self.close_in(bound, Points.join(front, found))
