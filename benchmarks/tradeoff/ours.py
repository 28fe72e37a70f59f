"""This library, held to the same constraints as the peers."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

import fairtorch_avg
from benchmarks.tradeoff.cells import GOALS
from benchmarks.tradeoff.measure import Array
from benchmarks.tradeoff.problem import Problem


def run(problem: Problem) -> list[Array | None]:
    """Return the test outputs for each goal, or None where the goal is refused."""
    cell, rows, test = problem.cell, problem.calibration, problem.test
    options: dict[str, Any] = {"group_aware": True} if cell.aware else {"correctors": problem.correctors[rows]}
    options |= {"task": "regression"} if cell.regression else {"task": "binary", "output": "decision"}
    warnings.simplefilter("ignore", fairtorch_avg.FairnessWarning)
    front = fairtorch_avg.fit_front(
        problem.preds[rows],
        problem.target[rows],
        problem.merged_groups[rows],
        _criterion(cell.notion),
        min_group_size=1,  # the measure counts every cell of a group, however small, and peers constrain them all
        small_groups="report",
        **options,
    )

    def predict(goal: float) -> Array | None:
        try:
            head = front.select(max_gap=goal)
        except fairtorch_avg.GoalNotReachable:
            return None
        if cell.aware:
            return np.asarray(head(problem.preds[test], problem.merged_groups[test]))
        return np.asarray(head(problem.preds[test], correctors=problem.correctors[test]))

    return [predict(goal) for goal in GOALS]


def _criterion(notion: str) -> Any:
    if notion == "wasserstein":
        return fairtorch_avg.DistributionParity(distance="wasserstein")
    if notion == "opportunity":
        return fairtorch_avg.EqualOpportunity()
    return fairtorch_avg.DemographicParity() if notion == "dp" else fairtorch_avg.EqualizedOdds()
