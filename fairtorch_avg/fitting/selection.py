"""Find the point that a goal asks for, or refuse it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..criteria.contrast import Bound
from ..options import NO_LAMBDA, Goal
from ..solvers.points import Points
from ..solvers.problem import TRIVIAL_MARGIN
from ..solvers.route import MARGIN
from .recipe import require_goal_suits
from .record import remedy

if TYPE_CHECKING:
    from .front import ParetoFront

_ROUNDING = 1e-9


class GoalNotReachable(ValueError):
    """No head meets the goal. `front` is the front, `best` the best value on it and `advice` what to try."""

    def __init__(self, reason: str, front: ParetoFront, best: float, advice: str) -> None:
        super().__init__(f"{reason} {advice}")
        self.reason, self.front, self.best, self.advice = reason, front, best, advice

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason, self.front, self.best, self.advice)


def is_trivial(front: ParetoFront, points: Points) -> Any:
    """Where a head is fair only as a constant is: under a criterion that constants meet, and no more accurate."""
    applies = any(notion.constant_is_fair for _, notion in front.recipe.criterion.terms)
    return applies & (points["error"] >= front.constant_error * (1 - TRIVIAL_MARGIN))


def choose(front: ParetoFront, goal: Goal) -> Points:
    recipe = front.recipe
    require_goal_suits(goal, recipe.layout.options, recipe.options, recipe.criterion)
    if goal.kind == "lam":
        return _at_lambda(front, goal.value)
    if goal.bound is not None:
        return _most_accurate(front, goal, goal.bound)
    points = front.points.undominated()
    if not len(points):
        raise GoalNotReachable("The gap is undefined at every point.", front, math.nan, "Use rows of every group.")
    if goal.kind == "max_error":
        return _fairest(front, goal, points)
    gap, error = ((points[name] - points[name].min()) / (np.ptp(points[name]) or 1) for name in ("gap", "error"))
    return points.take(np.argmin(goal.value * gap + (1 - goal.value) * error))


def _at_lambda(front: ParetoFront, lam: float) -> Points:
    lambdas = front.points["lambda"]
    if (lambdas == lam).any():
        return front.points.take(np.argmax(lambdas == lam))
    if np.isnan(lambdas).all():
        raise ValueError(NO_LAMBDA.format("lam"))
    if front.route is None:
        raise ValueError(f"`lam` is {lam:g}, but this front can no longer solve. Pass one of `front.lambdas`.")
    return front.route.solve(np.array([float(lam)]))


def _fairest(front: ParetoFront, goal: Goal, points: Points) -> Points:
    passing = np.flatnonzero(points["error"] <= goal.value)
    if not len(passing):
        best = float(points["error"].min())
        reason = f"No head meets {goal}: the lowest error is {best:.4g}."
        raise GoalNotReachable(reason, front, best, "Allow that much, or add a more accurate backbone.")
    chosen = points.take(passing[0])
    if front.route is None or passing[0] == 0:
        return chosen
    limit = goal.value * (1 - MARGIN)
    refined = front.route.towards(chosen, points.take(passing[0] - 1), lambda found: found["error"] <= limit)
    return refined if refined["gap"][0] < chosen["gap"][0] and refined["error"][0] <= goal.value else chosen


def _most_accurate(front: ParetoFront, goal: Goal, bound: Bound) -> Points:
    if bound.on_ratio and front.facts["can_be_negative"]:
        raise ValueError(
            "`min_ratio` needs a statistic that cannot be negative, but `target` has negative values. Use `max_gap`."
        )
    chosen = front.points.best(bound) if front.route is None else front.route.meet(bound, front.points)
    # Perfect parity can be had only up to rounding.
    perfect = bound.value == bound.on_ratio
    unit = 1.0 if bound.on_ratio else float(np.nan_to_num(front.backbones["gap"]).max())
    met = chosen.shortfall(bound)[0] <= perfect * _ROUNDING * unit
    if met and (goal.allow_trivial or not is_trivial(front, chosen)[0]):
        return chosen
    known = Points.join(front.points, chosen)
    useful = known if goal.allow_trivial else known.take(~is_trivial(front, known))
    name, advice = "ratio" if bound.on_ratio else "gap", remedy(front.recipe)
    best = float(useful.take(useful.shortfall(bound).argmin())[name][0]) if len(useful) else math.nan
    reason = f"No head meets {goal}."
    if met:
        reason = (
            f"Only a head that is no better than a constant meets {goal} (error {chosen['error'][0]:.4g}, against "
            f"{front.constant_error:.4g})."
        )
        advice += " `allow_trivial=True` accepts that head."
    found = f" The best {name} of a useful head is {best:.4g}." if not math.isnan(best) else ""
    raise GoalNotReachable(reason + found, front, best, advice)
