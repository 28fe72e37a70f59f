"""The facts of an audit, as plain data. A figure is its `value` with the `low` and `high` end of its interval."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..criteria import (
    Buckets,
    DemographicParity,
    DisparateMistreatment,
    EqualizedOdds,
    EqualOpportunity,
    FalseOmissionParity,
    FalsePositiveParity,
    PredictiveParity,
)
from ..criteria.base import Notion
from ..criteria.config import describe, to_config
from ..fitting.details import facts_of, list_cells
from ..fitting.recipe import require_goal_suits
from ..options import Goal
from ..solvers.points import Array
from .bounds import obstacle
from .intervals import Trial
from .shortage import rows_needed, why_undefined
from .subject import Subject, fit_of

Facts = dict[str, Any]
WHEN = ("before", "after")
FOUR_FIFTHS = Goal("min_ratio", 0.8)
_MOST_CLASSES_FOR_ODDS = 20


def _before_and_after(values: Array, low: Array, high: Array) -> Facts:
    return {
        when: {"value": float(values[i]), "low": float(low[i]), "high": float(high[i])} for i, when in enumerate(WHEN)
    }


def overall(subject: Subject, trial: Trial, confidence: float) -> Facts:
    """The error, gap and ratio."""
    problem = trial.problem
    values = problem.evaluate_outputs(subject.outputs).columns()
    figures = {name: _before_and_after(values[name], *ends) for name, ends in trial.overall(confidence).items()}
    return figures if has_ratio(trial) else {name: figures[name] for name in ("error", "gap")}


def has_ratio(trial: Trial) -> bool:
    problem = trial.problem
    try:
        require_goal_suits(FOUR_FIFTHS, problem.head, problem.options, problem.criterion)
    except ValueError:
        return False
    return not facts_of(problem)["can_be_negative"] if problem.head.task == "regression" else True


def verdict(trial: Trial, figures: Facts, goal: Goal, confidence: float) -> Facts:
    """Whether the head meets the goal. A pass and a fail are each wrong with a chance of at most `1 - confidence`."""
    name = {"max_gap": "gap", "min_ratio": "ratio", "max_error": "error"}[goal.kind]
    after, risk, bound = figures[name]["after"], 1 - confidence, goal.bound
    found = {"goal": str(goal), "measure": name, "bound": goal.value, "value": after["value"], "limit": math.nan}
    reasons = [obstacle(notion, name == "ratio") for _, notion in trial.problem.criterion.terms if bound is not None]
    if any(reasons):
        return found | {"verdict": "inconclusive", "reason": next(filter(None, reasons))}
    limits = trial.limits and trial.limits.take(1)
    if bound is None:
        worst = after["value"] + float(trial.errors[-1].rise(risk).ravel()[1])
    else:
        assert limits is not None
        worst = float(limits.worst(bound.on_ratio, risk)[0])
    if math.isnan(worst) or math.isnan(after["value"]):
        return found | {"verdict": "inconclusive", "reason": f"The {name} has no value. {why_undefined(trial.problem)}"}
    sign, most, least, best = (
        (-1, "least", "most", after["high"]) if name == "ratio" else (1, "most", "least", after["low"])
    )
    seen, sure = f"The {name} is {after['value']:.4g} on these rows", f"with {100 * confidence:g}% confidence"
    found["limit"] = worst
    if sign * worst <= sign * goal.value:
        return found | {"verdict": "pass", "reason": f"{seen} and, {sure}, at {most} {worst:.4g} in the population."}
    if sign * best > sign * goal.value:
        return found | {"verdict": "fail", "reason": f"{seen} and, {sure}, at {least} {best:.4g} in the population."}
    reason = f"{seen}, but {sure} one can only say that it is at {most} {worst:.4g} in the population."
    if sign * after["value"] > sign * goal.value:
        reason += " It misses the goal here, by no more than chance could explain."
    elif bound is not None and limits is not None:
        needed = rows_needed(limits, bound, after["value"], risk, trial.problem.sample.size)
        if trial.problem.sample.size < needed < math.inf:
            reason += f" If it is as measured, about {needed:,.0f} rows like these would show the goal."
    return found | {"verdict": "inconclusive", "reason": reason}


def groups(trial: Trial, confidence: float) -> list[Facts]:
    """Each cell's rows, rate and error."""
    parts, lines = trial.problem.parts, []
    counts = [part.row_counts() for part in parts]
    for cell in list_cells(trial.problem):
        line: Facts = {
            "group": cell.name,
            "rows": int(counts[cell.part][cell.label, cell.group]),
            "in_goal": bool(parts[cell.part].scope.included[cell.label, cell.group]),
        }
        for figure in ("rate", "error"):
            found = trial.cell(figure, cell.part, cell.label, cell.group, cell.column)
            line[figure] = _before_and_after(found.mean, *found.interval(confidence))
        lines.append(line)
    return lines


def _usual_notions(subject: Subject) -> Iterable[Notion]:
    head = subject.problem.head
    yield DemographicParity()
    if head.task == "regression":
        yield EqualizedOdds(target_strata=Buckets(5))
    elif head.width <= _MOST_CLASSES_FOR_ODDS:
        yield EqualizedOdds()
    if head.task == "binary":
        yield from (EqualOpportunity(label=1), FalsePositiveParity())
    if head.output != "score":
        yield from (PredictiveParity(), FalseOmissionParity())
    yield DisparateMistreatment()


def grouped_as_audited(subject: Subject, notion: Notion) -> Trial:
    return subject.trial(replace(notion, grouping=subject.recipe.criterion.terms[0][1].grouping))


def other_notions(subject: Subject, confidence: float) -> list[Facts]:
    """The gap under each usual notion, so that side effects show."""
    return [
        {"notion": describe(notion), "gap": overall(subject, grouped_as_audited(subject, notion), confidence)["gap"]}
        for notion in _usual_notions(subject)
    ]


def four_fifths(subject: Subject, parity: Trial, confidence: float) -> Facts:
    """Each group's rate of the good decision, and its ratio to the highest. `parity` is under DemographicParity."""
    problem, favorable = parity.problem, parity.problem.options.favorable_label
    if problem.head.output != "decision":
        return {"verdict": "not assessed", "reason": "The rule is about decisions, and this head does not decide."}
    if favorable is None:
        return {"verdict": "not assessed", "reason": "The rule compares the good outcome. Pass `favorable_label`."}
    lines = []
    for part, rates in zip(problem.parts, parity.rates, strict=True):
        column = favorable if problem.members.width > 1 else 0
        good = (rates.complement() if favorable == 0 and problem.members.width == 1 else rates).map(
            lambda values, column=column: values[:, 0, 0, :, column]  # type: ignore[misc]
        )
        included, counts = part.scope.included[0].cpu().numpy(), part.row_counts()[0].tolist()
        low, high = good.interval(confidence)
        highest = np.nan_to_num(good.mean[:, included]).max(1, initial=0)
        for group, rows in enumerate(counts):
            impact = good.mean[:, group] / np.where(highest > 0, highest, math.nan)
            lines.append(
                {
                    "group": part.cell_name(0, group),
                    "rows": rows,
                    "in_goal": bool(included[group]),
                    "rate": _before_and_after(good.mean[:, group], low[:, group], high[:, group]),
                    "impact_ratio": dict(zip(WHEN, impact.tolist(), strict=True)),
                }
            )
    figures = overall(subject, parity, confidence)
    found = verdict(parity, figures, FOUR_FIFTHS, confidence)
    return found | {"favorable_label": favorable, "ratio": figures["ratio"], "groups": lines}


def changes(subject: Subject, parity: Trial) -> list[Facts]:
    """Per group and then for everyone: how many rows' outputs rose, fell or changed at all, and by how much."""
    problem, moved = parity.problem, subject.outputs[1] - subject.outputs[0]
    flags = {"changed": moved.abs().amax(1) > 1e-9 * (problem.members.high - problem.members.low)}
    if problem.members.width == 1 or problem.options.favorable_label is not None:
        along = moved[:, (problem.options.favorable_label or 0) if problem.members.width > 1 else 0]
        flags |= {"rose": flags["changed"] & (along > 0), "fell": flags["changed"] & (along < 0)}
    members = [
        (part.cell_name(0, group), inside)
        for part in problem.parts
        for group, inside in enumerate(part.attribute.indicators().T)
    ]
    counted = torch.ones_like(flags["changed"]) if problem.sample.weight is None else problem.sample.weight > 0
    return [
        {"group": name, "rows": int((inside & counted).sum())}
        | {key: int((flag & inside & counted).sum()) for key, flag in flags.items()}
        | {"mean_size": float(moved[inside & counted].abs().amax(1).mean())}
        for name, inside in [*members, ("all rows", counted)]
    ]


def rows_without_group(parity: Trial) -> dict[str, int]:
    return {part.attribute.name: int((~part.attribute.indicators().any(1)).sum()) for part in parity.problem.parts}


def _audits_what_was_fitted(subject: Subject) -> bool:
    fitted, recipe, parts = fit_of(subject.state), subject.recipe, subject.problem.parts
    return (
        to_config(recipe.criterion) == fitted["criterion"]
        and recipe.options.favorable_label == fitted["options"]["favorable_label"]
        and len(parts) == len(recipe.coverage)
        and all(set(c.labels) <= set(part.attribute.labels) for c, part in zip(recipe.coverage, parts, strict=True))
    )


def fit(subject: Subject) -> Facts | None:
    """The front and the chosen point, on the calibration rows. `None` for weights that were trained outside a fit."""
    record = subject.state.record
    if "fit" not in record:
        return None
    certificate = record.get("certificate")
    return {key: record[key] for key in ("criterion", "goal", "rows")} | {
        "is_audited_criterion": _audits_what_was_fitted(subject),
        "front": record["fit"]["front"],
        "chosen": {name: record["after"][name] for name in ("gap", "ratio", "error")},
        "certificate": certificate and {key: value for key, value in certificate.items() if key != "signature"},
    }
