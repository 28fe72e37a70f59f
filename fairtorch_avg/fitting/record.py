"""The cost of a chosen head, put in plain sight."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from typing import Any

import numpy as np

from ..criteria.config import describe, to_config
from ..options import Goal
from ..solvers.points import Points
from .recipe import Recipe

_OVERALL = ("error", "gap", "ratio", "decision_gap", "worst_stratum", "noise_floor")
_KEPT_OPTIONS = ("loss", "min_group_size", "small_groups", "missing_groups", "favorable_label")
_KEPT_POINTS = 20
NOT_CONVERGED = "The solver did not converge, so a more accurate head may exist. The figures shown are real."


class FairnessWarning(UserWarning):
    """A fit or a chosen head needs a second look."""


def remedy(recipe: Recipe) -> str:
    """The next thing to try for a head that pays too much for fairness."""
    head = recipe.layout.options
    if not all(notion.constant_is_fair for _, notion in recipe.criterion.terms):
        return "Loosen the goal, or add a backbone that serves the worse-off group better."
    if not head.constants or head.nonnegative:
        return "Use `constants=True` and `nonnegative=False`, add `correctors`, or loosen the goal."
    if head.group_aware:
        return "Loosen the goal, or add a backbone with continuous scores or more signal."
    more = "a stronger corrector" if recipe.layout.members.correctors else "`correctors` (see `train_corrector`)"
    return f"Add {more} or set `group_aware=True`, where the law allows it, or loosen the goal."


def record_of(recipe: Recipe, facts: dict[str, Any], goal: Goal, pair: Points, baseline: str) -> dict[str, Any]:
    """`pair` is the most accurate backbone and then the chosen head, with their details."""
    names = [*(name for name in _OVERALL if name in pair.columns), *(n for n in pair.columns if n.startswith("gap["))]
    before, after = ({name: float(pair[name][index]) for name in names} for index in (0, 1))
    groups = [
        {key: cell[key] for key in ("group", "rows", "in_goal")}
        | {
            f"{figure}_{when}": float(pair[f"{figure}[{cell['group']}]"][index])
            for figure in ("rate", "error")
            for index, when in enumerate(("before", "after"))
        }
        for cell in facts["cells"]
    ]
    for group in groups:
        if not group["in_goal"] and f"rate_low[{group['group']}]" in pair.columns:
            group["interval"] = [float(pair[f"rate_{end}[{group['group']}]"][1]) for end in ("low", "high")]
    warnings = []
    gain, kept = (facts["constant_error"] - figures["error"] for figures in (before, after))
    if gain > 0 and kept < gain / 2:
        share = f"only {kept / gain:.0%}" if kept > 0.005 * gain else "none"
        warnings.append(f"This head keeps {share} of the best backbone's gain over a constant. {remedy(recipe)}")
    if after["error"] > before["error"] * (1 + 1e-6) and not helps_a_group(facts["cells"], groups):
        warnings.append(
            f"This head helps no group: it comes closer to parity by making groups worse off. {remedy(recipe)}"
        )
    if goal.kind == "max_gap" and goal.value < after.get("noise_floor", math.nan):
        warnings.append(
            f"{goal} is below the noise floor of {after['noise_floor']:.3g}, the gap that groups treated alike would "
            "show here, so the head is fitting noise. Loosen the goal, add rows or use coarser strata."
        )
    if not pair["converged"][1]:
        warnings.append(NOT_CONVERGED)
    notes = list(facts["notes"])
    if recipe.layout.options.group_aware or recipe.layout.members.correctors:
        reads = "each person's group" if recipe.layout.options.group_aware else "a proxy for each person's group"
        notes.append(f"The head reads {reads} on purpose, which the law forbids in some uses.")
    return {
        "criterion": describe(recipe.criterion),
        "goal": str(goal),
        "lambda": float(pair["lambda"][1]),
        "rows": facts["rows"],
        "signature": facts["signature"],
        "baseline": baseline,
        "before": before,
        "after": after,
        "constant_error": facts["constant_error"],
        "groups": groups,
        "notes": notes,
        "warnings": warnings,
    }


def fit_record(recipe: Recipe, goal: Goal, points: Points) -> dict[str, Any]:
    """What an audit needs to know of the fit: its goal, criterion, options and coverage, and a thinned front."""
    criterion = to_config(recipe.criterion)
    try:
        json.dumps(criterion)
    except TypeError:
        criterion = None  # a user's own notion may hold anything; the audit then asks for it
    shown = thinned(points, _KEPT_POINTS)
    return {
        "goal": [goal.kind, goal.value],
        "criterion": criterion,
        "options": {name: getattr(recipe.options, name) for name in _KEPT_OPTIONS},
        "coverage": [[entry.labels, entry.excluded] for entry in recipe.coverage],
        "front": {name: shown[name].tolist() for name in ("gap", "ratio", "error")},
    }


def thinned(points: Points, count: int) -> Points:
    """At most `count` points that span the front, in order of their gap."""
    defined = np.flatnonzero(~np.isnan(points["gap"]))
    order = defined[np.argsort(points["gap"][defined], kind="stable")]
    return points.take(order[np.linspace(0, len(order) - 1, min(count, len(order))).round().astype(int)])


def helps_a_group(cells: list[dict[str, Any]], groups: list[dict[str, Any]]) -> bool:
    """Whether some group's error falls, or its rate of the good outcome rises."""
    error_change: dict[str, float] = defaultdict(float)
    rate_change: dict[tuple[str, int | None], float] = defaultdict(float)
    for cell, group in zip(cells, groups, strict=True):
        if cell["weight"] > 0:
            error_change[cell["owner"]] += cell["weight"] * (group["error_after"] - group["error_before"])
            rate_change[cell["owner"], cell["favorable"]] += cell["weight"] * (
                group["rate_after"] - group["rate_before"]
            )
    # With no favourable label stated, rates that move both ways help someone whichever it is.
    unknown = [change for (_, sign), change in rate_change.items() if sign is None]
    return (
        any(change < 0 for change in error_change.values())
        or any(sign is not None and sign * change > 0 for (_, sign), change in rate_change.items())
        or min(unknown, default=0) < 0 < max(unknown, default=0)
    )
