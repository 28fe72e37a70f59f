"""Newton's method, for programmes with one score per row, few members and few cells."""

from __future__ import annotations

import math
from functools import cached_property, partial

import numpy as np

from ..criteria import Parity
from ..criteria.contrast import Bound
from ..criteria.part import Part
from .blocks import most_kinds
from .coordinates import Coordinates
from .expansion import Expander, Expansions
from .general import SURVEY, GeneralRoute, halving_lambda, positive
from .newton import FIRST_BLUR, Scales, Solutions, minimise
from .points import Array, Points
from .problem import TRIVIAL_MARGIN, Problem
from .quadratic import RidgePath
from .route import spread_evenly

_TOLERANCE, _SURVEY_TOLERANCE = 1e-6, 1e-4
_MOST_FEATURES = 16  # with more, the second derivatives cost as much as they save
_MOST_VALUES = 1 << 17  # in the second derivatives of one head's sums
_FEW_CLIPPED_ROWS = 100
_FARTHEST_ORIGIN = 1e3  # in spreads of the target: beyond it, rounding swamps the differences between nearby scores


def suits_newton(problem: Problem) -> bool:
    members, features = problem.members, problem.loading.shape[1]
    return (
        not (problem.is_summable or problem.head.nonnegative)
        and members.width == 1
        and all(map(_squares_means, problem.parts))
        and features <= _MOST_FEATURES
        and max(most_kinds(problem), problem.table_size) * features**2 <= _MOST_VALUES
        and abs(members.origin) <= _FARTHEST_ORIGIN * math.sqrt(problem.target_variance)
        and not _is_nearly_quadratic(problem)
    )


def _squares_means(part: Part) -> bool:
    """Whether the penalty is a fixed sum of squared differences between the means of plain cells."""
    notion, kernel = part.notion, part.cells.placement.is_kernel
    return isinstance(notion, Parity) and notion.exponent == 2 and not (notion.pools_columns or kernel)


def _is_nearly_quadratic(problem: Problem) -> bool:
    """Whether only a few clipped rows spoil the closed form. BFGS starts from that, and is then done sooner."""
    clipped = (problem.head.output, problem.options.loss) == ("probability", "squared")
    if not (clipped and all(part.notion.is_prediction for part in problem.parts)):
        return False
    scores = problem.scores(Coordinates.of(problem).centre[None])
    return int(((scores < 0) | (scores > 1)).sum()) < _FEW_CLIPPED_ROWS


class NewtonRoute(GeneralRoute):
    """Leaves the whole front to the general route if Newton's method fails or doubts its optimum at any lambda."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        programme, expander = self.programme, Expander(self.programme)
        known = expander.expand(np.zeros((1, self.coordinates.size)), np.array([FIRST_BLUR * programme.score_scale]))
        path = RidgePath(*(np.nan_to_num(field[0, 1:]) for field in (known.values, known.slopes)))
        self._halving = halving_lambda(path) / (programme.error_scale or 1.0)
        # Unless the problem is convex, an objective above the best constant's error marks a poor local optimum.
        convex = problem.head.output == "score" and all(part.notion.is_prediction for part in problem.parts)
        worst = math.inf if convex else problem.constant_error * (1 + TRIVIAL_MARGIN)
        scales = Scales(programme.score_scale, programme.error_curvature, 1 / self._halving, worst)
        self._minimise_from, self._centre = partial(minimise, expander.expand, scales), known

    def _descend(self, lambdas: Array, known: Expansions, tolerance: float = _TOLERANCE) -> Solutions | None:
        return self._minimise_from(known, 1 / positive(lambdas, self._halving), tolerance)

    def _points(self, lambdas: Array, found: Solutions) -> Points:
        return self.problem.measure(self.coordinates.weights(found.z)).having({"lambda": lambdas})

    @cached_property
    def _front(self) -> tuple[Array, Solutions | None]:
        """The front's lambdas and their solutions, from which any later solve starts."""
        if (chosen := self.problem.options.lambdas) is not None:
            return np.array(chosen), self._descend(np.array(chosen), self._centre)
        survey = self._halving * SURVEY
        if (rough := self._descend(survey, self._centre, _SURVEY_TOLERANCE)) is None:
            return survey, None
        lambdas = spread_evenly(survey, self._points(survey, rough)["gap"] ** 2, self.count)
        return lambdas, self._descend(lambdas, rough.at)

    def front(self) -> Points:
        lambdas, found = self._front
        return super().front() if found is None else self._points(lambdas, found)

    def solve(self, lambdas: Array) -> Points:
        _, known = self._front
        found = None if known is None else self._descend(lambdas, known.at)
        return super().solve(lambdas) if found is None else self._points(lambdas, found)

    def ends(self, bound: Bound, front: Points) -> Points:
        if self._front[1] is None:
            return super().ends(bound, front)
        outer = front.take(front["lambda"].argsort()[[0, -1]])
        fair, accurate = outer.shortfall(bound) <= 0
        if self.problem.options.lambdas is None or (fair and not accurate):
            return outer
        return self.solve(np.array([self._halving * SURVEY[0], math.inf]))
