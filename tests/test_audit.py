"""The audit's facts, against fairlearn and plain counting, and its report."""

import json
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import demographic_parity_difference, demographic_parity_ratio, equalized_odds_difference
from scipy import stats

from benchmarks.certification import SCENARIOS, draw, population
from fairtorch_avg import DemographicParity, Discrete, EqualizedOdds, FairAveragingHead, audit, fit_front

pytestmark = pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
DECIDE = {"task": "binary", "output": "decision"}


def rows(size, seed, scenario=0):
    return draw(population(SCENARIOS[scenario], 2), size, np.random.default_rng(seed))


@pytest.fixture(scope="module")
def front():
    return fit_front(*rows(6000, 0), DemographicParity(), group_aware=True, favorable_label=0, **DECIDE)


@pytest.fixture(scope="module")
def head(front):
    return front.select(max_gap=0.1)


def test_the_facts_agree_with_fairlearn_and_with_counting(head):
    preds, target, groups = rows(3000, 1)
    result = audit(head, preds, target, groups)
    facts = json.loads(result.to_json())
    before, after = (preds[:, 0] > 0.5).astype(int), head(preds, groups).numpy()
    odds = next(line["gap"] for line in facts["other_notions"] if line["notion"] == "EqualizedOdds")
    for when, decisions in (("before", before), ("after", after)):
        found = [facts["overall"]["gap"], odds, facts["four_fifths"]["ratio"], facts["overall"]["error"]]
        assert [figure[when]["value"] for figure in found] == pytest.approx(
            [
                demographic_parity_difference(target, decisions, sensitive_features=groups),
                equalized_odds_difference(target, decisions, sensitive_features=groups),
                demographic_parity_ratio(target, 1 - decisions, sensitive_features=groups),
                np.mean(decisions != target),
            ]
        )
    for group, line in result.to_frame().iterrows():
        inside = groups == group
        interval = stats.binomtest(int(after[inside].sum()), int(inside.sum())).proportion_ci()
        assert (line["rows"], line["rate_after_low"], line["rate_after_high"]) == pytest.approx(
            (inside.sum(), *interval)
        )
        changes = facts["changes"][group]
        assert (changes["rose"], changes["fell"]) == ((after > before)[inside].sum(), (after < before)[inside].sum())
        assert facts["four_fifths"]["groups"][group]["rate"]["after"]["value"] == pytest.approx(
            1 - after[inside].mean()
        )
    assert (facts["goal"], facts["head"]["reads"], facts["fit"]["rows"]) == ("max_gap=0.1", "group", 6000)


@pytest.mark.parametrize(
    ("size", "goal", "verdict"),
    [
        (5000, {"max_gap": 0.2}, "pass"),
        (5000, {"max_gap": 0.02}, "fail"),
        (40, {"max_gap": 0.15}, "inconclusive"),
        (5000, {"min_ratio": 0.7}, "pass"),
        (5000, {"min_ratio": 0.97}, "fail"),
        (5000, {"max_error": 0.3}, "pass"),
        (5000, {"max_error": 0.1}, "fail"),
    ],
)
def test_verdicts(head, size, goal, verdict):
    assert audit(head, *rows(size, 1), **goal).verdict == verdict


def test_a_loaded_head_remembers_its_criterion_and_options(tmp_path):
    def columns(size, seed):
        preds, target, groups = rows(size, seed)
        race = np.array(["a", "b"], object)[groups]
        race[:5], race[5:105] = "tiny", None
        return preds, target, pd.DataFrame({"race": race, "sex": np.arange(size) % 2 == 0})

    options = {"favorable_label": 1, "missing_groups": "ignore", "small_groups": "report"}
    head = fit_front(*columns(3000, 0), EqualizedOdds(grouping="separate"), **DECIDE, **options).select(max_gap=0.3)
    head.save(tmp_path / "head.json")
    first, second = (audit(one, *columns(2000, 1)) for one in (head, FairAveragingHead.load(tmp_path / "head.json")))
    assert json.loads(first.to_json()) | {"created": 0} == json.loads(second.to_json()) | {"created": 0}
    assert second.facts["left_out"]["rows_without_group"] == {"race": 100, "sex": 0}
    assert "race=tiny" in second.flags["groups_left_out"]
    assert second.facts["fit"]["is_audited_criterion"]


def test_backbones_run_once_per_row_in_batches(head):
    sizes = []

    def column(index):
        def run(table, scale):
            sizes.append(len(table))
            return table[:, index] * scale

        return run

    whole = FairAveragingHead.from_state(head.state, [column(0), column(1)])
    preds, target, groups = rows(250, 1)
    inputs = {"table": torch.tensor(preds), "scale": 1.0}
    found = audit(whole, inputs, target, groups, batch_size=100)
    assert sizes == [100, 100, 100, 100, 50, 50]
    assert found.facts["groups"] == audit(head, preds, target, groups).facts["groups"]
    with pytest.raises(ValueError, match="`inputs` has 250 rows but `target` has 200"):
        audit(whole, inputs, target[:200], groups[:200], batch_size=100)


def test_calibration_rows_are_refused_and_certification_rows_flagged(front, head):
    with pytest.raises(ValueError, match="calibration rows"):
        audit(head, *(column[::-1].copy() for column in rows(6000, 0)))
    certified = front.certify(*rows(4000, 1), max_gap=0.1)
    assert "reused_rows" in audit(certified, *rows(4000, 1)).flags
    assert "reused_rows" not in audit(certified, *rows(4000, 2)).flags


def test_a_missing_group_or_an_unbounded_criterion_never_passes(head):
    preds, target, groups = rows(1000, 1)
    for own in ({}, {"criterion": EqualizedOdds()}):
        result = audit(head, preds, target, 0 * groups, max_gap=0.9, **own)
        assert result.verdict == "inconclusive"
        assert "no rows for '1" in result.facts["reason"]
        assert json.loads(result.to_json())["value"] is None
    scores = fit_front(*rows(1000, 0, 4), EqualizedOdds(), task="regression").select(max_gap=0.9)
    result = audit(scores, *rows(1000, 1, 4))
    assert result.verdict == "inconclusive"
    assert "Kernel" in result.facts["reason"]


def test_levelling_down_is_flagged_against_a_given_baseline(head):
    preds, _, groups = rows(3000, 1)
    after = head(preds, groups).numpy()
    # The baseline is always right, and gives group 0 the good decision, 0, more often than the head does.
    baseline = np.where((groups == 0) & (np.arange(3000) % 2 == 0), 0, after)
    assert "levelling_down" in audit(head, preds, baseline, groups, baseline=baseline).flags
    assert "levelling_down" not in audit(head, *rows(3000, 1)).flags


def test_fingerprints_follow_the_head_and_the_data(front, head):
    preds, target, groups = rows(500, 1)
    flipped = np.concatenate([1 - target[:1], target[1:]])
    cases = [(head, target), (front.select(max_gap=0.2), target), (head, flipped)]
    first, other_head, other_data = (audit(one, preds, outcomes, groups).facts for one, outcomes in cases)
    assert other_head["head"]["fingerprint"] != first["head"]["fingerprint"] == other_data["head"]["fingerprint"]
    assert other_data["data_fingerprint"] != first["data_fingerprint"] == other_head["data_fingerprint"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_names_stay_text(tmp_path):
    names = np.array(["<script>a & b</script>", '<img src="é">'])

    def named(seed):
        preds, target, groups = rows(1500, seed)
        return pd.DataFrame(preds, columns=["<i>first</i>", "</table>"]), target, names[groups]

    head = fit_front(*named(0), DemographicParity(), group_aware=True, favorable_label=1, **DECIDE).select(max_gap=0.1)
    audit(head, *named(1), max_gap=0.3).to_html(tmp_path / "report.html", title="<u>Loans</u>")
    page = Page(tmp_path / "report.html")
    assert all(text in page.text for text in [*names, "<i>first</i>", "</table>", "<u>Loans</u>", "Pass: the goal"])
    assert not page.tags & {"script", "img", "i", "u", "link"}
    assert not page.attributes & {"src", "href"}
    assert {"svg", "polyline"} <= page.tags


@pytest.mark.parametrize("output", ["decision", "probability", "score"])
def test_multiclass_heads_with_weights_and_covariates(output, tmp_path):
    def sample(seed):
        random = np.random.default_rng(seed)
        groups, logits = random.integers(2, size=900), random.normal(size=(900, 1, 3))
        logits[:, 0, 0] += groups
        target = (logits[:, 0] + random.gumbel(size=(900, 3))).argmax(1)
        extras = {"covariates": random.integers(2, size=900), "sample_weight": random.random(900) + 0.5}
        return (logits, target, groups), extras

    (old, old_extras), (new, extras) = sample(0), sample(1)
    options = {"task": "multiclass", "num_classes": 3, "output": output, "from_logits": True, "favorable_label": 2}
    front = fit_front(*old, DemographicParity(given=Discrete()), **options, **old_extras)
    head = front.select(fairness_weight=0)
    result = audit(head, *new, max_gap=0.01, **extras)
    outputs = head(new[0]).numpy()
    first = outputs == 0 if output == "decision" else outputs[:, 0]
    rate = np.average(first[new[2] == 1], weights=extras["sample_weight"][new[2] == 1])
    assert result.to_frame().set_index("group").loc["1, class 0", "rate_after"] == pytest.approx(rate)
    assert result.verdict == "fail"
    result.to_html(tmp_path / "report.html")
    assert "large-sample" in Page(tmp_path / "report.html").text


def test_a_head_without_a_record_needs_a_criterion_and_a_goal(head, tmp_path):
    bare = FairAveragingHead.from_state(replace(head.state, record={}))
    with pytest.raises(ValueError, match="Pass `criterion`"):
        audit(bare, *rows(500, 1), max_gap=0.1)
    with pytest.raises(ValueError, match="needs a goal"):
        audit(head, *rows(500, 1), criterion=EqualizedOdds())
    audit(bare, *rows(500, 1), criterion=EqualizedOdds(), max_gap=0.1).to_html(tmp_path / "report.html")
    assert "Pass `favorable_label`" in Page(tmp_path / "report.html").text


@pytest.mark.parametrize(
    ("baseline", "message"), [("champion", "backbones are"), ([0, 1], "500 outputs"), ([0.3] * 500, "a decision")]
)
def test_bad_baselines(head, baseline, message):
    with pytest.raises(ValueError, match=message):
        audit(head, *rows(500, 1), baseline=baseline)
