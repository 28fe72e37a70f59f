"""OxonFair: per-group thresholds from a grid search, on true or inferred groups."""

from __future__ import annotations

import logging
from typing import Any
from unittest import mock

import numpy as np
from oxonfair import FairPredictor, group_metrics
from oxonfair.learners import efficient_compute

from benchmarks.tradeoff.cells import GOALS
from benchmarks.tradeoff.measure import Array
from benchmarks.tradeoff.methods import OXONFAIR_GRID_POINTS
from benchmarks.tradeoff.problem import Problem

# The largest difference between groups, as in the measure; OxonFair's usual metrics average over pairs.
_CONSTRAINTS = {
    "dp": group_metrics.pos_pred_rate.max_diff,
    "eo": group_metrics.equalized_odds_max,
    "opportunity": group_metrics.recall.max_diff,
}
_UNSURE_BELOW = 2 / 3  # OxonFair's default
_grid_search = efficient_compute.grid_search

logging.getLogger("oxonfair").setLevel(logging.ERROR)


def run(problem: Problem, scores: Array) -> list[Array]:
    """The default, fast search."""
    if problem.cell.aware:
        return _search(problem, scores)
    return _search(problem, scores, _hard_inferred_groups(problem), threshold=0)


def run_hybrid(problem: Problem, scores: Array) -> list[Array]:
    """The slower search over soft inferred groups, which its docs prefer for deep networks."""
    return _search(problem, scores, problem.group_probabilities, use_fast="hybrid")


def _search(problem: Problem, scores: Array, inferred: Array | None = None, **options: Any) -> list[Array]:
    def as_data(rows: Array) -> dict[str, Array]:
        return {"data": rows[:, None], "target": problem.target[rows], "groups": problem.merged_groups[rows]}

    probabilities = np.column_stack([1 - scores, scores])
    if inferred is not None:
        options["inferred_groups"] = lambda rows: inferred[rows[:, 0]]
    predictor = FairPredictor(lambda rows: probabilities[rows[:, 0]], as_data(problem.calibration), **options)
    outputs = []
    # The fast search ignores `grid_width`, so the cap has to go in underneath it.
    with mock.patch.object(efficient_compute, "grid_search", _capped_grid_search):
        for goal in GOALS:
            predictor.fit(group_metrics.accuracy, _CONSTRAINTS[problem.cell.notion], goal, recompute=False)
            outputs.append(predictor.predict(as_data(problem.test)))
    return outputs


def _capped_grid_search(
    target: Array, scores: Array, metrics: Any, assigned: Array, *args: Any, steps: float, **options: Any
) -> Any:
    # Only a whole number of steps reaches both ends of each axis, where the constant classifiers lie.
    steps = int(min(steps, OXONFAIR_GRID_POINTS ** (1 / (assigned.max() + 1)) - 1))
    return _grid_search(target, scores, metrics, assigned, *args, steps=steps, **options)


def _hard_inferred_groups(problem: Problem) -> Array:
    """Apply OxonFair's own rule (the likeliest group, or "unsure"), one-hot over the values that occur.

    Left to itself, it raises an error when some group is never the likeliest.
    """
    probabilities = problem.group_probabilities
    assigned = np.where(probabilities.max(axis=1) < _UNSURE_BELOW, -1, probabilities.argmax(axis=1))
    return np.asarray(assigned[:, None] == np.unique(assigned[problem.calibration]), dtype=np.float64)
