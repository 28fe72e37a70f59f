"""Every programme without a closed form: other exponents and losses, clipping, smoothing, ratios, distances."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..criteria import Parity
from ..criteria.contrast import Bound
from ..members import finish_scores
from .confusion import statistic_terms
from .descent import Iterate, Objective, minimise
from .errors import row_errors, steering_log_loss
from .moments import chunks
from .points import Array, Evaluation, Points, to_array
from .quadratic import RidgePath
from .route import Route, inside, spread_evenly

DEFAULT_SIGMA = 0.05
_SURVEY = np.array([1e-4, 1e-3, 1e-2, 0.1, 0.3, 1, 3, 10, 100])
_FAIR_END = 1e-6
_MULTIPLIER_ROUNDS = 15


class GeneralRoute(Route):
    """Local optima, started from the closed form of the linearised problem."""

    count = 20

    def evaluate(self, weights: Tensor) -> Evaluation:
        """What is minimised. The front reports the real figures instead."""
        problem = self.problem
        if problem.is_summable:
            return problem.evaluate_sums(weights)
        pieces = chunks(problem.sample.size, 2 * problem.members.width)
        if len(pieces) > 1 and all(isinstance(part.notion, Parity) for part in problem.parts):
            return self._evaluate_in_pieces(problem.coefficients(weights), pieces)
        outputs, errors = self._outputs_and_errors(problem.scores(weights), problem.outcomes)
        return Evaluation(problem.sample.mean(errors), problem.parts, [part.compare(outputs) for part in problem.parts])

    def _outputs_and_errors(self, scores: Tensor, outcomes: Tensor) -> tuple[Tensor, Tensor]:
        head, loss = self.problem.head, self.problem.options.loss
        outputs = finish_scores(scores, head.output, 0.0)
        if loss == "log":
            return outputs, steering_log_loss(outputs, scores, outcomes)
        return outputs, row_errors(outputs, outcomes, head, loss)

    def _evaluate_in_pieces(self, coefficients: Tensor, pieces: list[slice]) -> Evaluation:
        """The backward pass computes each piece of the rows again, so that autograd holds one at a time."""
        problem, sample = self.problem, self.problem.sample

        def sums(coefficients: Tensor, rows: slice) -> list[Tensor]:
            outcomes = sample.outcomes(rows)
            outputs, errors = self._outputs_and_errors(problem.features(rows).scores(coefficients), outcomes)
            terms = [statistic_terms(part, outputs, outcomes) for part in problem.parts]
            return [
                errors.sum(-1) if sample.weight is None else errors @ sample.weight[rows],
                *(
                    torch.stack([p.cells.accumulate(t, rows) for t in own])
                    for p, own in zip(problem.parts, terms, strict=True)
                ),
            ]

        found = [checkpoint(sums, coefficients, rows, use_reentrant=False) for rows in pieces]
        error, *tables = (torch.stack(column).sum(0) for column in zip(*found, strict=True))
        comparisons = [problem.compare_sums(p, *p.cells.finish(t)) for p, t in zip(problem.parts, tables, strict=True)]
        return Evaluation(error / sample.total, problem.parts, comparisons)

    def _evaluate_at(self, z: Tensor) -> Evaluation:
        coordinates = self.coordinates
        weights = z.new_tensor(coordinates.centre) + z @ z.new_tensor(coordinates.basis.T)
        found = self.evaluate(weights)
        shrinkage = ((weights @ z.new_tensor(coordinates.ridge)) * weights).sum(1) * self._ridge_scale
        return Evaluation(found.error + shrinkage, found.parts, found.comparisons)

    def _at_each(self, z: Array, columns: Callable[[Evaluation], dict[str, Tensor]]) -> dict[str, Array]:
        def batch(chosen: slice) -> dict[str, Array]:
            found = columns(self._evaluate_at(torch.as_tensor(z[chosen], device=self.problem.sample.device)))
            return {name: to_array(values) for name, values in found.items()}

        return self.problem.in_batches(batch, len(z))

    def _objective(self, value: Callable[[Evaluation, list[int]], Tensor]) -> Objective:
        def objective(z: Array, which: list[int]) -> tuple[Array, Array]:
            def batch(chosen: slice) -> dict[str, Array]:
                with torch.enable_grad():
                    point = torch.tensor(z[chosen], device=self.problem.sample.device, requires_grad=True)
                    values = value(self._evaluate_at(point), which[chosen])
                    return {"value": to_array(values), "slope": to_array(torch.autograd.grad(values.sum(), point)[0])}

            found = self.problem.in_batches(batch, len(z))
            return found["value"], found["slope"]

        return objective

    @cached_property
    def _ridge_scale(self) -> float:
        """The chosen loss in units of the squared error, in which the shrinkage and the coordinates are stated."""
        return self.problem.constant_error / self.problem.target_variance if self.problem.target_variance else 1.0

    @property
    def _error_curvature(self) -> float:
        """About the error's second derivative along any coordinate."""
        return 2 * self._ridge_scale or 1.0

    @cached_property
    def _accurate(self) -> Iterate:
        size = self.coordinates.size
        start = Iterate(self.nearest_allowed(np.zeros(size)), np.eye(size) / self._error_curvature)
        return minimise(self._objective(lambda found, _: found.error), [start], self.coordinates.limits)[0]

    @cached_property
    def _linearised(self) -> tuple[RidgePath, float]:
        """The closed form around the most accurate head, and the factor that turns a lambda into one of its own."""
        problem, z = self.problem, self._accurate.z

        def residuals(found: Evaluation) -> dict[str, Tensor]:
            pieces = [
                ((part.coefficient * c.scope.penalty_weights).sqrt() * c.differences).flatten(-4)
                for part, c in zip(found.parts, found.comparisons, strict=True)
            ]
            return {"residuals": torch.cat(pieces, -1), "unfairness": found.unfairness()}

        if problem.head.output != "decision" and all(part.notion.is_prediction for part in problem.parts):
            rows = self.penalty_rows
            path = RidgePath(rows @ self.coordinates.weights(z), rows @ self.coordinates.basis)
            unfairness = self._at_each(z[None], residuals)["unfairness"][0]
        else:
            step = 1e-4 * (math.sqrt(problem.target_variance) or 1.0)
            found = self._at_each(z + step * np.eye(len(z) + 1, len(z), -1), residuals)
            path = RidgePath(found["residuals"][0], (found["residuals"][1:] - found["residuals"][0]).T / step)
            unfairness = found["unfairness"][0]
        return path, (self._ridge_scale * path.total / unfairness if unfairness > 0 else 1.0) or 1.0

    @cached_property
    def _unit(self) -> float:
        """About the lambda that halves the gap."""
        path, factor = self._linearised
        weights = path.pull**2
        return (math.exp(np.log(path.strengths**2) @ weights / weights.sum()) if weights.sum() > 0 else 1.0) / factor

    def _minimise(self, lambdas: Array, known: list[Iterate]) -> list[Iterate]:
        """Each lambda starts from whichever is best for it of the `known` solutions and the closed forms."""
        path, factor = self._linearised
        guesses = np.array(
            [*(s.z for s in known), *map(self.nearest_allowed, self._accurate.z + path.at(lambdas * factor))]
        )
        found = self._at_each(guesses, lambda found: {"error": found.error, "unfairness": found.unfairness()})
        chosen = np.nan_to_num(found["error"] + found["unfairness"] / lambdas[:, None], nan=math.inf).argmin(1)
        starts = []
        for lam, z in zip(lambdas * factor, guesses[chosen], strict=True):
            stiff = path.directions.T * (path.strengths**2 / (path.strengths**2 + lam)) @ path.directions
            starts.append(Iterate(z, (np.eye(len(z)) - stiff) / self._error_curvature))
        scale = torch.as_tensor(lambdas, device=self.problem.sample.device)
        objective = self._objective(lambda found, which: found.error + found.unfairness() / scale[which])
        return minimise(objective, starts, self.coordinates.limits)

    @cached_property
    def _survey(self) -> list[Iterate]:
        return self._minimise(self._unit * _SURVEY, [self._accurate])

    def _measured(self, solutions: list[Iterate]) -> Points:
        points = self.problem.measure(self.coordinates.weights(np.array([solution.z for solution in solutions])))
        return points.having({"converged": [solution.converged for solution in solutions]})

    def default_lambdas(self) -> Array:
        return spread_evenly(self._unit * _SURVEY, self._measured(self._survey)["gap"] ** 2, self.count)

    def solve(self, lambdas: Array) -> Points:
        finite = np.isfinite(lambdas)
        # Zero stands for the limit of small lambdas: the most accurate of the fairest heads.
        values = np.where(lambdas > 0, lambdas, self._unit * _FAIR_END)[finite]
        solved = iter(self._minimise(values, [self._accurate, *self._survey]) if len(values) else [])
        return self._measured([next(solved) if f else self._accurate for f in finite]).having({"lambda": lambdas})

    def meet(self, bound: Bound, front: Points) -> Points:
        """The bound as a constraint, by the method of multipliers."""
        known = Points.join(front, self._measured([self._survey[0], self._accurate]))
        if known.take(-1).meets(bound):
            return known.take(-1)
        unit = float(np.nan_to_num(known["gap"]).max()) or 1.0
        stiffness = 30 * max(known["error"][-2] - known["error"][-1], 0.01 * known["error"][-1]) / unit**2
        multipliers, aim = torch.zeros((), device=self.problem.sample.device), inside(bound, 1e-4)

        def lagrangian(found: Evaluation, _: list[int]) -> Tensor:
            return (
                found.error
                + (found.excess(aim) + multipliers / stiffness).clamp(min=0).square().sum(-1) * stiffness / 2
            )

        start = self.nearest_allowed(self.coordinates.locate(known.best(bound).weights)[0])
        iterate, previous, settled = (
            Iterate(start, np.eye(len(start)) / self._error_curvature),
            math.inf,
            False,
        )
        for _ in range(_MULTIPLIER_ROUNDS):
            (iterate,) = minimise(self._objective(lagrangian), [iterate], self.coordinates.limits)
            excess = self._evaluate_at(torch.tensor(iterate.z[None], device=multipliers.device)).excess(aim)[0]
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


class SmoothedRoute(GeneralRoute):
    """The paper's programmes for decisions, in which a normal distribution function stands for the cut-off."""

    @cached_property
    def _reference_spread(self) -> Tensor:
        return self._spread(self.problem.scores(self.coordinates.centre[None]))

    def _spread(self, scores: Tensor) -> Tensor:
        mean = self.problem.sample.mean
        return (mean((scores[..., 0] - mean(scores[..., 0])[:, None]).square()) + 1e-12).sqrt()[:, None, None]

    def evaluate(self, weights: Tensor) -> Evaluation:
        problem = self.problem
        scores, discretize = problem.scores(weights), problem.options.discretize or "both"
        sigma: Tensor | float = problem.options.sigma or DEFAULT_SIGMA
        if discretize != "error":
            # Under a fixed sigma, scores shrunk towards the cut-off would look fair with no decision changed.
            sigma = sigma * self._spread(scores) / self._reference_spread
        soft = torch.special.ndtr((scores - problem.head.threshold) / sigma)
        errors = (scores - problem.outcomes)[..., 0].square() if discretize == "fairness" else problem.row_errors(soft)
        comparisons = [part.compare(scores if discretize == "error" else soft) for part in problem.parts]
        return Evaluation(problem.sample.mean(errors), problem.parts, comparisons)

    def meet(self, bound: Bound, front: Points) -> Points:
        return self.close_in(bound, front)
