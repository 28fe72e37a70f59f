"""fairlearn's ThresholdOptimizer: randomised per-group thresholds."""

from __future__ import annotations

from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.base import BaseEstimator

from benchmarks.tradeoff.cells import GOALS
from benchmarks.tradeoff.measure import Array
from benchmarks.tradeoff.problem import Problem

_CONSTRAINTS = {
    "dp": "demographic_parity",
    "eo": "equalized_odds",
    "opportunity": "true_positive_rate_parity",
}


class GivenScores(BaseEstimator):
    def fit(self, scores: Array, target: Array) -> GivenScores:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def predict(self, scores: Array) -> Array:
        return scores[:, 0]


def run(problem: Problem, scores: Array) -> list[Array]:
    rows, test, groups = problem.calibration, problem.test, problem.merged_groups

    def predict(tolerance: float | None) -> Array:
        optimizer = ThresholdOptimizer(
            estimator=GivenScores(),
            constraints=_CONSTRAINTS[problem.cell.notion],
            prefit=True,
            predict_method="predict",
            tol=tolerance,
        )
        optimizer.fit(scores[rows, None], problem.target[rows], sensitive_features=groups[rows])
        outputs: Array = optimizer.predict(
            scores[test, None], sensitive_features=groups[test], random_state=problem.seed
        )
        return outputs

    if problem.cell.notion == "eo":  # it has no tolerance for equalized odds
        return [predict(None)] * len(GOALS)
    return [predict(goal) for goal in GOALS]
