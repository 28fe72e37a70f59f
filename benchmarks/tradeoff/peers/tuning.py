"""For peers that take a strength rather than a goal: choose it on the calibration rows."""

from __future__ import annotations

from collections.abc import Iterable

from benchmarks.tradeoff.cells import GOALS
from benchmarks.tradeoff.measure import Array, excess
from benchmarks.tradeoff.problem import Problem


def choose_per_goal(problem: Problem, calibration_outputs: Iterable[Array]) -> list[int]:
    """Return, for each goal, the position of the most accurate candidate that meets it.

    If none does, take the one that is best by the benchmark's own measure.
    """
    scores = [problem.error_and_gap(outputs, problem.calibration) for outputs in calibration_outputs]
    return [
        min(range(len(scores)), key=lambda i: (scores[i][1] > goal, scores[i][0] + excess(scores[i][1], goal)))
        for goal in GOALS
    ]
