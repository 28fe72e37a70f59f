"""Group-aware heads under the Wasserstein distance: their ramps, and the route that weighs them."""

from itertools import combinations

import cvxpy as cp
import numpy as np
import oracles
import pytest
import torch
from scipy import stats
from worlds import world

from fairtorch_avg import (
    Buckets,
    DemographicParity,
    DistributionParity,
    FairnessWarning,
    GoalNotReachable,
    audit,
    fit_front,
)
from fairtorch_avg.solvers import matching

pytestmark = pytest.mark.filterwarnings("ignore:This head (keeps|helps)", "error:.*did not converge")


def fit(data, criterion=None, **options):
    return data.fit(criterion or DistributionParity(), group_aware=True, **options)


def skewed(rows, groups=2, seed=0):
    """Group 0's scores have a long tail, which no change of level and slope removes."""
    data = world("regression", rows, groups, seed=seed)
    inside = data.groups == 0
    data.preds[inside], data.target[inside] = (np.logaddexp(0, 1.5 * v[inside]) for v in (data.preds, data.target))
    return data


def distances(outputs, groups, weight=None):
    weight = np.ones(len(groups)) if weight is None else weight
    pairs = combinations([groups == group for group in np.unique(groups)], 2)
    return np.array([stats.wasserstein_distance(outputs[a], outputs[b], weight[a], weight[b]) for a, b in pairs])


def outputs_of(head, data):
    return head(data.preds, data.groups).numpy()


def error_of(head, data):
    return np.mean((outputs_of(head, data) - data.target) ** 2)


def member_values(head, data, correctors=None):
    """`(n, members)` by the documented meaning of the members, and the base score."""
    members = head.state.layout.members
    low, span, inside = members.low, members.high - members.low, oracles.indicators(data.groups)
    steps = [
        np.zeros((len(inside), 1)),
        np.ones((len(inside), 1)),
        *([] if correctors is None else [correctors]),
        inside,
    ]
    plain = np.hstack([data.preds, low + span * np.hstack(steps), np.where(inside, data.preds.mean(1)[:, None], low)])
    base, columns = plain @ members.ramps.base, []
    for own, knots in zip(inside.T, members.ramps.knots, strict=True):
        columns.append(own * (base - knots[0]) / (knots[-1] - knots[0]))
        columns += [own * np.interp(base, knots, np.arange(len(knots)) >= end) for end in range(1, len(knots))]
    return np.hstack([plain, low + span * np.transpose(columns)]), base


def test_a_head_is_the_weighted_sum_of_its_members_far_beyond_its_knots_too():
    data, fresh = skewed(400, 3), skewed(300, 3, seed=1)
    fresh.preds *= 3
    head = fit(data, correctors=data.corrector).select(max_gap=0.1)
    parts = member_values(head, fresh, fresh.corrector)[0] * head.weights.numpy()
    arguments = {"inputs": fresh.preds, "groups": fresh.groups, "correctors": fresh.corrector}
    assert float(head.weights.sum()) == pytest.approx(1)
    np.testing.assert_allclose(head.contributions(**arguments), parts, atol=1e-9)
    np.testing.assert_allclose(head(**arguments), parts.sum(1), atol=1e-9)
    np.testing.assert_allclose(head.unfreeze()(**arguments).detach(), parts.sum(1), atol=1e-9)


@pytest.mark.parametrize("goal", [{"max_gap": 0.05}, {"max_gap": 0.5}, {"lam": 0.05}, {"lam": 2.0}], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_no_convex_solver_beats_the_route(goal, weighted):
    data = skewed(150, 3)
    weight = np.random.default_rng(0).uniform(0.3, 2, 150) if weighted else np.ones(150)
    head = fit(data, 2 * DistributionParity(), shrinkage=None, sample_weight=weight).select(**goal)
    values, base = member_values(head, data)
    bends = values[:, [name.startswith("group") and not name.endswith("mean") for name in head.members]]
    outputs = base + (bends - head.state.layout.members.low) @ cp.Variable(bends.shape[1])

    def area(first, second):
        rows = [np.flatnonzero(data.groups == g)[np.argsort(base[data.groups == g])] for g in (first, second)]
        levels = [weight[own].cumsum() / weight[own].sum() for own in rows]
        edges = np.unique(np.concatenate([[0], *levels]).round(12))
        one, other = (
            own[np.searchsorted(at, edges[:-1] + np.diff(edges) / 2)] for own, at in zip(rows, levels, strict=True)
        )
        return np.diff(edges) @ cp.abs(outputs[one] - outputs[other])

    areas = [area(*pair) for pair in combinations(range(3), 2)]
    error = weight @ cp.square(outputs - data.target) / weight.sum()
    found = outputs_of(head, data)
    gaps, reached = distances(found, data.groups, weight), np.average((found - data.target) ** 2, weights=weight)
    if "lam" in goal:
        best = cp.Problem(cp.Minimize(error + 2 * sum(map(cp.square, areas)) / 3 / goal["lam"])).solve()
        reached += 2 * np.mean(gaps**2) / goal["lam"]
    else:
        best = cp.Problem(cp.Minimize(error), [area <= goal["max_gap"] for area in areas]).solve()
        assert gaps.max() <= goal["max_gap"]
    # A bend that falls somewhere has a real distance below the area in a fixed order, so the route may do better.
    assert reached <= best * 1.005


@pytest.mark.parametrize("kind", ["score", "probability", "ties", "float32", "huge"])
def test_a_goal_is_met_on_its_bound_and_no_point_of_the_front_beats_it(kind):
    data, options, unit = skewed(900, 3), {}, 1.0
    if kind == "probability":
        data, options, unit = world(rows=900, groups=3), {"output": "probability"}, 0.15
        data.preds = data.preds**3 / (data.preds**3 + (1 - data.preds) ** 3)
    elif kind == "ties":
        data.preds = (3 * data.preds[:, :1]).round() / 3
    elif kind == "float32":
        data.preds = data.preds.astype(np.float32)
    elif kind == "huge":
        data.preds, data.target, unit = 1e3 * data.preds + 1e9, 1e3 * data.target + 1e9, 1e3
    front = fit(data, **options)
    frame, errors = front.to_frame(), []
    assert frame["gap"].is_monotonic_increasing
    for bound in unit * np.array([0.03, 0.1, 0.5]):
        head = front.select(max_gap=bound)
        assert 0.998 * bound < distances(outputs_of(head, data), data.groups).max() <= bound
        errors.append(error_of(head, data))
        assert errors[-1] <= frame["error"][frame["gap"] <= bound].min()
    assert errors == sorted(errors, reverse=True)


def test_the_fair_end_is_as_accurate_on_fresh_rows_as_the_map_to_the_barycentre():
    data, fresh = skewed(3000), skewed(20_000, seed=1)
    head = fit(data).select(max_gap=0.02)
    scores, new = (np.column_stack([d.preds, oracles.indicators(d.groups)]) for d in (data, fresh))
    stack = np.linalg.lstsq(scores, data.target, rcond=None)[0]
    scores, new, levels = scores @ stack, new @ stack, np.linspace(0, 1, 500)
    quantiles = [np.quantile(scores[data.groups == group], levels) for group in (0, 1)]
    centre = np.average(quantiles, 0, np.bincount(data.groups))
    mapped = np.choose(fresh.groups, [np.interp(new, own, centre) for own in quantiles])
    assert error_of(head, fresh) < 1.01 * np.mean((mapped - fresh.target) ** 2)
    assert distances(outputs_of(head, fresh), fresh.groups) < distances(mapped, fresh.groups) + 0.02


def test_ramps_do_not_overfit_300_rows():
    def mean_error(criterion, **options):
        worlds = [world("regression", 5300, seed=seed) for seed in range(6)]
        heads = [fit(data.rows(slice(300)), criterion, **options).select(max_gap=9) for data in worlds]
        return np.mean([error_of(head, data.rows(slice(300, None))) for head, data in zip(heads, worlds, strict=True)])

    without_ramps = mean_error(DemographicParity())
    assert mean_error(DistributionParity()) < 1.01 * without_ramps < mean_error(DistributionParity(), shrinkage=None)


@pytest.mark.parametrize("ties", [False, True])
def test_row_order_group_names_and_repeats_change_nothing(ties):
    data, rng = skewed(300, 3), np.random.default_rng(1)
    data.preds = data.preds[:, :2].round() if ties else data.preds
    counts, names = rng.integers(3, size=300), np.array(["z", "a", "m"])
    repeated = data.rows(rng.permutation(np.repeat(np.arange(300), counts)))
    repeated.groups = names[repeated.groups]
    weighted, plain = fit(data, sample_weight=counts), fit(repeated)
    for goal in ({"max_gap": 0.2}, {"lam": 1.0}):
        expected = weighted.select(**goal)(data.preds, data.groups)
        torch.testing.assert_close(plain.select(**goal)(data.preds, names[data.groups]), expected, rtol=0, atol=1e-6)


def test_rows_outside_the_goal_keep_the_most_accurate_score():
    data = skewed(600)
    groups = np.where(np.arange(600) < 12, 2, np.where(np.arange(600) < 40, np.nan, data.groups))
    options = {"group_aware": True, "small_groups": "report", "missing_groups": "ignore"}
    fair, accurate = (
        fit_front(data.preds, data.target, groups, criterion, task="regression", **options)
        .select(max_gap=bound)(data.preds, groups)
        .numpy()
        for criterion, bound in ((DistributionParity(), 0.05), (DemographicParity(), 99))
    )
    assert 0.0499 < distances(fair[40:], groups[40:]) <= 0.05
    np.testing.assert_allclose(fair[:40], accurate[:40], atol=1e-8)


def test_a_group_with_one_score_is_matched_only_by_a_constant():
    data = world("regression", 300)
    data.preds[data.groups == 0] = 1.0
    front = fit(data)
    assert 0.099 < distances(outputs_of(front.select(max_gap=0.1), data), data.groups) <= 0.1
    with pytest.raises(GoalNotReachable, match="no better than a constant"):
        front.select(max_gap=0)
    constant = front.select(max_gap=0, allow_trivial=True)
    stretched = np.where(data.groups[:, None] == 0, 1, 5 * data.preds)
    np.testing.assert_allclose(constant(stretched, data.groups), data.target.mean(), atol=1e-6)


@pytest.mark.parametrize("jitter", [0, 1e-7])
@pytest.mark.parametrize("tied", [[0], [0, 1]])
def test_a_group_with_one_score_gives_sane_outputs_for_other_scores(tied, jitter):
    data = world("regression", 300)
    fresh = data.preds.copy()
    inside = np.isin(data.groups, tied)
    data.preds[inside] = 1.0 + jitter * fresh[inside] * (len(tied) == 1)
    head = fit(data).select(max_gap=0.1, allow_trivial=True)
    assert distances(outputs_of(head, data), data.groups) <= 0.1
    assert head(fresh, data.groups).abs().max() < 5 * np.abs(data.target).max()


def test_no_knot_is_a_rows_score():
    data = skewed(80)
    head = fit(data).select(max_gap=0.1)
    knots = np.concatenate(head.state.layout.members.ramps.knots)
    assert np.abs(knots[:, None] - member_values(head, data)[1]).min() > 1e-9


def test_other_criteria_measure_a_head_with_ramps_on_its_real_outputs():
    data, fresh = skewed(400), skewed(500, seed=1)
    front = fit(data)
    head = front.select(lam=float(front.lambdas[3]))
    outputs = outputs_of(head, fresh)
    measured = front.evaluate(fresh.preds, fresh.target, fresh.groups).to_frame()
    assert measured["gap"][3] == pytest.approx(distances(outputs, fresh.groups)[0])
    report = audit(head, fresh.preds, fresh.target, fresh.groups, criterion=DemographicParity(), max_gap=0.5)
    np.testing.assert_allclose(report.to_frame()["rate_after"], [outputs[fresh.groups == g].mean() for g in (0, 1)])


@pytest.mark.parametrize(
    ("criterion", "options"),
    [
        (DistributionParity("mmd"), {}),
        (DistributionParity(of="residuals"), {}),
        (DistributionParity(given_target=True, target_strata=Buckets(2)), {}),
        (DistributionParity() + DemographicParity(), {}),
        (DistributionParity(), {"nonnegative": True}),
        (DistributionParity(), {"constants": False}),
        (DistributionParity(), {"loss": "absolute"}),
    ],
    ids=["mmd", "residuals", "given target", "mix", "nonnegative", "no constants", "absolute"],
)
@pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
def test_what_ramps_do_not_suit_is_fitted_without_them(criterion, options):
    front = fit(world("regression", 150, backbones=2), criterion, lambdas=[0.1, np.inf], **options)
    assert front.members[-1] == "group 1 x mean"
    fair, accurate = front.to_frame()["unfairness"]
    assert fair < accurate


def test_an_unfinished_solve_says_so_and_still_meets_its_goal(monkeypatch):
    monkeypatch.setattr(matching, "MAX_STEPS", 2)
    data = skewed(300)
    with pytest.warns(FairnessWarning, match="did not converge"):
        head = fit(data).select(max_gap=0.1)
    assert distances(outputs_of(head, data), data.groups) <= 0.1


@pytest.mark.parametrize("seed", range(8))
def test_no_peak_hides_between_calibration_rows(seed):
    data = world("binary", 120, 3, backbones=1, seed=seed)
    weight = np.random.default_rng(seed).integers(0, 4, 120) * 30
    head = fit(data, output="score", sample_weight=weight, min_group_size=1).select(max_gap=0.1)
    for group in range(3):
        inside = (data.groups == group) & (weight > 0)
        seen, between = outputs_of(head, data)[inside], np.linspace(*np.sort(data.preds[inside], 0)[[0, -1]], 5000)
        assert np.ptp(head(between, np.full(5000, group)).numpy()) < 1.05 * np.ptp(seen)


def test_a_lightly_weighted_group_is_fitted_as_finely_as_its_rows_allow():
    data = skewed(2000)
    weight = np.where(data.groups == 0, 0.005, 1.0)
    plain, weighted = (fit(data, sample_weight=given).select(max_gap=0.05) for given in (None, weight))
    errors = [np.average((outputs_of(head, data) - data.target) ** 2, weights=weight) for head in (plain, weighted)]
    assert len(weighted.members) > 0.8 * len(plain.members)
    assert errors[1] < errors[0]
