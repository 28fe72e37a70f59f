"""An audit's facts as one self-contained page."""

from __future__ import annotations

from importlib.resources import files

from ..summary import describe_certificate
from .chart import chart
from .findings import WHEN, Facts
from .markup import Markup, figure, join, number, table, tag

_MEANINGS = {
    "DemographicParity": "mean output",
    "EqualizedOdds": "mean output at each true outcome",
    "EqualOpportunity": "mean output where the outcome is the stated one",
    "FalsePositiveParity": "mean output where the outcome is 0",
    "PredictiveParity": "share of positive predictions that are right",
    "FalseOmissionParity": "share of negative predictions that are wrong",
    "DisparateMistreatment": "error",
}
_HEADLINES = {
    "pass": "Pass: the goal is met",
    "fail": "Fail: the goal is not met",
    "inconclusive": "Inconclusive: these rows do not show whether the goal is met",
}
_READS = {
    "group": "Yes: it reads each person's group.",
    "proxy": "By proxy: it averages in models that predict the group.",
    "neither": "No. Its backbones still see whatever their inputs hold.",
}


def _note(*text: object) -> Markup:
    return tag("p", *text, kind="note")


def _both(pair: Facts) -> list[Markup]:
    return [figure(pair[when]) for when in WHEN]


def _name(line: Facts) -> Markup:
    return join(line["group"], "" if line["in_goal"] else tag("small", "outside the goal: not tested"))


def _verdict(facts: Facts) -> Markup:
    side = "at least" if facts["measure"] == "ratio" else "at most"
    goal = f"Goal: the {facts['measure']} is {side} {facts['bound']:g}, under {facts['criterion']}."
    lines = tag("b", _HEADLINES[facts["verdict"]]), tag("p", goal), tag("p", facts["reason"])
    flags = tag("ul", *(tag("li", text) for text in facts["flags"].values())) if facts["flags"] else _note("Nothing.")
    return join(tag("div", *lines, kind=f"verdict {facts['verdict']}"), tag("h2", "Flagged for the reviewer"), flags)


def _error_name(facts: Facts) -> str:
    options = facts["head"]["options"]
    if options["output"] != "decision":
        return f"the mean {facts['loss']} loss"
    if options["threshold"] == 0.5:
        return "the share of wrong decisions"
    return f"the share of wrong decisions, weighted for a threshold of {options['threshold']:g}"


def _overall(facts: Facts) -> Markup:
    fit, favorable = facts["fit"], facts["favorable_label"]
    good = f" of the good outcome, {favorable}," if facts["ratio_is_of_favorable"] else ""
    return join(
        tag("h2", "The trade-off"),
        _note(
            f"Before is {facts['baseline']}; after is the head. Small figures are {100 * facts['confidence']:g}% ",
            "intervals. The gap is the largest difference between two groups' rates",
            f", and the ratio the lowest rate{good} over the highest" if "ratio" in facts["overall"] else "",
            f". The error is {_error_name(facts)}; ignoring the inputs gives {number(facts['constant_error'])}.",
        ),
        table(["", "Before", "After"], [[name.capitalize(), *_both(pair)] for name, pair in facts["overall"].items()]),
        Markup(chart(facts)),
        _note(f"The head was fitted for {fit['criterion']}, {fit['goal']}, on {fit['rows']:,} other rows.")
        if fit
        else "",
        _note(describe_certificate(fit["certificate"])) if fit and fit["certificate"] else "",
    )


def _in_words(meaning: str, facts: Facts) -> str:
    options = facts["head"]["options"]
    if options["output"] != "decision":
        return meaning
    return meaning.replace(
        "mean output", "share of decisions " + ("that are 1" if options["task"] == "binary" else "for a class")
    )


def _groups(facts: Facts) -> Markup:
    meaning = _MEANINGS.get(facts["criterion"].removesuffix(" given covariates"))
    whole = " Rates here are over all strata; the gap compares groups within each." if facts["is_conditional"] else ""
    return join(
        tag("h2", "Each group"),
        _note(f"A group's rate is its {_in_words(meaning, facts)}.", whole) if meaning else "",
        table(
            ["Group", "Rows", "Rate before", "Rate after", "Error before", "Error after"],
            [[_name(g), f"{g['rows']:,}", *_both(g["rate"]), *_both(g["error"])] for g in facts["groups"]],
        ),
    )


def _four_fifths(facts: Facts) -> Markup:
    rule = facts["four_fifths"]
    heading = join(
        tag("h2", "The four-fifths rule"), tag("p", tag("b", rule["verdict"].capitalize()), ". ", rule["reason"])
    )
    if "groups" not in rule:
        return heading
    return join(
        heading,
        _note(
            f"Each group should get the good decision, {rule['favorable_label']}, at least 0.8 times as often as "
            "the group that gets it most."
        ),
        table(
            ["Group", "Rows", "Good decisions before", "Good decisions after", "Ratio before", "Ratio after"],
            [
                [_name(g), f"{g['rows']:,}", *_both(g["rate"]), *(number(g["impact_ratio"][when]) for when in WHEN)]
                for g in rule["groups"]
            ],
        ),
    )


def _changes(facts: Facts) -> Markup:
    options, favorable, lines = facts["head"]["options"], facts["favorable_label"], facts["changes"]
    decides = options["output"] == "decision"
    names = {"changed": "Changed", "rose": "Rose", "fell": "Fell"}
    if decides and favorable is None:
        names |= {"rose": "From 0 to 1", "fell": "From 1 to 0"}
    elif decides:
        gained, lost = ("fell", "rose") if favorable == 0 and options["task"] == "binary" else ("rose", "fell")
        names = {"changed": "Changed", gained: "Gained the good decision", lost: "Lost it"}
    names = {key: name for key, name in names.items() if key in lines[0]}

    def row(line: Facts) -> list[object]:
        counts = [
            join(f"{line[key]:,}", tag("small", f"{line[key] / line['rows']:.1%}" if line["rows"] else ""))
            for key in names
        ]
        return [line["group"], f"{line['rows']:,}", *counts, *([] if decides else [number(line["mean_size"])])]

    return join(
        tag("h2", f"Whose {'decisions' if decides else 'outputs'} changed"),
        table(["Group", "Rows", *names.values(), *([] if decides else ["Mean size of change"])], map(row, lines)),
    )


def _other_notions(facts: Facts) -> Markup:
    meanings = _MEANINGS | {"EqualOpportunity": "mean output where the outcome is 1"}
    return join(
        tag("h2", "Other notions of fairness"),
        _note("Notions conflict, so narrowing one gap can widen another. These are not conditioned on covariates."),
        table(
            ["Notion", "Gap before", "Gap after"],
            [
                [join(n["notion"], tag("small", _in_words(meanings[n["notion"]], facts))), *_both(n["gap"])]
                for n in facts["other_notions"]
            ],
        ),
    )


def _left_out(facts: Facts) -> Markup:
    out = facts["left_out"]
    items = [f"{g['group']} ({g['rows']:,} rows) is shown but not tested." for g in out["groups"]]
    items += [
        f"{count:,} rows have no value of {name!r}. They count for the error but not for that gap."
        for name, count in out["rows_without_group"].items()
        if count
    ]
    items += out["notes"]
    return join(tag("h2", "Left out"), tag("ul", *(tag("li", item) for item in items)) if items else _note("Nothing."))


def _head(facts: Facts) -> Markup:
    head, options = facts["head"], facts["head"]["options"]
    returns = f"A {options['task']} {options['output']}"
    if (options["task"], options["output"]) == ("binary", "decision"):
        returns += f": 1 where the weighted average exceeds {head['cutoff']:.6g}"
    return join(
        tag("h2", "The head"),
        table([], [["Returns", f"{returns}."], ["Uses the group", _READS[head["reads"]]]]),
        table(["Member", "Weight"], [[name, f"{weight:.4f}"] for name, weight in head["weights"].items()]),
    )


def _method(facts: Facts) -> Markup:
    basis = "exact binomial limits for each group" if facts["basis"] == "binomial" else "large-sample approximations"
    models = [[f"Model {name}", tag("code", digest or "none")] for name, digest in facts["head"]["models"].items()]
    return join(
        tag("h2", "Method and provenance"),
        _note(
            f"The verdict rests on {basis}. It assumes independent rows from the population that the head will ",
            "serve, unseen by the head and its models, and a goal that was set beforehand. A pass uses a one-sided ",
            "limit, which is a little tighter than the interval's end. Each interval holds by itself, not all at once.",
            " Rates use the sample weights; counts of rows do not." if facts["weighted"] else "",
        ),
        table(
            [],
            [
                ["Head", tag("code", facts["head"]["fingerprint"])],
                *models,
                ["Data", tag("code", facts["data_fingerprint"])],
                ["Software", ", ".join(f"{name} {version}" for name, version in facts["versions"].items())],
            ],
        ),
        tag("div", *(tag("span", name) for name in ("Reviewed by", "Date", "Signature")), kind="signing"),
    )


def render(facts: Facts, title: str) -> str:
    sections = _verdict, _overall, _groups, _four_fifths, _changes, _other_notions, _left_out, _head, _method
    style = Markup(files(__package__).joinpath("report.css").read_text(encoding="utf-8"))
    top = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    )
    body = tag(
        "body",
        tag("h1", title),
        _note(f"{facts['rows']:,} rows, audited {facts['created'][:16].replace('T', ' ')} UTC"),
        *(section(facts) for section in sections),
    )
    return (
        f'<!doctype html>\n<html lang="en">{tag("head", top, tag("title", title), tag("style", style))}{body}</html>\n'
    )
