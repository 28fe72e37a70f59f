"""What the iterative solvers minimise. The front reports the real figures instead."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..members import finish_scores
from .confusion import statistic_terms
from .coordinates import Coordinates
from .errors import row_errors, steering_log_loss
from .moments import chunks, squared_errors
from .points import Evaluation
from .problem import Problem

DEFAULT_SIGMA = 0.05
_TETHER = 5


class Programme:
    """The shrunk error and the groups' comparisons, as functions of the coordinates."""

    def __init__(self, problem: Problem, coordinates: Coordinates) -> None:
        self.problem, self.coordinates = problem, coordinates
        self.score_scale = math.sqrt(problem.target_variance) or 1.0
        # The chosen loss in units of the squared error, in which the shrinkage and the coordinates are stated.
        self.error_scale = problem.constant_error / problem.target_variance if problem.target_variance else 1.0
        self.error_curvature = 2 * self.error_scale or 1.0  # about the second derivative along any coordinate

    def weights(self, z: Tensor) -> Tensor:
        return z.new_tensor(self.coordinates.centre) + z @ z.new_tensor(self.coordinates.basis.T)

    def coefficients(self, weights: Tensor) -> Tensor:
        """Those of the scores that `on_rows` takes."""
        return self.problem.coefficients(weights)

    def on_rows(self, scores: Tensor, outcomes: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs that are compared between groups, and each row's error."""
        head, loss = self.problem.head, self.problem.options.loss
        outputs = finish_scores(scores, head.output, 0.0)
        if loss == "log":
            return outputs, steering_log_loss(outputs, scores, outcomes)
        return outputs, row_errors(outputs, outcomes, head, loss)

    def error_without_rows(self, weights: Tensor) -> Tensor:
        """What is added to the mean of the rows' errors."""
        return ((weights @ weights.new_tensor(self.coordinates.ridge)) * weights).sum(-1) * self.error_scale

    def row_terms(self, scores: Tensor, outcomes: Tensor) -> list[list[Tensor]]:
        """All that is added up, each `(heads, rows, K)`: the errors, and then each part's statistic."""
        outputs, errors = self.on_rows(scores, outcomes)
        return [[errors[..., None]], *(statistic_terms(part, outputs, outcomes) for part in self.problem.parts)]

    def evaluate(self, z: Tensor) -> Evaluation:
        problem, weights = self.problem, self.weights(z)
        if problem.is_summable:
            found = problem.evaluate_sums(weights)
        elif problem.adds_over_rows and len(pieces := chunks(problem.sample.size, 2 * problem.members.width)) > 1:
            found = self._evaluate_in_pieces(self.coefficients(weights), pieces)
        else:
            outputs, errors = self.on_rows(problem.scores_with_gradients(self.coefficients(weights)), problem.outcomes)
            found = Evaluation(problem.sample.mean(errors), problem.parts, [p.compare(outputs) for p in problem.parts])
        return Evaluation(found.error + self.error_without_rows(weights), found.parts, found.comparisons)

    def _evaluate_in_pieces(self, coefficients: Tensor, pieces: list[slice]) -> Evaluation:
        """The backward pass computes each piece of the rows again, so that autograd holds one at a time."""
        problem, sample = self.problem, self.problem.sample

        def sums(coefficients: Tensor, rows: slice) -> list[Tensor]:
            outcomes, weight = sample.outcomes(rows), sample.weights(rows)
            outputs, errors = self.on_rows(problem.features(rows).scores(coefficients), outcomes)
            error = errors.sum(-1) if weight is None else errors @ weight
            return [error, *problem.statistic_sums(outputs, outcomes, rows)]

        found = [checkpoint(sums, coefficients, rows, use_reentrant=False) for rows in pieces]
        return problem.evaluate_totals(*(torch.stack(column).sum(0) for column in zip(*found, strict=True)))


class SmoothedProgramme(Programme):
    """The paper's programmes for decisions, in which a normal distribution function stands for the cut-off."""

    @property
    def _discretize(self) -> str:
        return self.problem.options.discretize or "both"

    def _spread(self, coefficients: Tensor) -> Tensor:
        variance = ((coefficients @ self.problem.feature_covariance) * coefficients).sum(-1, keepdim=True)
        return (variance.clamp(min=0) + 1e-12).sqrt()

    @cached_property
    def _reference_spread(self) -> Tensor:
        return self._spread(self.problem.coefficients(self.coordinates.centre))

    def coefficients(self, weights: Tensor) -> Tensor:
        problem = self.problem
        coefficients = problem.coefficients(weights)
        if self._discretize == "error":
            return coefficients
        # Scores shrunk towards the cut-off would look fair with no decision changed, so their spread is restored.
        cutoff = coefficients.new_zeros(coefficients.shape[-1])
        cutoff[problem.intercept] = problem.head.threshold - problem.members.origin
        return cutoff + (coefficients - cutoff) * (self._reference_spread / self._spread(coefficients))

    def on_rows(self, scores: Tensor, outcomes: Tensor) -> tuple[Tensor, Tensor]:
        head, sigma = self.problem.head, self.problem.options.sigma or DEFAULT_SIGMA
        # This is `ndtr`, and several times as fast.
        soft = (scores - head.threshold).mul_(0.5**0.5 / sigma).erf_().add_(1).mul_(0.5)
        if self._discretize == "fairness":
            return soft, torch.zeros_like(soft[..., 0])
        return scores if self._discretize == "error" else soft, row_errors(soft, outcomes, head, "squared")

    def error_without_rows(self, weights: Tensor) -> Tensor:
        problem, error = self.problem, super().error_without_rows(weights)
        coefficients = problem.coefficients(weights)
        if self._discretize == "fairness":
            return error + squared_errors(problem.moments.gram, coefficients) / problem.sample.total
        if self._discretize == "both" and problem.head.constants and not problem.head.nonnegative:
            # Stretching the scores about the cut-off then changes nothing else, and would evade the shrinkage.
            return error + _TETHER * (self._spread(coefficients) - self._reference_spread)[..., 0].square()
        return error


def programme_of(problem: Problem, coordinates: Coordinates) -> Programme:
    return (SmoothedProgramme if problem.options.solver == "smoothed" else Programme)(problem, coordinates)
