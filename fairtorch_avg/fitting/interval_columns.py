"""Confidence intervals as columns of a front."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..evidence.intervals import Trial, read_confidence
from ..solvers.points import Array, Points
from ..solvers.problem import Problem
from .details import Cell, list_cells

OPTIMISTIC = (
    "These intervals come from the rows that the weights were fitted on, so they are optimistic: new rows will "
    "tend to show a larger gap and error. Use `front.evaluate(...)` or `front.certify(...)` on held-out rows."
)
_SMALL_GROUP_CONFIDENCE = 0.95


def _cell_columns(trial: Trial, cells: Sequence[Cell], figure: str, confidence: float) -> dict[str, Array]:
    columns: dict[str, Array] = {}
    for cell in cells:
        low, high = trial.cell(figure, cell.part, cell.label, cell.group, cell.column).interval(confidence)
        columns |= {f"{figure}_low[{cell.name}]": low, f"{figure}_high[{cell.name}]": high}
    return columns


def interval_columns(problem: Problem, points: Points, confidence: float) -> dict[str, Array]:
    confidence, trial = read_confidence(confidence), Trial.of(problem, points)
    columns: dict[str, Array] = {}
    for name, ends in trial.overall(confidence).items():
        low, high = np.where(np.isnan(points[name]), np.nan, ends)
        columns |= {f"{name}_low": low, f"{name}_high": high}
    for figure in ("rate", "error"):
        columns |= _cell_columns(trial, list_cells(problem), figure, confidence)
    return columns


def with_small_groups(problem: Problem, points: Points, facts: Sequence[dict[str, Any]]) -> Points:
    """With an interval for the rate of each cell that is outside the goal. `facts` has an entry per cell."""
    outside = [index for index, cell in enumerate(facts) if cell["rows"] and not cell["in_goal"]]
    if not outside or problem.inputs is None:
        return points
    cells = list_cells(problem)
    columns = _cell_columns(Trial.of(problem, points), [cells[i] for i in outside], "rate", _SMALL_GROUP_CONFIDENCE)
    return Points(points.weights, points.columns | columns)
