"""Every programme without a closed form: other exponents and losses, clipping, smoothing, ratios, distances."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..criteria.contrast import Bound
from .descent import Iterate, Objective, minimise
from .points import Array, Evaluation, Points, to_array
from .problem import Problem
from .programme import programme_of
from .quadratic import RidgePath
from .route import Route, inside, spread_evenly

SURVEY = np.array([1e-4, 1e-3, 1e-2, 0.1, 0.3, 1, 3, 10, 100])
_FAIR_END = 1e-6
_MULTIPLIER_ROUNDS = 15


def halving_lambda(path: RidgePath) -> float:
    """About the lambda that halves the gap."""
    weights = path.pull**2
    return math.exp(np.log(path.strengths**2) @ weights / weights.sum()) if weights.sum() > 0 else 1.0


def positive(lambdas: Array, halving: float) -> Array:
    """Zero stands for the limit of small lambdas: the most accurate of the fairest heads."""
    return np.where(lambdas > 0, lambdas, halving * _FAIR_END)


class GeneralRoute(Route):
    """Local optima, started from the closed form of the linearised problem."""

    count = 20

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.programme = programme_of(problem, self.coordinates)

    def _at_each(self, z: Array, columns: Callable[[Evaluation], dict[str, Tensor]]) -> dict[str, Array]:
        def batch(chosen: slice) -> dict[str, Array]:
            found = columns(self.programme.evaluate(torch.as_tensor(z[chosen], device=self.problem.sample.device)))
            return {name: to_array(values) for name, values in found.items()}

        return self.problem.in_batches(batch, len(z))

    def _objective(self, value: Callable[[Evaluation, list[int]], Tensor]) -> Objective:
        def objective(z: Array, which: list[int]) -> tuple[Array, Array]:
            def batch(chosen: slice) -> dict[str, Array]:
                with torch.enable_grad():
                    point = torch.tensor(z[chosen], device=self.problem.sample.device, requires_grad=True)
                    values = value(self.programme.evaluate(point), which[chosen])
                    return {"value": to_array(values), "slope": to_array(torch.autograd.grad(values.sum(), point)[0])}

            found = self.problem.in_batches(batch, len(z))
            return found["value"], found["slope"]

        return objective

    @cached_property
    def _accurate(self) -> Iterate:
        size = self.coordinates.size
        start = Iterate(self.nearest_allowed(np.zeros(size)), np.eye(size) / self.programme.error_curvature)
        return minimise(self._objective(lambda found, _: found.error), [start], self.coordinates.limits)[0]

    @property
    def _saturates(self) -> bool:
        """The absolute loss drives probabilities to 0 and 1, where no gradient is left to follow."""
        return (self.problem.head.output, self.problem.options.loss) == ("probability", "absolute")

    @cached_property
    def _anchor(self) -> Array:
        """An accurate head from which fairer ones can be reached."""
        return self.nearest_allowed(np.zeros(self.coordinates.size)) if self._saturates else self._accurate.z

    @cached_property
    def _linearised(self) -> tuple[RidgePath, float]:
        """The closed form around the anchor, and the factor that turns a lambda into one of its own."""
        problem, z = self.problem, self._anchor

        def residuals(found: Evaluation) -> dict[str, Tensor]:
            return {"residuals": found.residuals(), "unfairness": found.unfairness()}

        if problem.head.output != "decision" and all(part.notion.is_prediction for part in problem.parts):
            rows = self.penalty_rows
            path = RidgePath(rows @ self.coordinates.weights(z), rows @ self.coordinates.basis)
            unfairness = self._at_each(z[None], residuals)["unfairness"][0]
        else:
            step = 1e-4 * self.programme.score_scale
            found = self._at_each(z + step * np.eye(len(z) + 1, len(z), -1), residuals)
            path = RidgePath(found["residuals"][0], (found["residuals"][1:] - found["residuals"][0]).T / step)
            unfairness = found["unfairness"][0]
        return path, (self.programme.error_scale * path.total / unfairness if unfairness > 0 else 1.0) or 1.0

    @cached_property
    def _unit(self) -> float:
        path, factor = self._linearised
        return halving_lambda(path) / factor

    def _minimise(self, lambdas: Array, known: list[Iterate]) -> list[Iterate]:
        """Each lambda starts from whichever is best for it of the `known` solutions and the closed forms."""
        path, factor = self._linearised
        guesses = np.array(
            [*(s.z for s in known), *map(self.nearest_allowed, self._anchor + path.at(lambdas * factor))]
        )
        found = self._at_each(guesses, lambda found: {"error": found.error, "unfairness": found.unfairness()})
        chosen = np.nan_to_num(found["error"] + found["unfairness"] / lambdas[:, None], nan=math.inf).argmin(1)
        starts = []
        for lam, z in zip(lambdas * factor, guesses[chosen], strict=True):
            stiff = path.directions.T * (path.strengths**2 / (path.strengths**2 + lam)) @ path.directions
            starts.append(Iterate(z, (np.eye(len(z)) - stiff) / self.programme.error_curvature))
        scale = torch.as_tensor(lambdas, device=self.problem.sample.device)
        objective = self._objective(lambda found, which: found.error + found.unfairness() / scale[which])
        return minimise(objective, starts, self.coordinates.limits)

    @cached_property
    def _survey(self) -> list[Iterate]:
        return self._minimise(self._unit * SURVEY, [self._accurate])

    def _measured(self, solutions: list[Iterate]) -> Points:
        points = self.problem.measure(self.coordinates.weights(np.array([solution.z for solution in solutions])))
        return points.having({"converged": [solution.converged for solution in solutions]})

    def default_lambdas(self) -> Array:
        return spread_evenly(self._unit * SURVEY, self._measured(self._survey)["gap"] ** 2, self.count)

    def solve(self, lambdas: Array) -> Points:
        finite = np.isfinite(lambdas)
        values = positive(lambdas, self._unit)[finite]
        solved = iter(self._minimise(values, [self._accurate, *self._survey]) if len(values) else [])
        return self._measured([next(solved) if f else self._accurate for f in finite]).having({"lambda": lambdas})

    def ends(self, bound: Bound, front: Points) -> Points:
        """A fair head and an accurate one: either they bracket the bound, or the trade-off goes hardly further."""
        return self._measured([self._survey[0], self._accurate])

    def meet(self, bound: Bound, front: Points) -> Points:
        """The bound as a constraint, by the method of multipliers."""
        if self.problem.head.output == "decision":
            return self.close_in(bound, front)  # the bound is on the real gap, which smoothing hides
        known = Points.join(front, self.ends(bound, front))
        if known.take(-1).meets(bound):
            return known.take(-1)
        unit = float(np.nan_to_num(known["gap"]).max()) or 1.0
        stiffness = 30 * max(known["error"][-2] - known["error"][-1], 0.5 * known["error"][-1]) / unit**2
        multipliers, aim = torch.zeros((), device=self.problem.sample.device), inside(bound, 1e-4)

        def lagrangian(found: Evaluation, _: list[int]) -> Tensor:
            return (
                found.error
                + (found.excess(aim) + multipliers / stiffness).clamp(min=0).square().sum(-1) * stiffness / 2
            )

        if self._saturates:
            start = self._anchor
        else:
            start = self.nearest_allowed(self.coordinates.locate(known.best(bound).weights)[0])
        iterate, previous, settled = (
            Iterate(start, np.eye(len(start)) / self.programme.error_curvature),
            math.inf,
            False,
        )
        for _ in range(_MULTIPLIER_ROUNDS):
            (iterate,) = minimise(self._objective(lagrangian), [iterate], self.coordinates.limits)
            excess = self.programme.evaluate(torch.tensor(iterate.z[None], device=multipliers.device)).excess(aim)[0]
            distance = float(torch.maximum(excess, -multipliers / stiffness).abs().max())
            multipliers = (multipliers + stiffness * excess).clamp(min=0)
            if settled := distance <= max(5e-5 * (unit if bound.on_ratio else bound.value), 1e-9 * unit):
                break
            stiffness, previous = stiffness * (5 if distance > previous / 5 else 1), distance
        found = self._measured([Iterate(iterate.z, iterate.inverse, iterate.converged and settled)])
        everything = Points.join(known, found)
        # A solve that stalled, as on targets so large that rounding roughens the error, may stop short of the bound.
        on_the_bound = found.meets(bound) and not found.meets(inside(bound, 1e-3))
        return everything.best(bound) if on_the_bound else self.close_in(bound, everything)
