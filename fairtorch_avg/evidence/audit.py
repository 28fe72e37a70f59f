"""Test one given head on fresh rows, and report on it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal

import torch

from ..criteria import Criterion, DemographicParity
from ..criteria.config import describe
from ..fitting.details import facts_of
from ..fitting.recipe import require_goal_suits
from ..head import FairAveragingHead
from ..head_state import json_safe, write_whole
from ..inputs import require_aligned
from ..options import Goal
from . import findings
from .flags import flags
from .freshness import require_unseen
from .intervals import read_confidence
from .page import render
from .provenance import describe_head, fingerprint_rows, versions
from .subject import Subject, fit_of, read_rows, recipe_of

if TYPE_CHECKING:
    import pandas as pd

REPORT_VERSION = 1
_TESTABLE = ("max_gap", "min_ratio", "max_error")


@dataclass(frozen=True, repr=False)
class Audit:
    """The result of `audit`. `facts` holds all that the report shows: aggregates, never rows."""

    facts: dict[str, Any]

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        return self.facts["verdict"]

    @property
    def flags(self) -> dict[str, str]:
        """What needs a second look whatever the verdict, such as `"levelling_down"`."""
        return self.facts["flags"]

    def to_frame(self) -> pd.DataFrame:
        """A row per group: its size, and its rate and error before and after, with intervals."""
        import pandas as pd

        return pd.DataFrame(
            {key: line[key] for key in ("group", "rows", "in_goal")}
            | {
                f"{figure}_{when}{suffix}": line[figure][when][end]
                for figure in ("rate", "error")
                for when in findings.WHEN
                for end, suffix in (("value", ""), ("low", "_low"), ("high", "_high"))
            }
            for line in self.facts["groups"]
        )

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The facts as JSON, in which an undefined number is `null`. Given a `path`, they are written there too."""
        text = json.dumps(json_safe(self.facts), indent=1, allow_nan=False) + "\n"
        if path is not None:
            write_whole(path, text)
        return text

    def to_html(self, path: str | os.PathLike[str], *, title: str = "Fairness audit") -> None:
        """Write the report: one page that needs no other file, network or script."""
        write_whole(path, render(self.facts, title))

    def __repr__(self) -> str:
        facts = self.facts
        heading = f"{self.verdict.upper()}: {facts['criterion']}, {facts['goal']}, on {facts['rows']:,} rows"
        return "\n".join([heading, facts["reason"], *(f"Flag: {text}" for text in self.flags.values())])


def _goal(head: FairAveragingHead, given: dict[str, float | None], own_criterion: bool) -> Goal:
    if goal := Goal.read(given):
        return goal
    kind, value = fit_of(head.state).get("goal", (None, None))
    if own_criterion and kind in _TESTABLE:
        return Goal(kind, float(value))
    raise ValueError("`audit` needs a goal to test: `max_gap`, `min_ratio` or `max_error`.")


def audit(
    head: FairAveragingHead,
    inputs: Any,
    target: Any,
    groups: Any,
    *,
    criterion: Criterion | None = None,
    max_gap: float | None = None,
    min_ratio: float | None = None,
    max_error: float | None = None,
    confidence: float = 0.95,
    baseline: Any = None,
    covariates: Any = None,
    sample_weight: Any = None,
    correctors: Any = None,
    favorable_label: int | None = None,
    min_group_size: int | None = None,
    small_groups: Literal["error", "report"] | None = None,
    missing_groups: Literal["error", "ignore"] | None = None,
    batch_size: int = 1024,
) -> Audit:
    """Test whether a head meets a goal in the population that these rows were drawn from.

    The verdict is "pass" or "fail" if the rows show it at `confidence`, and otherwise "inconclusive". The criterion,
    the goal and the options default to those of the head's fit. The calibration rows are refused.

    Args:
        head: With its backbones, or a combiner.
        inputs: What the head takes, for all rows. Backbones run on `batch_size` rows at a time.
        criterion: Another than the fit's. It needs a goal of its own.
        baseline: What "before" means: a backbone's name, or another model's outputs on these rows. By default the
            backbone that was most accurate in the fit.
        correctors: For a combiner, the correctors' values.
        small_groups: By default the groups of the fit's goal are tested. Given this, `min_group_size` or
            `criterion`, these rows decide: `"report"` shows a small group without testing it, and `"error"` tests
            every group, so that a wide interval can make the verdict inconclusive.
    """
    if not isinstance(head, FairAveragingHead):
        raise TypeError(f"`head` must be a FairAveragingHead, such as `module.head`; got {type(head).__name__}.")
    confidence, state = read_confidence(confidence), head.state
    options = {
        "favorable_label": favorable_label,
        "min_group_size": min_group_size,
        "small_groups": small_groups,
        "missing_groups": missing_groups,
    }
    recipe = recipe_of(state, criterion, options)
    goal = _goal(head, dict(zip(_TESTABLE, (max_gap, min_ratio, max_error), strict=True)), criterion is None)
    require_goal_suits(goal, state.layout.options, recipe.options, recipe.criterion)
    columns = {"target": target, "groups": groups, "covariates": covariates, "sample_weight": sample_weight}
    require_aligned(inputs=inputs, baseline=baseline, **columns)
    as_fitted = criterion is None and small_groups is None and min_group_size is None
    with torch.inference_mode(False), torch.no_grad():
        data = read_rows(head, inputs, correctors, batch_size, **columns)
        with torch.autocast(data.preds.device.type, enabled=False):
            subject = Subject.of(state, recipe, data, baseline, criterion is None, as_fitted)
            return Audit(_facts(head, subject, goal, confidence))


def _facts(head: FairAveragingHead, subject: Subject, goal: Goal, confidence: float) -> dict[str, Any]:
    problem, record = subject.problem, subject.state.record
    rows = facts_of(problem)
    seen = [*record.get("earlier_signatures", []), record["signature"]] if record else []
    require_unseen(rows["signature"], seen, problem.members)
    if goal.kind == "min_ratio" and rows["can_be_negative"]:
        raise ValueError(
            "`min_ratio` needs a statistic that cannot be negative, but `target` has negative values. Use `max_gap`."
        )
    trial, parity = subject.trial(), findings.grouped_as_audited(subject, DemographicParity())
    figures, lines = findings.overall(subject, trial, confidence), findings.groups(trial, confidence)
    facts = {
        "format": "fairtorch_avg.audit",
        "version": REPORT_VERSION,
        **findings.verdict(trial, figures, goal, confidence),
        "criterion": describe(problem.criterion),
        "confidence": confidence,
        "basis": "binomial" if trial.counts_rows else "asymptotic",
        "rows": rows["rows"],
        "weighted": problem.sample.weight is not None,
        "favorable_label": problem.options.favorable_label,
        "ratio_is_of_favorable": problem.options.favorable_label is not None
        and all(part.notion.is_prediction for part in problem.parts),
        "is_conditional": any(part.is_conditional for part in problem.parts),
        "loss": problem.options.loss,
        "baseline": subject.baseline,
        "constant_error": rows["constant_error"],
        "overall": figures,
        "groups": lines,
        "other_notions": findings.other_notions(subject, confidence),
        "four_fifths": findings.four_fifths(subject, parity, confidence),
        "changes": findings.changes(subject, parity),
        "left_out": {
            "groups": [{key: line[key] for key in ("group", "rows")} for line in lines if not line["in_goal"]],
            "rows_without_group": findings.rows_without_group(parity),
            "notes": rows["notes"],
        },
        "fit": findings.fit(subject),
        "head": describe_head(head),
        "data_fingerprint": fingerprint_rows(problem),
        "versions": versions(),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    return facts | {"flags": flags(subject, parity, facts, rows["signature"])}
