"""The plug-in route, against exhaustive searches over cut-offs."""

from itertools import product

import numpy as np
import oracles
import pytest
import torch
from scipy.special import expit, softmax
from worlds import world

from fairtorch_avg import (
    DemographicParity,
    EqualizedOdds,
    EqualOpportunity,
    FalseOmissionParity,
    GoalNotReachable,
    fit_front,
)

pytestmark = pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
AWARE = {"output": "decision", "group_aware": True, "min_group_size": 1}


def gap_of(name, decisions, data):
    return oracles.compare(name, decisions, data.target, oracles.indicators(data.groups), task=data.task).gap()


def best_by_cutoffs(scores, target, groups, goal):
    """The least error of any cut-off per group whose rates are within the goal."""
    options = []
    for group in np.unique(groups):
        own, truth = scores[groups == group], target[groups == group]
        decisions = own > np.append(np.unique(own), -np.inf)[:, None]
        options.append((decisions.mean(1), (decisions != truth).sum(1)))
    totals = [
        sum(np.min(errors, where=(rates >= low) & (rates <= low + goal), initial=10**6) for rates, errors in options)
        for low in np.concatenate([rates for rates, _ in options])
    ]
    return min(totals) / len(target)


@pytest.mark.parametrize(("seed", "goal"), list(product(range(3), [0.01, 0.05])))
def test_many_small_groups_get_the_best_cutoffs(seed, goal):
    data = world(rows=400, groups=5, backbones=1, seed=seed)
    decisions = data.fit(DemographicParity(), **AWARE).select(max_gap=goal)(data.preds, data.groups).numpy()
    assert gap_of("DemographicParity", decisions, data) <= goal
    assert (
        np.mean(decisions != data.target) <= best_by_cutoffs(data.preds[:, 0], data.target, data.groups, goal) + 0.003
    )


@pytest.mark.parametrize(("rows", "seed"), [(4000, 0), (600, 1), (600, 2)])
def test_two_groups_get_the_best_cutoffs(rows, seed):
    data = world(rows=rows, backbones=1, seed=seed)
    decisions = data.fit(DemographicParity(), **AWARE).select(max_gap=0.02)(data.preds, data.groups).numpy()
    assert np.mean(decisions != data.target) <= best_by_cutoffs(data.preds[:, 0], data.target, data.groups, 0.02) + 5e-4


@pytest.mark.parametrize("criterion", [DemographicParity(), EqualizedOdds(), EqualOpportunity()])
@pytest.mark.parametrize("awkward", [False, True])
def test_every_tabulated_point_is_what_its_head_does(criterion, awkward):
    data, rng = world(rows=1500, groups=3), np.random.default_rng(0)
    weight = rng.uniform(size=1500) * (rng.random(1500) > 0.1) if awkward else None
    data.groups = np.where(awkward & (rng.random(1500) < 0.2), np.nan, data.groups)
    front = data.fit(criterion, sample_weight=weight, missing_groups="ignore", threshold=0.4, **AWARE)
    again = front.evaluate(data.preds, data.target, data.groups, sample_weight=weight)
    assert len(front) > 4
    for name in ("error", "gap", "ratio"):
        np.testing.assert_allclose(front.to_frame()[name], again.to_frame()[name], atol=1e-12)


def best_blind_opportunity(data, goal):
    """The least error of thresholds on the one backbone less any multiple of the corrector."""
    best, positive = 1.0, [(data.target == 1) & (data.groups == group) for group in (0, 1)]
    for angle in np.linspace(-1.5, 1.5, 600):
        order = np.argsort(-np.cos(angle) * data.preds[:, 0] + np.sin(angle) * data.corrector[:, 0])
        first, second = (np.cumsum(rows[order]) / rows.sum() for rows in positive)
        errors = data.target.mean() + np.cumsum(1 - 2 * data.target[order]) / len(order)
        best = min(best, errors[np.abs(first - second) <= goal].min())
    return best


@pytest.mark.parametrize("seed", range(5))
def test_a_blind_head_with_a_small_cell_comes_close_to_the_best_rule(seed):
    data = world(rows=1500, backbones=1, seed=seed)
    data = data.rows((data.groups == 1) | (np.arange(1500) < 120))
    front = data.fit(EqualOpportunity(), output="decision", correctors=data.corrector, min_group_size=1)
    decisions = front.select(max_gap=0.01)(data.preds, correctors=data.corrector).numpy()
    assert gap_of("EqualOpportunity", decisions, data) <= 0.01
    assert np.mean(decisions != data.target) <= best_blind_opportunity(data, 0.01) + 0.005


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("criterion", "groups"), [(EqualizedOdds(), 2), (EqualizedOdds(), 4), (EqualOpportunity(), 4)])
def test_tight_odds_goals_are_met_cheaply_even_in_float32(criterion, groups, seed):
    data = world(rows=4000, groups=groups, seed=seed)
    front = data.fit(criterion, **AWARE)
    decisions = front.select(max_gap=0.01)(data.preds.astype(np.float32), data.groups).numpy()
    assert gap_of(type(criterion).__name__, decisions, data) <= 0.01
    assert np.mean(decisions != data.target) < front.to_frame()["error"].min() + 0.04


def test_a_shallow_tree_gets_per_group_cutoffs_or_advice():
    data = world(rows=3000, backbones=1)
    data.preds = np.round(data.preds * 4) / 4
    front = data.fit(DemographicParity(), **AWARE)
    decisions = front.select(max_gap=0.08)(data.preds, data.groups).numpy()
    assert np.mean(decisions != data.target) == pytest.approx(
        best_by_cutoffs(data.preds[:, 0], data.target, data.groups, 0.08)
    )
    with pytest.raises(GoalNotReachable, match="continuous scores"):
        front.select(max_gap=1e-4)


@pytest.mark.parametrize("options", [{}, {"group_aware": True}, {"nonnegative": True, "group_aware": True}])
@pytest.mark.parametrize("criterion", [DemographicParity(), EqualizedOdds()])
def test_the_fair_end_is_never_worse_than_the_best_constant(criterion, options):
    data = world(groups=3)
    frame = data.fit(criterion, output="decision", **options).to_frame()
    assert frame["gap"][0] == 0
    assert frame["error"][0] <= min(data.target.mean(), 1 - data.target.mean()) + 1e-12
    assert frame["gap"].is_monotonic_increasing
    assert frame["error"].is_monotonic_decreasing
    assert frame["lambda"].isna().all()


def test_threshold_states_the_costs():
    data = world(rows=3000)
    head = data.fit(DemographicParity(), threshold=0.2, **AWARE).select(max_gap=0.03)
    decisions = head(data.preds, data.groups).numpy()
    false_positives, false_negatives = np.mean(decisions > data.target), np.mean(decisions < data.target)
    assert head.summary().record["after"]["error"] == pytest.approx(2 * (0.2 * false_positives + 0.8 * false_negatives))
    assert false_positives > 2 * false_negatives
    assert torch.equal(head.score(data.preds, data.groups) > 0.2, torch.from_numpy(decisions == 1))


@pytest.mark.parametrize("weighted", [False, True])
def test_positive_rate_holds_along_the_front_and_the_ratio_is_of_approvals(weighted):
    data = world(rows=2000)
    weight = np.random.default_rng(0).uniform(0.5, 2, 2000) if weighted else np.ones(2000)
    options = {"positive_rate": 0.3, "favorable_label": 0, "sample_weight": weight if weighted else None}
    front = data.fit(DemographicParity(), output="decision", correctors=data.corrector, **options)
    frame, share = front.to_frame(), np.average(data.groups, weights=weight)
    np.testing.assert_allclose((1 - share) * frame["rate[0]"] + share * frame["rate[1]"], 0.3, atol=2e-3)
    approved = 1 - front.select(min_ratio=0.8)(data.preds, correctors=data.corrector).numpy()
    rates = [np.average(approved[data.groups == g], weights=weight[data.groups == g]) for g in (0, 1)]
    assert 0.8 <= min(rates) / max(rates) < 0.83
    assert np.average(approved, weights=weight) == pytest.approx(0.7, abs=2e-3)


def test_a_positive_rate_that_ties_forbid_is_an_error():
    data = world()
    with pytest.raises(ValueError, match=r"positive_rate=0\.1.*same score"):
        fit_front(
            data.preds[:, :1] > 0.5,
            data.target,
            data.groups,
            DemographicParity(),
            task="binary",
            output="decision",
            positive_rate=0.1,
        )


def test_a_hundred_classes():
    data = world("multiclass", 3000, backbones=2, classes=100)
    front = data.fit(DemographicParity(), output="decision", group_aware=True)
    frame = front.to_frame()
    goal = frame["gap"].max() / 2
    decisions = front.select(max_gap=goal)(data.preds, data.groups).numpy()
    assert gap_of("DemographicParity", np.eye(100)[decisions], data) <= goal
    assert np.mean(decisions != data.target) < frame["error"].min() + 0.02


@pytest.mark.parametrize("criterion", [DemographicParity(), EqualizedOdds()])
def test_cutoffs_are_found_where_least_squares_decides_nothing(criterion):
    rng = np.random.default_rng(0)
    percentile, groups = rng.random((3000, 1)), rng.integers(2, size=3000)
    target = rng.random(3000) < np.where(percentile[:, 0] > 0.87, 0.9, 0.02)
    assert np.polyval(np.polyfit(percentile[:, 0], target, 1), 1) < 0.5
    front = fit_front(percentile, target, groups, criterion, task="binary", **AWARE)
    one_cutoff = np.mean((percentile[:, 0] > 0.87) != target)
    assert front.to_frame()["error"].min() <= one_cutoff + 1e-3
    for goal in (0.1, 0.5):
        assert np.mean(front.select(max_gap=goal)(percentile, groups).numpy() != target) <= one_cutoff + 1e-3


@pytest.mark.parametrize("seed", range(12))
def test_a_blind_head_is_as_good_as_the_best_single_cutoff(seed):
    data = world(rows=400, backbones=1, seed=seed)
    options = data.preds[:, 0] > np.sort(data.preds[:, 0])[:, None]
    rates = [options[:, (data.groups == group) & (data.target == 1)].mean(1) for group in (0, 1)]
    best = (options != data.target).mean(1)[np.abs(rates[0] - rates[1]) < 0.02].min()
    head = data.fit(EqualOpportunity(), output="decision").select(max_gap=0.02, allow_trivial=True)
    assert np.mean(head(data.preds).numpy() != data.target) <= best + 0.0051


@pytest.mark.parametrize(("classes", "share"), [(3, 0.5), (4, 0.25), (10, 0.5), (30, 0.5)])
def test_a_blind_multiclass_head_is_as_good_as_shifting_one_class(classes, share):
    rng = np.random.default_rng(classes)
    groups, logits = rng.integers(2, size=6000), 2 * rng.normal(size=(6000, classes))
    logits[:, 1] += 2 * groups
    target = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    preds = softmax(logits[:, None] + 0.6 * rng.normal(size=(6000, 4, classes)), -1)

    def gap_and_error(decisions):
        rates = [np.bincount(decisions[groups == g], minlength=classes) / np.sum(groups == g) for g in (0, 1)]
        return np.abs(rates[0] - rates[1]).max(), np.mean(decisions != target)

    shifted = [(preds.mean(1) - shift * np.eye(classes)[1]).argmax(1) for shift in np.linspace(0, 1, 101)]
    gaps, errors = np.transpose([gap_and_error(decisions) for decisions in shifted])
    goal = share * gaps[0]
    front = fit_front(
        preds, target, groups, DemographicParity(), task="multiclass", num_classes=classes, output="decision"
    )
    gap, error = gap_and_error(front.select(max_gap=goal)(preds).numpy())
    assert gap <= goal
    assert error <= errors[gaps <= goal].min() + 0.005


def rare_outcomes(seed, spread, rows=12_000):
    """Noisy probabilities of an outcome that is rare, and more so in one group."""
    rng = np.random.default_rng(seed)
    groups = rng.integers(2, size=rows)
    logits = spread * rng.normal(size=rows) + 0.7 * groups - 2
    return expit(logits[:, None] + 0.5 * rng.normal(size=(rows, 3))), rng.random(rows) < expit(logits), groups


@pytest.mark.parametrize("seed", range(3))
def test_false_omission_parity_is_as_good_as_a_cutoff_per_group(seed):
    preds, target, groups = rare_outcomes(seed, spread=0.7)
    rates, errors = [], []
    for own in (groups == 0, groups == 1):
        declined = preds[own].mean(1) < np.linspace(0.1, 0.9, 81)[:, None]
        rates.append((declined & target[own]).sum(1) / declined.sum(1))
        errors.append((declined == target[own]).sum(1) / len(target))
    best = np.add.outer(*errors)[np.abs(np.subtract.outer(*rates)) <= 0.01].min()
    front = fit_front(preds, target, groups, FalseOmissionParity(), task="binary", **AWARE)
    assert np.mean(front.select(max_gap=0.01)(preds, groups).numpy() != target) <= best + 0.002


@pytest.mark.parametrize("seed", range(3))
def test_a_nonnegative_head_is_as_good_as_mixing_in_a_constant(seed):
    preds, target, groups = rare_outcomes(seed, spread=1.5)

    def cost(decisions):
        return np.mean((decisions != target) * np.where(target, 1.5, 0.5), -1)

    share = np.linspace(0, 0.245, 200)[:, None]
    mixed = share + (1 - share) * preds.mean(1) > 0.25
    best = cost(mixed)[mixed[:, groups == 0].mean(1) >= 0.8 * mixed[:, groups == 1].mean(1)].min()
    options = {"output": "decision", "nonnegative": True, "threshold": 0.25, "favorable_label": 1}
    head = fit_front(preds, target, groups, DemographicParity(), task="binary", **options).select(min_ratio=0.8)
    assert cost(head(preds).numpy()) <= best + 0.003
