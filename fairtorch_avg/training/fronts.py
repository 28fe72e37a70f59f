"""Find one head on the rows of a front."""

from __future__ import annotations

import math

import numpy as np

from ..fitting.front import Chosen, ParetoFront
from ..head import FairAveragingHead

_FIGURES = ("error", "gap", "ratio")


def mark_choice(front: ParetoFront, chosen: Chosen) -> None:
    """Give a front what was chosen on other rows. Without its own rows, it may not have that point."""
    point = chosen.point
    if front.problem is not None:
        front.chosen = Chosen(chosen.goal, front.problem.measure(point.weights, point["cutoff"]))
    else:
        same = np.flatnonzero((front.points.weights == point.weights).all(1))
        front.chosen = Chosen(chosen.goal, front.points.take(same[0])) if len(same) else None


def figures_of(head: FairAveragingHead, front: ParetoFront | None) -> dict[str, float]:
    """The head's own figures on the front's rows; NaN if it has no weights for this front."""
    if front is None or front.problem is None or not head.is_fitted or head.state.layout != front.recipe.layout:
        return dict.fromkeys(_FIGURES, math.nan)
    point = front.problem.measure(np.array([head.state.weights]), np.array([head.cutoff]))
    return {name: float(point[name][0]) for name in _FIGURES}
