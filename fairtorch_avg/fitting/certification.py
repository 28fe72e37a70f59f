"""Find the most accurate head whose goal fresh rows can vouch for."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..criteria import Criterion
from ..criteria.contrast import Bound
from ..evidence.bounds import Limits, obstacle
from ..evidence.freshness import require_little_overlap, require_unseen
from ..evidence.intervals import Trial, read_confidence
from ..evidence.sequence import STARTS, passing
from ..evidence.shortage import rows_needed, why_undefined
from ..options import Goal
from ..solvers.points import Points
from ..solvers.problem import Problem
from .details import facts_of
from .recipe import require_goal_suits
from .selection import GoalNotReachable, choose, is_trivial

if TYPE_CHECKING:
    from .front import ParetoFront

_FINE_ENOUGH = 12


def require_certifiable(criterion: Criterion, goal: Goal | None, confidence: float) -> Bound:
    """Refuse, by name and without rows, what cannot be certified."""
    read_confidence(confidence)
    if goal is None or goal.bound is None:
        raise ValueError(f"A certificate at some `confidence` needs `max_gap` or `min_ratio`; got {goal or 'neither'}.")
    for _, notion in criterion.terms:
        if reason := obstacle(notion, goal.bound.on_ratio):
            raise ValueError(f"Cannot certify {goal}. {reason}")
    return goal.bound


def _in_order(points: Points, bound: Bound) -> Points:
    """From fair to accurate by the goal's own measure, without points that an earlier one beats."""
    shortfall = points.shortfall(bound)
    by_shortfall = Points(points.weights, {"gap": shortfall, "error": points["error"], "index": np.arange(len(points))})
    return points.take(by_shortfall.take(np.isfinite(shortfall)).undominated()["index"])


def _filled_in(problem: Problem, points: Points, bound: Bound) -> Points:
    """With more points inside the bound if there are few, since each step of the sequence gives up accuracy."""
    inside = int((points.shortfall(bound) <= 0).sum())
    if not 0 < inside < _FINE_ENOUGH or len(points) < 2:
        return points
    ends = points.take(np.arange(min(inside + 1, len(points))))
    shortfall = ends.shortfall(bound)
    levels = np.linspace(shortfall[0], min(shortfall[-1], 0), _FINE_ENOUGH + 2)[1:-1]
    between = np.stack([np.interp(levels, shortfall, weights) for weights in ends.weights.T], 1)
    return Points.join(points, problem.measure(between).having({"converged": ends["converged"].all()}))


def candidates(front: ParetoFront, goal: Goal, bound: Bound) -> Points:
    """The heads to test, in order. They meet the goal on the front's own rows, and owe nothing to the fresh ones."""

    def usable(points: Points) -> Points:
        return _in_order(points if goal.allow_trivial else points.take(~is_trivial(front, points)), bound)

    points = _in_order(front.points, bound)
    points = usable(points if front.problem is None else _filled_in(front.problem, points, bound))
    points = points.take(points.shortfall(bound) <= 0)
    # `choose` searches harder, and refuses a goal that is out of reach even on the calibration rows.
    refused = bound.on_ratio and front.facts["can_be_negative"]
    return points if len(points) and not refused else choose(front, goal)


def certify(front: ParetoFront, problem: Problem, goal: Goal, confidence: float) -> tuple[Points, dict[str, Any]]:
    """The certified point, as measured on the front's own rows, and its certificate."""
    recipe = front.recipe
    bound = require_certifiable(recipe.criterion, goal, confidence)
    require_goal_suits(goal, recipe.layout.options, recipe.options, recipe.criterion)
    signature = facts_of(problem)["signature"]
    require_unseen(signature, front.signatures, problem.members)
    if front.problem is not None:
        require_little_overlap(problem, front.problem)
    points = candidates(front, goal, bound)
    trial = Trial.of(problem, points)
    limits = trial.limits
    assert limits is not None
    allowed = 1 - bound.value if bound.on_ratio else bound.value
    used = (1 + points.shortfall(bound) / (allowed or 1)).clip(0)
    passed = passing(used, lambda risk: limits.shows(bound, risk), 1 - confidence)
    if not passed:
        raise _refusal(front, problem, goal, confidence, points.take(0), limits.take(0))
    point = points.take(passed[-1])
    measured = problem.measure(point.weights, point["cutoff"])
    return point, {
        "goal": str(goal),
        "confidence": float(confidence),
        "rows": problem.sample.size,
        "basis": "binomial" if trial.counts_rows else "asymptotic",
        "signature": signature,
        **{name: float(measured[name][0]) for name in ("error", "gap", "ratio")},
    }


def _refusal(
    front: ParetoFront, problem: Problem, goal: Goal, confidence: float, fairest: Points, limits: Limits
) -> GoalNotReachable:
    bound, rows, risk = goal.bound, problem.sample.size, (1 - confidence) * STARTS[0][1]
    assert bound is not None
    name, side = ("ratio", "low") if bound.on_ratio else ("gap", "high")
    worst = float(limits.worst(bound.on_ratio, risk)[0])
    reason = f"Cannot certify {goal} at {100 * confidence:g}% confidence from {rows:,} rows."
    if math.isnan(worst):
        return GoalNotReachable(f"{reason} {why_undefined(problem)}", front, worst, "Add fresh rows of every group.")
    seen = float(problem.measure(fairest.weights, fairest["cutoff"])[name][0])
    head = "The fairest head" if goal.allow_trivial else "The fairest useful head"
    reason += f" {head} shows a {name} of {seen:.3g} on them, which could be as {side} as {worst:.3g}."
    needed = rows_needed(limits, bound, float(fairest[name][0]), risk, rows)
    best = float(limits.best(bound.on_ratio, risk)[0])
    if (best < bound.value if bound.on_ratio else best > bound.value) or needed <= rows:
        advice = (
            f"More fresh rows alone may not help, since its {name} was {fairest[name][0]:.3g} on the {front.rows_name} "
            "rows. Fit on more rows, check that both samples come from one population, or loosen the goal."
        )
    elif math.isinf(needed):
        advice = "No number of rows would do, since the goal leaves no room for sampling error. Loosen it."
    else:
        advice = (
            f"The rows are too few: about {needed:,.0f} with the same mix of groups would do, if the head is as fair "
            f"as on the {front.rows_name} rows. Add fresh rows, or loosen the goal."
        )
    return GoalNotReachable(reason, front, worst, advice)
