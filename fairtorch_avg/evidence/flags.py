"""What a reviewer should know besides the verdict."""

from __future__ import annotations

from ..fitting.details import facts_of
from ..fitting.record import helps_a_group
from ..inputs import list_labels
from .findings import WHEN, Facts, groups
from .freshness import same_rows
from .intervals import Trial
from .subject import Subject


def _value(figure: Facts, when: str) -> float:
    return figure[when]["value"]


def _levelling_down(parity: Trial, facts: Facts) -> str | None:
    """`parity` is under DemographicParity, so that its cells are whole groups."""
    figures = facts["overall"]
    if not _value(figures["gap"], "after") < _value(figures["gap"], "before"):
        return None
    cells = facts_of(parity.problem)["cells"]
    lines = [
        {f"{name}_{when}": _value(line[name], when) for name in ("rate", "error") for when in WHEN}
        for line in groups(parity, facts["confidence"])
    ]
    if _value(figures["error"], "after") > _value(figures["error"], "before") and not helps_a_group(cells, lines):
        return (
            "The gap narrowed by making groups worse off: no group has a lower error or is known to have a higher "
            "rate of the good outcome."
        )
    gains = [
        cell["favorable"] * (line["rate_after"] - line["rate_before"])
        for cell, line in zip(cells, lines, strict=True)
        if cell["favorable"] and cell["rows"]
    ]
    if gains and min(gains) < 0 and max(gains) <= 0:
        return (
            "The gap narrowed by making groups worse off: the good outcome became rarer for some and commoner for none."
        )
    return None


def _cost(facts: Facts) -> str | None:
    gain, kept = (facts["constant_error"] - _value(facts["overall"]["error"], when) for when in WHEN)
    if kept <= 1e-6 * facts["constant_error"]:
        return "On these rows the head is no more accurate than the best constant."
    return f"The head keeps only {kept / gain:.0%} of the baseline's gain over a constant." if kept < gain / 2 else None


def _side_effects(facts: Facts) -> str | None:
    wider = [
        line["notion"] for line in facts["other_notions"] if line["gap"]["after"]["low"] > line["gap"]["before"]["high"]
    ]
    return f"The head clearly widens the gap under {', '.join(wider)}." if wider else None


def _reuse(subject: Subject, signature: list[float]) -> str | None:
    certificate = subject.state.record.get("certificate")
    if certificate and same_rows(signature, certificate["signature"], subject.problem.members):
        return (
            "These rows certified the head, so they helped to choose it. Its certificate stands, but the intervals "
            "here are optimistic and a pass of a stricter goal is not assured."
        )
    return None


def flags(subject: Subject, parity: Trial, facts: Facts, signature: list[float]) -> dict[str, str]:
    """Each flag that applies, by name."""
    outside = [line["group"] for line in facts["left_out"]["groups"]]
    reads = {"group": "each person's group", "proxy": "a proxy for each person's group"}.get(facts["head"]["reads"])
    found = {
        "other_models": "The head's models are not those that it was fitted on."
        if facts["head"]["models_changed"]
        else None,
        "reused_rows": _reuse(subject, signature),
        "levelling_down": _levelling_down(parity, facts),
        "cost": _cost(facts),
        "side_effects": _side_effects(facts),
        "groups_left_out": f"The verdict does not cover {list_labels(outside)}." if outside else None,
        "rows_left_out": " ".join(facts["left_out"]["notes"]),
        "reads_group": reads and f"The head reads {reads} on purpose, which the law forbids in some uses.",
    }
    return {name: text for name, text in found.items() if text}
