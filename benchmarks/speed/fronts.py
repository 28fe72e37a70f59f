"""`fit_front`, with its input checks and `select`, beside other ways to get the same front."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from benchmarks.speed.data import Array, Rows, generate
from benchmarks.speed.timing import Race
from fairtorch_avg import DemographicParity, DistributionParity, EqualizedOdds, Kernel, fit_front

LAMBDAS = np.logspace(-5, 2, 100)
GOAL = 0.02


def _fit_and_select(rows: Rows, criterion: Any, goal: dict[str, float], **options: Any) -> None:
    fit_front(*rows, criterion, **options).select(**goal)


def decisions() -> Iterator[Race]:
    from error_parity import RelaxedThresholdOptimizer
    from fairlearn.postprocessing import ThresholdOptimizer
    from oxonfair import FairPredictor, group_metrics

    from benchmarks.tradeoff.peers.threshold_optimizer import GivenScores

    def oxonfair(rows: Rows, notion: str, proxy: Array | None = None) -> None:
        scores = np.column_stack([1 - rows.preds[:, 0], rows.preds[:, 0]])
        options = {} if proxy is None else {"inferred_groups": lambda _: np.column_stack([1 - proxy, proxy])}
        data = {"data": scores, "target": rows.target, "groups": rows.groups}
        predictor = FairPredictor(lambda given: given, data, **options)
        constraint = (
            group_metrics.demographic_parity if notion == "demographic_parity" else group_metrics.equalized_odds_max
        )
        predictor.fit(group_metrics.accuracy, constraint, GOAL)

    def error_parity(rows: Rows, notion: str) -> None:
        optimizer = RelaxedThresholdOptimizer(predictor=lambda given: given, constraint=notion, tolerance=GOAL)
        optimizer.fit(rows.preds[:, 0], rows.target, group=rows.groups)

    def fairlearn(rows: Rows, notion: str) -> None:
        optimizer = ThresholdOptimizer(
            estimator=GivenScores(), constraints=notion, prefit=True, predict_method="predict"
        )
        optimizer.fit(rows.preds[:, :1], rows.target, sensitive_features=rows.groups)

    for size, groups in [(22_000, 2), (1_000_000, 2), (22_000, 5)]:
        rows = generate(size, groups=groups)
        peers = {"error-parity": error_parity, "ThresholdOptimizer": fairlearn}
        if groups == 2:  # with five groups OxonFair takes minutes
            peers["OxonFair"] = oxonfair
        for name, notion, criterion in [
            ("DP", "demographic_parity", DemographicParity()),
            ("EO", "equalized_odds", EqualizedOdds()),
        ]:
            title = f"{name} decisions, {groups} groups, {size:,} rows"
            ours = partial(_fit_and_select, rows, criterion, {"max_gap": GOAL}, task="binary", output="decision")
            others = {peer: partial(run, rows, notion) for peer, run in peers.items()}
            yield Race(title, partial(ours, group_aware=True), others, 2)
            if groups == 2:
                proxy = expit(2 * np.random.default_rng(1).normal(2 * rows.groups - 1))
                blind = {"OxonFair with inferred groups": partial(oxonfair, rows, notion, proxy)}
                yield Race(f"{title}, blind", partial(ours, correctors=proxy), blind, 2)


def distributions() -> Iterator[Race]:
    import pandas as pd
    from equipy.fairness import FairWasserstein

    def ours(rows: Rows) -> None:
        front = fit_front(*rows, DistributionParity("wasserstein"), task="regression", group_aware=True)
        front.select(max_gap=GOAL)(rows.preds, rows.groups)

    def equipy(rows: Rows) -> None:
        calibrator, groups = FairWasserstein(), pd.DataFrame({"group": rows.groups})
        calibrator.fit(rows.preds[:, 0], groups)
        calibrator.transform(rows.preds[:, 0], groups)

    for size, groups in [(22_000, 2), (22_000, 5), (200_000, 2)]:
        rows = generate(size, groups=groups, regression=True)
        title = f"Wasserstein front and its head's outputs, {groups} groups, {size:,} rows"
        yield Race(title, partial(ours, rows), {"EquiPy for one point": partial(equipy, rows)}, 2)


def _quadratic_forms(rows: Rows) -> tuple[Array, Array]:
    residuals = rows.preds - rows.target[:, None]
    difference = rows.preds[rows.groups == 0].mean(0) - rows.preds[rows.groups == 1].mean(0)
    return difference, residuals.T @ residuals / len(residuals)


def _numpy_front(rows: Rows) -> tuple[Array, Array]:
    difference, errors = _quadratic_forms(rows)
    weights = np.array(
        [np.linalg.solve(np.outer(difference, difference) + lam * errors, np.ones(len(errors))) for lam in LAMBDAS]
    )
    weights /= weights.sum(1, keepdims=True)
    return ((weights @ errors) * weights).sum(1), np.abs(weights @ difference)


def closed_form() -> Iterator[Race]:
    for size, backbones in [(1_000_000, 8), (10_000_000, 8), (1_000_000, 64)]:
        rows, name = generate(size, backbones), f"Closed-form front, 100 lambdas, {size:,} x {backbones}"
        options = {"task": "binary", "output": "score", "lambdas": LAMBDAS}
        ours = partial(_fit_and_select, rows, DemographicParity(), {"lam": LAMBDAS[60]}, **options)
        yield Race(name, ours, {"NumPy script": partial(_numpy_front, rows)}, 2)
        yield Race(name, ours, {"one Gram product": partial(np.matmul, rows.preds.T, rows.preds)}, None)


def nonnegative() -> Iterator[Race]:
    import cvxpy as cp

    def osqp(rows: Rows) -> None:
        difference, errors = _quadratic_forms(rows)
        weights, lam = cp.Variable(len(errors), nonneg=True), cp.Parameter(nonneg=True)
        objective = cp.square(difference @ weights) + lam * cp.quad_form(weights, cp.psd_wrap(errors))
        problem = cp.Problem(cp.Minimize(objective), [cp.sum(weights) == 1])
        for lam.value in LAMBDAS:
            problem.solve(solver=cp.OSQP, warm_start=True)

    for backbones, target in [(5, 5), (64, 2)]:
        rows = generate(22_000, backbones)
        options = {"task": "binary", "output": "score", "lambdas": LAMBDAS, "nonnegative": True, "constants": False}
        ours = partial(_fit_and_select, rows, DemographicParity(), {"lam": LAMBDAS[60]}, **options)
        yield Race(f"Nonnegative front, {backbones} backbones", ours, {"cvxpy with OSQP": partial(osqp, rows)}, target)


def _exact_kernel_form(rows: Rows, given: Array) -> Array:
    bandwidth, form = given.std() / len(given) ** 0.2, np.zeros((rows.preds.shape[1],) * 2)
    for queries in np.array_split(given, len(given) // 256):
        means = []
        for inside in (rows.groups == 0, rows.groups == 1):
            kernel = np.exp(-0.5 * ((queries[:, None] - given[inside]) / bandwidth) ** 2)
            means.append(kernel @ rows.preds[inside] / (kernel.sum(1, keepdims=True) + 1e-300))
        form += (means[0] - means[1]).T @ (means[0] - means[1])
    return form / len(given)


def kernels() -> Iterator[Race]:
    rows = generate(12_000, regression=True)
    covariate = np.random.default_rng(1).lognormal(size=12_000)
    for name, given, criterion, options in [
        ("Kernel EO", rows.target, EqualizedOdds(), {}),
        ("Conditional DP", covariate, DemographicParity(given=Kernel()), {"covariates": covariate}),
    ]:
        ours = partial(_fit_and_select, rows, criterion, {"lam": 1.0}, task="regression", **options)
        yield Race(
            f"{name} front, 12,000 rows", ours, {"chunked exact sums": partial(_exact_kernel_form, rows, given)}, 100
        )
