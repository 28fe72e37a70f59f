"""Newton's method against objectives written out in NumPy, and its hand-over to BFGS."""

import numpy as np
import oracles
import pytest
import torch
from scipy.optimize import linprog, minimize
from scipy.stats import norm
from worlds import world

from fairtorch_avg import (
    DemographicParity,
    DisparateMistreatment,
    EqualizedOdds,
    FalseOmissionParity,
    Parity,
    PredictiveParity,
    fit_front,
)
from fairtorch_avg.solvers import blocks, choice, newton, newton_route
from fairtorch_avg.solvers.expansion import Expander
from fairtorch_avg.solvers.general import GeneralRoute
from fairtorch_avg.solvers.newton_route import NewtonRoute

ABSOLUTE = {"output": "score", "loss": "absolute"}
SMOOTHED = {"output": "decision", "solver": "smoothed", "sigma": 0.15}
PROGRAMMES = {
    "clipped": (EqualizedOdds(), {"output": "probability"}),
    "absolute": (DemographicParity(), ABSOLUTE),
    "log": (DemographicParity(), {"output": "probability", "loss": "log"}),
    "mistreatment": (DisparateMistreatment(), {"output": "probability"}),
    "precision": (PredictiveParity(), {"output": "probability"}),
    "omissions": (FalseOmissionParity(), {"output": "probability"}),
    "smoothed": (DemographicParity(), SMOOTHED),
}


@pytest.fixture
def newton_alone(monkeypatch):
    def refuse(*arguments):
        raise AssertionError("The front was left to BFGS.")

    monkeypatch.setattr(GeneralRoute, "_minimise", refuse)
    monkeypatch.setattr(newton_route, "_FEW_CLIPPED_ROWS", 0)


def timid(rows=1500, **options):
    """Backbones that keep too near one half, so that the best heads stretch them until some rows are clipped."""
    data = world(rows=rows, backbones=3, **options)
    logits = np.log(data.preds / (1 - data.preds))
    data.preds = (0.5 + logits / 25).clip(0, 1)
    return data


def written_out(name, data, weight):
    """The error and the unfairness, as a function of the backbones' weights and an offset."""
    criterion, options = PROGRAMMES[name]
    design, membership = np.c_[data.preds, np.ones(len(weight))], oracles.indicators(data.groups)
    root = np.sqrt(weight)
    stack = design @ np.linalg.lstsq(design * root[:, None], data.target * root, rcond=None)[0]

    def terms(free):
        outputs = design @ free
        if name == "smoothed":
            stretch = np.sqrt(np.cov(stack, aweights=weight) / np.cov(outputs, aweights=weight))
            outputs = norm.cdf((outputs - 0.5) * stretch / options["sigma"])
        outputs = outputs if name == "absolute" else outputs.clip(0, 1)
        misses = np.abs(outputs - data.target)
        errors = {"absolute": misses, "log": -np.log((1 - misses).clip(1e-15))}.get(name, misses**2)
        table = oracles.compare(
            type(criterion).__name__, outputs, data.target, membership, weight=weight, task="binary"
        )
        return np.average(errors, weights=weight), table.penalty(2)

    return terms


def free_weights(front):
    return np.delete(front.weights.numpy(), front.members.index("constant low"), 1)


@pytest.fixture
def bfgs_alone(monkeypatch):
    monkeypatch.setattr(choice, "suits_newton", lambda _: False)


@pytest.mark.parametrize("name", PROGRAMMES)
@pytest.mark.parametrize(
    ("method", "groups", "weighted"), [("newton", 2, False), ("newton", 3, True), ("bfgs", 3, True)]
)
def test_scipy_improves_on_no_point(name, method, groups, weighted, request):
    request.getfixturevalue(f"{method}_alone")
    criterion, options = PROGRAMMES[name]
    data, lambdas = timid(groups=groups, seed=groups), [0.3, np.inf, 3]
    weight = np.random.default_rng(0).integers(0, 4, 1500) if weighted else np.ones(1500)
    front = data.fit(criterion, lambdas=lambdas, sample_weight=weight if weighted else None, **options)
    terms = written_out(name, data, weight)
    assert front.to_frame()["converged"].all()
    for lam, found in zip(lambdas, free_weights(front), strict=True):

        def objective(free, lam=lam):
            error, unfairness = terms(free)
            return error + unfairness / lam

        for start in (found, [1, 1, 1, -1]):
            assert objective(found) <= minimize(objective, start, options={"maxiter": 25}).fun * (1 + 2e-4)


@pytest.mark.usefixtures("newton_alone")
@pytest.mark.parametrize("seed", range(3))
def test_the_ends_of_an_absolute_error_front_solve_their_linear_programmes(seed):
    data = world("regression", rows=400, groups=3, seed=seed)
    frame = data.fit(DemographicParity(), loss="absolute", shrinkage=None).to_frame()
    design = np.c_[data.preds, np.ones(400)]
    means = np.array([design[data.groups == group].mean(0) for group in range(3)])
    fit = np.c_[design, np.eye(400), -np.eye(400)]
    fair = np.r_[fit, np.c_[np.diff(means, axis=0), np.zeros((2, 800))]]
    costs, bounds = np.r_[np.zeros(5), np.ones(800) / 400], [(None, None)] * 5 + [(0, None)] * 800
    least = [
        linprog(costs, A_eq=rows, b_eq=np.r_[data.target, 0, 0][: len(rows)], bounds=bounds).fun for rows in (fair, fit)
    ]
    assert list(frame["error"].iloc[[0, -1]]) == pytest.approx(least, rel=1e-4)
    assert frame["gap"].iloc[0] < 1e-4 * frame["gap"].iloc[-1]


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("grouping", ["intersect", "separate", "membership"])
def test_an_expansion_has_the_derivatives_that_autograd_finds(grouping, cached, monkeypatch):
    monkeypatch.setattr(blocks, "_CACHED_VALUES", cached << 20)
    data, rng = world(rows=700, backbones=2), np.random.default_rng(1)
    criterion = EqualizedOdds(grouping=grouping) + 0.5 * PredictiveParity(grouping=grouping)
    groups, weight = np.c_[data.groups, rng.integers(2, size=700)], rng.integers(0, 3, 700) * rng.random(700)
    options = {"sample_weight": weight, "correctors": data.corrector, "min_group_size": 1, "shrinkage": 0.1}
    front = fit_front(data.preds, data.target, groups, criterion, task="binary", lambdas=[9], **SMOOTHED, **options)
    programme = front.route.programme
    z = 0.05 * rng.normal(size=(40, programme.coordinates.size))
    found = Expander(programme).expand(z, np.full(40, 1e-4)).take(-1)

    def columns(point):
        evaluation = programme.evaluate(point[None])
        return torch.cat([evaluation.error, evaluation.residuals()[0]])

    def slopes(point):
        return torch.autograd.functional.jacobian(columns, point, create_graph=True)

    point = torch.tensor(z[-1])
    np.testing.assert_allclose(found.values, columns(point), atol=1e-12)
    np.testing.assert_allclose(found.slopes, slopes(point).detach(), atol=1e-5)
    np.testing.assert_allclose(found.curvatures, torch.autograd.functional.jacobian(slopes, point), atol=0.03)


@pytest.mark.usefixtures("newton_alone")
@pytest.mark.parametrize("name", ["clipped", "absolute", "smoothed"])
def test_the_order_of_rows_and_repeats_for_weights_change_nothing(name):
    criterion, options = PROGRAMMES[name]
    data, rng = timid(), np.random.default_rng(2)
    counts = rng.integers(0, 3, 1500)
    repeated = data.rows(rng.permutation(np.repeat(np.arange(1500), counts)))
    weighted = data.fit(criterion, sample_weight=counts, **options)
    torch.testing.assert_close(weighted.weights, repeated.fit(criterion, **options).weights, rtol=0, atol=1e-6)


@pytest.mark.parametrize("lambdas", [None, [1e-3, 100], [50], [1e-4]])
def test_a_goal_gets_the_same_head_whatever_lambdas_were_fitted(lambdas):
    data = world("regression", rows=600)
    front = data.fit(DemographicParity(), loss="absolute", lambdas=lambdas, shrinkage=None)
    assert isinstance(front.route, NewtonRoute)
    design = np.c_[data.preds, np.ones(600)]
    contrast = np.r_[design[data.groups == 1].mean(0) - design[data.groups == 0].mean(0), np.zeros(1200)]
    costs, bounds = np.r_[np.zeros(5), np.ones(1200) / 600], [(None, None)] * 5 + [(0, None)] * 1200
    for gap in (0.4, 10):
        least = linprog(
            costs, [contrast, -contrast], [gap, gap], np.c_[design, np.eye(600), -np.eye(600)], data.target, bounds
        )
        outputs = front.select(max_gap=gap)(data.preds).numpy()
        assert abs(outputs[data.groups == 1].mean() - outputs[data.groups == 0].mean()) <= gap
        assert np.abs(outputs - data.target).mean() == pytest.approx(least.fun, rel=1e-3)


class RootParity(Parity):
    """Undefined a little below zero, where the differences look."""

    def statistic(self, preds, target):
        return (preds + 0.05).sqrt()


@pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
@pytest.mark.parametrize("reason", ["unfinished", "worse than a constant", "undefined"])
def test_bfgs_takes_over_what_newton_cannot_vouch_for(reason, monkeypatch, request):
    data, criterion, options = world(rows=400), PredictiveParity(), {"output": "probability", "lambdas": [1]}
    if reason == "unfinished":
        monkeypatch.setattr(newton, "MAX_ROUNDS", 1)
    elif reason == "undefined":
        criterion, options = RootParity(), options | {"output": "score", "constants": False}
    else:
        criterion, options = DemographicParity(), options | {"lambdas": [0.01], "loss": "log", "constants": False}
    front = data.fit(criterion, **options)
    assert isinstance(front.route, NewtonRoute)
    request.getfixturevalue("bfgs_alone")
    assert torch.equal(front.weights, data.fit(criterion, **options).weights)


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::fairtorch_avg.FairnessWarning")
@pytest.mark.parametrize("case", ["one backbone", "perfect backbone", "no gap"])
def test_degenerate_problems_reach_their_evident_optimum(case):
    data = world("regression", rows=200, backbones=1 if case == "one backbone" else 2)
    if case == "perfect backbone":
        data.preds[:, 0] = data.target
    elif case == "no gap":
        data = data.rows(np.tile(np.arange(200), 2))
        data.groups = np.arange(400) // 200
    frame = data.fit(DemographicParity(), loss="absolute", constants=case != "one backbone", shrinkage=None).to_frame()
    assert frame["converged"].all()
    assert frame["error"].iloc[-1] <= np.abs(data.preds.T - data.target).mean(1).min() + 1e-6
    assert case == "one backbone" or frame["gap"].iloc[0] < 1e-4


def test_shrinkage_does_not_collapse_a_smoothed_front():
    front = world(rows=300, seed=2).fit(DemographicParity(), output="decision", solver="smoothed")
    gaps = front.to_frame()["gap"]
    assert gaps.min() < 0.1 * gaps.max()
