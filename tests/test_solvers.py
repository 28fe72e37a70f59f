"""Each route against an independent solution of the same programme."""

import cvxpy as cp
import numpy as np
import oracles
import pytest
from scipy.optimize import minimize
from scipy.stats import norm
from worlds import world

from fairtorch_avg import (
    Buckets,
    DemographicParity,
    DisparateMistreatment,
    DistributionParity,
    EqualizedOdds,
    FairnessWarning,
    GoalNotReachable,
    Kernel,
    PredictiveParity,
    fit_front,
)
from fairtorch_avg.solvers import descent, newton

pytestmark = pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
LAMBDAS = [3.0, 1e-4, 0.02]
PAPER = {"constants": False, "output": "score"}


def closed_form(form, preds, target, lam):
    residuals = preds - target[:, None]
    solution = np.linalg.solve(form + lam * residuals.T @ residuals / len(target), np.ones(preds.shape[1]))
    return solution / solution.sum()


def difference(values, groups, rows=slice(None)):
    return values[rows][groups[rows] == 0].mean(0) - values[rows][groups[rows] == 1].mean(0)


def aware_members(data):
    indicators = oracles.indicators(data.groups)
    ones = np.ones((len(indicators), 1))
    return np.hstack([data.preds, 0 * ones, ones, indicators, indicators * data.preds.mean(1, keepdims=True)])


def restarts(objective, size, count=6):
    """The least value that SciPy finds among weights that sum to one."""
    starts = np.random.default_rng(0).normal(1 / size, 1, (count, size - 1))
    starts[0] = 1 / size
    return min(minimize(lambda free: objective(np.append(free, 1 - free.sum())), start).fun for start in starts)


@pytest.mark.parametrize("mix", [(1, 0), (0, 1), (1, 0.5)])
def test_weights_equal_the_papers_closed_form(mix):
    data = world()
    overall = difference(data.preds, data.groups)
    by_label = [(np.mean(data.target == y), difference(data.preds, data.groups, data.target == y)) for y in (0, 1)]
    form = mix[0] * np.outer(overall, overall) + mix[1] * sum(share * np.outer(d, d) for share, d in by_label)
    terms = [
        factor * notion for factor, notion in zip(mix, (DemographicParity(), EqualizedOdds()), strict=True) if factor
    ]
    front = data.fit(sum(terms[1:], terms[0]), lambdas=LAMBDAS, **PAPER)
    assert front.lambdas.tolist() == LAMBDAS
    expected = [closed_form(form, data.preds, data.target, lam) for lam in LAMBDAS]
    np.testing.assert_allclose(front.weights, expected, atol=1e-8, rtol=0)


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize(
    ("given", "strata", "tolerance"),
    [
        (Buckets(4), lambda z: oracles.buckets(z, 4), 1e-8),
        (Kernel(), oracles.kernel, 2e-3),
        (Kernel(0.4, debias=False), lambda z: oracles.kernel(z, 0.4, debias=False), 2e-3),
    ],
)
def test_conditional_weights_equal_the_closed_form_of_the_exact_sums(given, strata, tolerance, groups):
    data = world("regression", 500, groups)
    form = oracles.compare_means(data.preds, oracles.indicators(data.groups), strata(data.covariate)).quadratic_form()
    front = data.fit(DemographicParity(given=given), covariates=data.covariate, lambdas=[0.3, 3], **PAPER)
    expected = [closed_form(form, data.preds, data.target, lam) for lam in (0.3, 3)]
    np.testing.assert_allclose(front.weights, expected, atol=tolerance)


def test_lambda_zero_is_the_most_accurate_perfectly_fair_head():
    data = world()
    w = cp.Variable(4)
    fair = [cp.sum(w) == 1, difference(data.preds, data.groups) @ w == 0]
    cp.Problem(cp.Minimize(cp.sum_squares(data.preds @ w - data.target)), fair).solve()
    np.testing.assert_allclose(data.fit(DemographicParity(), lambdas=[0], **PAPER).weights[0], w.value, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_two_group_mistreatment_is_never_beaten_by_restarts(seed):
    data = world("regression" if seed % 2 else "binary", 400, seed=seed)
    front = data.fit(DisparateMistreatment(), lambdas=LAMBDAS, **PAPER)
    for lam, weights in zip(LAMBDAS, front.weights.numpy(), strict=True):

        def objective(w, lam=lam):
            errors = (data.preds @ w - data.target) ** 2
            return difference(errors, data.groups) ** 2 + lam * errors.mean()

        assert objective(weights) <= restarts(objective, 4, 8) * (1 + 1e-9)


def test_mistreatment_at_the_end_of_the_dual_interval():
    # The second backbone only adds noise for group 1, so the most accurate head has no pull towards it.
    groups, sign = np.repeat([0, 1], 40), np.tile([1.0, -1.0], 40)
    first = np.where(groups == 0, 2.0, 1.0) * sign
    preds = np.column_stack([first, first + groups * np.tile([1.0, 1, -1, -1], 20)])
    front = fit_front(preds, np.zeros(80), groups, DisparateMistreatment(), task="regression", lambdas=[0, 2], **PAPER)
    np.testing.assert_allclose(front.weights[:, 1].square(), [3, 2.5], atol=1e-6)


@pytest.mark.parametrize("groups", [2, 4])
def test_nonnegative_front_is_optimal(groups):
    data = world(groups=groups, rows=600)
    members = aware_members(data)
    form = oracles.compare_means(members, oracles.indicators(data.groups), label=data.target).quadratic_form()
    front = data.fit(EqualizedOdds(), output="score", group_aware=True, nonnegative=True, lambdas=LAMBDAS)
    assert front.weights.min() >= 0
    for lam, weights in zip(LAMBDAS, front.weights.numpy(), strict=True):
        w = cp.Variable(len(weights), nonneg=True)
        objective = cp.quad_form(w, cp.psd_wrap(form / lam)) + cp.sum_squares(members @ w - data.target) / 600
        best = cp.Problem(cp.Minimize(objective), [cp.sum(w) == 1]).solve()
        w.value = weights
        assert objective.value <= best * (1 + 1e-6)


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("case", ["parity", "odds", "buckets", "absolute", "ratio"])
def test_a_goal_is_met_as_a_constraint(case, nonnegative):
    data = world("regression" if case == "ratio" else "binary", 800, groups=4)
    if case == "ratio":
        data.preds, data.target = data.preds + 9, data.target + 9
    criterion = {"odds": EqualizedOdds(), "buckets": DemographicParity(given=Buckets(3))}.get(case, DemographicParity())
    options = (
        {"covariates": data.covariate} if case == "buckets" else {"loss": "absolute"} if case == "absolute" else {}
    )
    front = data.fit(criterion, output="score", group_aware=True, nonnegative=nonnegative, shrinkage=None, **options)
    head = front.select(**({"min_ratio": 0.97} if case == "ratio" else {"max_gap": 0.06}), allow_trivial=True)

    members = aware_members(data)
    if case == "ratio":
        low, span = data.target.mean() - 2 * data.target.std(), 4 * data.target.std()
        inside = oracles.indicators(data.groups)
        members[:, 4:10] = low + span * members[:, 4:10]
        members[:, 10:] += low * ~inside
    w = cp.Variable(members.shape[1], nonneg=nonnegative)

    def means(rows):
        return np.array([members[rows & (data.groups == g)].mean(0) for g in range(4)]) @ w

    def spread(rows):
        return cp.max(means(rows)) - cp.min(means(rows))

    everyone, bucket = np.ones(800, bool), oracles.buckets(data.covariate, 3).codes
    if case == "odds":
        bound = cp.maximum(spread(data.target == 0), spread(data.target == 1)) <= 0.06
    elif case == "buckets":
        bound = sum(np.mean(bucket == b) * spread(bucket == b) for b in range(3)) <= 0.06
    else:
        bound = (
            0.97 * cp.max(means(everyone)) <= cp.min(means(everyone)) if case == "ratio" else spread(everyone) <= 0.06
        )
    error = (cp.norm1 if case == "absolute" else cp.sum_squares)(members @ w - data.target) / 800
    best = cp.Problem(cp.Minimize(error), [cp.sum(w) == 1, bound]).solve()
    w.value = head.weights.numpy()
    assert bound.violation() <= 1e-12
    assert error.value == pytest.approx(best, rel=1e-3 if case == "absolute" else 1e-4)


def smoothed(scores, reference):
    return norm.cdf((scores - 0.5) / (0.1 * scores.std() / reference))


PROGRAMMES = {
    "exponent 1": (DemographicParity(a=1), {}),
    "exponent 3": (EqualizedOdds(a=3), {}),
    "absolute": (DemographicParity(), {"loss": "absolute"}),
    "clipped": (EqualizedOdds(), {"output": "probability"}),
    "log": (DemographicParity(), {"output": "probability", "loss": "log"}),
    "mistreatment": (DisparateMistreatment(a=1.5, b=2), {}),
    "precision": (PredictiveParity(), {"output": "probability"}),
    "wasserstein": (DistributionParity(), {}),
    "mmd": (DistributionParity(distance="mmd"), {}),
}


@pytest.mark.parametrize("name", PROGRAMMES)
def test_the_general_solver_matches_scipy(name):
    criterion, options = PROGRAMMES[name]
    data, lam = world(rows=300, backbones=3), 0.5
    membership = oracles.indicators(data.groups)

    def objective(w):
        outputs = data.preds @ w
        outputs = outputs.clip(0, 1) if options.get("output") == "probability" else outputs
        if isinstance(criterion, DistributionParity):
            distance = oracles.wasserstein if name == "wasserstein" else oracles.mmd(0.25)
            table = oracles.compare_distributions(distance, outputs, membership)
        else:
            table = oracles.compare(type(criterion).__name__, outputs, data.target, membership, task="binary", a=1.5)
        misses = np.abs(outputs - data.target)
        errors = {"absolute": misses, "log": -np.log((1 - misses).clip(1e-15))}.get(options.get("loss"), misses**2)
        return table.penalty(criterion.exponent) + lam * errors.mean()

    front = data.fit(criterion, lambdas=[lam], **(PAPER | options))
    frame = front.to_frame()
    assert frame["converged"].all()
    found = objective(front.weights[0].numpy())
    assert found == pytest.approx(frame["unfairness"][0] + lam * frame["error"][0], rel=1e-4)
    assert found <= restarts(objective, 3, 1) * (1 + 2e-4)


@pytest.mark.parametrize("discretize", ["fairness", "error", "both"])
def test_smoothed_programmes_match_scipy_and_report_the_real_gap(discretize):
    data, lam = world(rows=500, backbones=3), 0.5
    reference = (data.preds @ closed_form(0, data.preds, data.target, 1)).std()

    def objective(w):
        scores = data.preds @ w
        soft = smoothed(scores, scores.std() if discretize == "error" else reference)
        fairness, error = (scores if discretize == other else soft for other in ("error", "fairness"))
        return difference(fairness, data.groups) ** 2 + lam * np.mean((error - data.target) ** 2)

    options = {"solver": "smoothed", "discretize": discretize, "sigma": 0.1, "lambdas": [lam]}
    front = data.fit(DemographicParity(), output="decision", constants=False, **options)
    weights = front.weights[0].numpy()
    assert objective(weights) <= restarts(objective, 3, 1) * (1 + 1e-4)
    assert front.to_frame()["gap"][0] == pytest.approx(abs(difference(data.preds @ weights > 0.5, data.groups)))


def test_smoothing_is_not_gamed_by_shrinking_the_scores():
    options = {"solver": "smoothed", "discretize": "fairness", "lambdas": [1e-3], "group_aware": True}
    assert world(rows=3000).fit(DemographicParity(), output="decision", **options).to_frame()["gap"][0] < 0.02


def test_an_unfinished_solve_says_so(monkeypatch):
    monkeypatch.setattr(newton, "MAX_ROUNDS", 1)
    monkeypatch.setattr(descent, "MAX_STEPS", 1)
    with pytest.warns(FairnessWarning, match="did not converge"):
        front = world().fit(DemographicParity(), output="probability", loss="log", lambdas=[0.1])
    assert not front.to_frame()["converged"][0]
    with pytest.warns(FairnessWarning, match="did not converge"):
        front.select(lam=0.1)


def test_an_unreachable_linear_goal_reports_the_least_possible_gap():
    data = world()
    with pytest.raises(GoalNotReachable) as refusal:
        data.fit(DemographicParity(), nonnegative=True, **PAPER).select(max_gap=0.01)
    assert refusal.value.best == pytest.approx(np.abs(difference(data.preds, data.groups)).min(), rel=1e-6)


@pytest.mark.parametrize(("rows", "backbones"), [(300, 500), (1500, 300), (300, 40)])
def test_many_backbones_do_not_overfit_by_default(rows, backbones):
    data = world("regression", rows + 4000, backbones=backbones)
    calibration, test = data.rows(slice(rows)), data.rows(slice(rows, None))

    def test_error(**options):
        head = calibration.fit(DemographicParity(), group_aware=True, **options).select(max_gap=5)
        return np.mean((head(test.preds, test.groups).numpy() - test.target) ** 2)

    average = np.mean((test.preds.mean(1) - test.target) ** 2)
    assert test_error() < 1.04 * average < test_error(shrinkage=None)


@pytest.mark.parametrize("seed", range(3))
def test_the_absolute_loss_meets_a_goal_although_it_saturates_probabilities(seed):
    data = world(rows=3000, seed=seed)
    mean = data.preds.mean(1)
    cutoffs = np.array([np.median(mean[data.groups == group]) for group in (0, 1)])
    front = data.fit(DemographicParity(), output="probability", loss="absolute", group_aware=True)
    outputs = front.select(max_gap=0.02)(data.preds, data.groups).numpy()
    assert abs(outputs[data.groups == 0].mean() - outputs[data.groups == 1].mean()) <= 0.02
    assert np.abs(outputs - data.target).mean() <= np.mean((mean > cutoffs[data.groups]) != data.target) + 0.005
