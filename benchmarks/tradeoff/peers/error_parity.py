"""error-parity: randomised per-group thresholds from a linear programme."""

from __future__ import annotations

from error_parity import RelaxedThresholdOptimizer

from benchmarks.tradeoff.cells import GOALS
from benchmarks.tradeoff.measure import Array
from benchmarks.tradeoff.problem import Problem

_CONSTRAINTS = {
    "dp": "demographic_parity",
    "eo": "equalized_odds",
    "opportunity": "true_positive_rate_parity",
}


def run(problem: Problem, scores: Array) -> list[Array]:
    rows, test, groups = problem.calibration, problem.test, problem.merged_groups
    outputs = []
    for goal in GOALS:
        optimizer = RelaxedThresholdOptimizer(
            predictor=lambda given: given,
            constraint=_CONSTRAINTS[problem.cell.notion],
            tolerance=goal,
            seed=problem.seed,
        )
        optimizer.fit(scores[rows], problem.target[rows], group=groups[rows])
        outputs.append(optimizer.predict(scores[test], group=groups[test]))
    return outputs
