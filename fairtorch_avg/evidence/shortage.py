"""Say why rows fail to show a goal, and how many would do."""

from __future__ import annotations

import math

from ..criteria.contrast import Bound
from ..inputs import list_labels
from ..solvers.problem import Problem
from .bounds import Limits


def why_undefined(problem: Problem) -> str:
    empty = [
        part.cell_name(label, group)
        for part in problem.parts
        for label, group in (part.scope.included & (part.row_counts() == 0)).nonzero().tolist()
    ]
    if empty:
        return f"`groups` has no rows for {list_labels(empty)}, which the goal covers."
    return "It has no limits on these rows: a rate or its denominator is negative or empty, or a group meets no other."


def rows_needed(limits: Limits, bound: Bound, value: float, risk: float, rows: int) -> float:
    """About how many rows like these would show the bound for one head, if its true gap or ratio were `value`."""
    room = bound.value / value if bound.on_ratio and value > 0 else bound.value - value
    if not (0 < room < 1 if bound.on_ratio else room > 0):
        return math.inf
    needed = rows * limits.growth_needed(Bound(room, bound.on_ratio), risk)
    return float(f"{needed:.2g}")
