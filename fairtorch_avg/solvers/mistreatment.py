"""The global optimum of two-group disparate mistreatment on linear scores."""

from __future__ import annotations

import math

import numpy as np

from ..criteria.contrast import Bound
from .points import Array, Points
from .problem import Problem
from .route import Route, spread_evenly, within

_SHIFTS = (1e-12, 1e18)


class MistreatmentRoute(Route):
    """Minimises `d(z)^2 + lam * |z|^2`, where `d`, the difference between the groups' errors, is quadratic.

    The problem is not convex, but its dual in one multiplier `mu` is concave while `1 + mu * D` is positive
    semidefinite, and the root of `d(z(mu)) = lam * mu / 2` there is the global minimum.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        (part,), grams = problem.parts, problem.moments.parts[0].grams
        assert grams is not None
        first, second = (grams / part.cells.mass[..., None])[0, 0, part.included[0]]
        form = problem.error_form(first - second) / min(problem.members.width, 2)
        centre, basis = self.coordinates.centre, self.coordinates.basis
        form = form if centre @ form @ centre >= 0 else -form
        self._curvatures, self._axes = np.linalg.eigh(basis.T @ form @ basis)
        self._start, self._pull = float(centre @ form @ centre), self._axes.T @ basis.T @ form @ centre
        self._pole = -self._curvatures.min(initial=0)

    def _point(self, shift: Array) -> tuple[Array, Array, Array]:
        """`z`, `d(z)` and `mu`, where `1 / mu` is `shift` above the least value that keeps the dual concave."""
        z = -self._pull / (shift[:, None] + (self._pole + self._curvatures))
        return z, self._start + z @ (2 * self._pull) + z**2 @ self._curvatures, 1 / (shift + self._pole)

    def _weights(self, lambdas: Array, levels: Array) -> Array:
        """The weights at which `d` is `levels + lambdas * mu / 2`."""
        low, high = (np.full(len(levels), math.log(end)) for end in _SHIFTS)
        for _ in range(56):
            middle = (low + high) / 2
            _, difference, mu = self._point(np.exp(middle))
            above = difference > levels + lambdas * mu / 2
            low, high = np.where(above, low, middle), np.where(above, middle, high)
        z, difference, mu = self._point(np.exp(high))
        if self._pole > 1e-9:
            # If no root lies before the pole, the rest is made up along the axis that the pole frees.
            left = np.where(high < math.log(2 * _SHIFTS[0]), difference - levels - lambdas * mu / 2, 0).clip(0)
            z[:, 0] = np.copysign(np.sqrt(z[:, 0] ** 2 + left / self._pole), z[:, 0])
        return self.coordinates.weights(z @ self._axes.T)

    def solve(self, lambdas: Array) -> Points:
        weights = self._weights(lambdas / self.problem.parts[0].coefficient, np.zeros(len(lambdas)))
        return self.problem.measure(weights).having({"lambda": lambdas})

    def default_lambdas(self) -> Array:
        trial = (self._start or 1.0) * np.logspace(-8, 5, 131)
        return spread_evenly(trial, self.solve(trial)["unfairness"], self.count)

    def meet(self, bound: Bound, front: Points) -> Points:
        found = self.last_passing(within(bound), lambda t: self.problem.measure(self._weights(0 * t, t * self._start)))
        return found if found.meets(bound) else Points.join(front, found).best(bound)
