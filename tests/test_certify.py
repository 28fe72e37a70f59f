"""Certificates hold, are not vacuous, and are refused where they would not be valid."""

import pickle
import re

import numpy as np
import pytest

from benchmarks.certification import SCENARIOS, draw, population, simulate, truth, worst_false_pass
from fairtorch_avg import (
    Buckets,
    DemographicParity,
    DistributionParity,
    EqualizedOdds,
    FairAveragingHead,
    GoalNotReachable,
    Kernel,
    Sufficiency,
    fit_front,
)
from fairtorch_avg.criteria.contrast import Bound
from fairtorch_avg.evidence.sequence import passing

pytestmark = pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
DP = SCENARIOS[0]


def rows(size, seed, scenario=DP):
    return draw(population(scenario, 2), size, np.random.default_rng(seed))


@pytest.fixture(scope="module")
def front():
    return fit_front(*rows(10_000, 0), DemographicParity(), **DP.options())


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_short_simulation(scenario):
    found = simulate(scenario, 2, 2000, fits=4, samples=20)
    assert found.certified_broken <= 0.1  # 5% and two standard errors of 80 runs
    assert found.refused <= 0.6


@pytest.mark.parametrize("sizes", [(3, 4), (30, 30), (30, 300)])
def test_no_pair_of_true_rates_passes_falsely_too_often(sizes):
    bounds = [Bound(0.05), Bound(0.2), Bound(0.4), Bound(0.5, True), Bound(0.8, True)]
    assert worst_false_pass(sizes, bounds) <= 0.05


def test_a_head_just_outside_the_goal_is_certified_no_more_often_than_promised():
    groups, random = np.arange(400) % 2, np.random.default_rng(0)
    fair = np.arange(400.0)[:, None] // 2 % 2
    options = {"task": "binary", "output": "decision", "constants": False}
    front = pickle.loads(pickle.dumps(fit_front(fair, fair[:, 0], groups, DemographicParity(), **options)))

    def is_certified(gap):
        preds = (random.random(400) < 0.3 + gap * groups).astype(float)[:, None]
        try:
            front.certify(preds, random.integers(2, size=400), groups, max_gap=0.2, confidence=0.8)
        except GoalNotReachable:
            return False
        return True

    assert 0.08 <= np.mean([is_certified(0.201) for _ in range(150)]) <= 0.25


def test_the_certified_head_is_close_to_its_goal_and_says_so_after_loading(front, tmp_path):
    preds, target, groups = rows(20_000, 1)
    front.certify(preds, target, groups, max_gap=0.05).save(tmp_path / "head.json")
    head = FairAveragingHead.load(tmp_path / "head.json")
    decisions = head(preds, groups).numpy()
    gap = abs(decisions[groups == 0].mean() - decisions[groups == 1].mean())
    assert 0.025 < gap < 0.04
    assert not truth(head, DP, population(DP, 2), 0.05)[0]
    assert head.summary().record["certificate"]["gap"] == pytest.approx(gap)
    assert "max_gap=0.05 holds in the population with 95% confidence" in str(head.summary())
    assert "Certified" not in str(front.select(max_gap=0.05).summary())


def test_the_ratio_is_that_of_the_favourable_decision():
    options = DP.options() | {"favorable_label": 0, "threshold": 0.9}
    preds, target, groups = rows(8000, 1)
    head = fit_front(*rows(8000, 0), DemographicParity(), **options).certify(preds, target, groups, min_ratio=0.8)
    rates = np.bincount(groups, head(preds, groups).numpy()) / np.bincount(groups)
    assert (1 - rates).min() / (1 - rates).max() > 0.8 > rates.min() / rates.max()


def test_a_saved_front_certifies_and_still_knows_its_rows(front):
    saved = pickle.loads(pickle.dumps(front.evaluate(*rows(3000, 2))))
    assert not truth(saved.certify(*rows(9000, 1), max_gap=0.1), DP, population(DP, 2), 0.1)[0]
    for seen in (rows(10_000, 0), rows(3000, 2)):
        with pytest.raises(ValueError, match="calibration rows, or those"):
            saved.certify(*(column[::-1].copy() for column in seen), max_gap=0.1)


def test_overlap_with_the_calibration_rows_is_refused_but_ties_are_not(front):
    mixed = [np.concatenate([old[:1000], new]) for old, new in zip(rows(10_000, 0), rows(3000, 1), strict=True)]
    with pytest.raises(ValueError, match=r"At least 2\d% of these rows are calibration rows"):
        front.certify(*mixed, max_gap=0.1)
    old, new = ((preds.round(2), *rest) for preds, *rest in (rows(4000, 0), rows(4000, 1)))
    tied = fit_front(*old, DemographicParity(), **DP.options()).certify(*new, max_gap=0.1)
    assert tied.summary().record["certificate"]["rows"] == 4000


@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1), (0, 1e-9)])
def test_the_units_of_a_regression_do_not_matter(shift, scale):
    def certified(shift, scale, seed):
        old, new = (
            (p * scale + shift, y * scale + shift, g) for p, y, g in (rows(3000, s, SCENARIOS[4]) for s in (0, seed))
        )
        head = fit_front(*old, DemographicParity(), **SCENARIOS[4].options()).certify(*new, max_gap=0.2 * scale)
        return head.summary().record["certificate"]["gap"] / scale

    assert certified(shift, scale, 1) == pytest.approx(certified(0, 1, 1), rel=1e-3)
    with pytest.raises(ValueError, match="calibration rows"):
        certified(shift, scale, 0)


def test_too_few_rows_are_named_with_a_number_that_would_do(front):
    with pytest.raises(GoalNotReachable, match="rows are too few") as refusal:
        front.certify(*rows(300, 1), max_gap=0.05)
    needed = int(re.search(r"about ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    # The textbook size for an equivalence test of two rates near 0.43, in shares of 0.7 and 0.3, at 80% power.
    assert needed == pytest.approx((1.75 + 1.28) ** 2 * 0.245 / 0.21 / 0.05**2, rel=0.3)
    assert refusal.value.best > 0.05


def test_rows_of_another_population_are_not_blamed_on_their_number(front):
    preds, target, groups = rows(9000, 1)
    with pytest.raises(GoalNotReachable, match="one population"):
        front.certify(preds, target, 1 - groups, max_gap=0.05)


def test_a_group_without_fresh_rows_is_never_certified(front):
    preds, target, groups = rows(3000, 1)
    with pytest.raises(GoalNotReachable, match="no rows for '1'"):
        front.certify(preds, target, 0 * groups, max_gap=0.9)


def test_a_constant_is_certified_only_if_allowed():
    front = fit_front(*rows(3000, 0), DemographicParity(), task="regression", lambdas=[0, 1e6])
    with pytest.raises(GoalNotReachable):
        front.certify(*rows(3000, 1), max_gap=1e-4)
    preds, target, groups = rows(3000, 0)
    front = fit_front(preds[:, :1], target, groups, DemographicParity(), task="regression", lambdas=[0, 1e6])
    preds, target, groups = rows(3000, 1)
    assert front.certify(preds[:, :1], target, groups, max_gap=1e-4, allow_trivial=True)(preds[:, :1]).std() < 1e-3
    # Between the two points of this coarse front lies a useful head.
    assert front.certify(preds[:, :1], target, groups, max_gap=0.2)(preds[:, :1]).std() > 0.1


def test_a_failing_first_point_does_not_bar_the_rest_nor_get_its_risk_back():
    used, p_values = np.linspace(0, 1, 9), np.array([0.5, 0.001, 0.004, 0.004, 0.009, 0.009, 0.02, 0.001, 0.001])
    assert passing(used, lambda risk: p_values <= risk, 0.05) == [2, 3, 4, 5]
    p_values[0] = 0.039
    assert passing(used, lambda risk: p_values <= risk, 0.05) == list(range(9))


def test_every_stratum_counts_in_a_conditional_certificate():
    scenario, criterion = SCENARIOS[4], EqualizedOdds(target_strata=Buckets([1.0]))
    front = fit_front(*rows(8000, 0, scenario), criterion, **scenario.options())
    head, (preds, target, groups) = front.certify(*rows(8000, 1, scenario), max_gap=0.15), population(scenario, 2)
    outputs = head(preds, groups).numpy()
    gaps = [
        s.mean() * np.ptp(np.bincount(groups[s], outputs[s]) / np.bincount(groups[s]))
        for s in (target <= 1, target > 1)
    ]
    assert 0.05 < sum(gaps) < 0.15


@pytest.mark.parametrize(
    ("criterion", "goal", "message"),
    [
        (EqualizedOdds(), {"max_gap": 0.1}, "target_strata=Buckets"),
        (DemographicParity(given=Kernel()), {"max_gap": 0.1}, "given=Buckets"),
        (DemographicParity(given=Buckets(2)), {"min_ratio": 0.8}, "over strata"),
        (DistributionParity(), {"max_gap": 0.1}, "DistributionParity does not compare means"),
        (Sufficiency(knots=[0, 1]), {"max_gap": 0.1}, "knots"),
        (DemographicParity(), {}, "needs a goal"),
        (DemographicParity(), {"max_gap": 0.1, "confidence": 95}, "`confidence`"),
    ],
)
def test_what_cannot_be_bounded_is_refused_by_name(criterion, goal, message):
    (preds, *old), (fresh, *new) = rows(300, 0), rows(300, 1)
    covariates = {"covariates": np.arange(300.0)} if criterion.given else {}
    front = fit_front(preds[:, :1], *old, criterion, task="regression", constants=False, lambdas=[1], **covariates)
    with pytest.raises(ValueError, match=message):
        front.certify(fresh[:, :1], *new, **goal, **covariates)
