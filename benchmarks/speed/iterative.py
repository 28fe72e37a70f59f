"""Whole iterative fronts on Adult, beside SciPy's BFGS with exact gradients, warm-started lambda by lambda."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from benchmarks.speed.timing import Race
from benchmarks.tradeoff.cells import Cell
from benchmarks.tradeoff.problem import Problem
from fairtorch_avg import DemographicParity, DisparateMistreatment, PredictiveParity, fit_front

LAMBDAS = np.logspace(1, -3, 20)
Terms = Callable[[Tensor], tuple[Tensor, Tensor]]


def programmes() -> Iterator[Race]:
    adult = Problem(Cell(data="adult", notion="dp", grouping="two", access="aware"), seed=0)
    rows = [torch.as_tensor(column[adult.calibration]).double() for column in (adult.preds, adult.target, adult.groups)]
    preds, target, groups = rows
    # The constant zero takes up the constraint on the weights, so the others are free.
    design = torch.cat([preds, torch.ones_like(preds[:, :1])], 1)
    sides = torch.stack([1 - groups, groups])
    contrast = sides[0] / sides[0].sum() - sides[1] / sides[1].sum()
    reference = (design @ (torch.linalg.pinv(design) @ target)).std()

    def parity(outputs: Tensor, errors: Tensor, power: float = 2) -> tuple[Tensor, Tensor]:
        return (contrast @ outputs).abs() ** power, errors.mean()

    def smoothed(scores: Tensor) -> tuple[Tensor, Tensor]:
        soft = torch.special.ndtr((scores - 0.5) / (0.05 * scores.std() / reference))
        return parity(soft, (soft - target) ** 2)

    def precision(scores: Tensor) -> tuple[Tensor, Tensor]:
        chance = scores.clamp(0, 1)
        return (sides @ (chance * target) / (sides @ chance)).diff()[0] ** 2, ((chance - target) ** 2).mean()

    cases: dict[str, tuple[Any, dict[str, Any], Terms]] = {
        "clipped probabilities": (
            DemographicParity(),
            {"output": "probability"},
            lambda s: parity(s.clamp(0, 1), (s.clamp(0, 1) - target) ** 2),
        ),
        "absolute error": (
            DemographicParity(),
            {"output": "score", "loss": "absolute"},
            lambda s: parity(s, (s - target).abs()),
        ),
        "exponent 1": (DemographicParity(a=1), {"output": "score"}, lambda s: parity(s, (s - target) ** 2, 1)),
        "LDM": (DisparateMistreatment(), {"output": "score"}, lambda s: parity((s - target) ** 2, (s - target) ** 2)),
        "smoothed decisions": (DemographicParity(), {"output": "decision", "solver": "smoothed"}, smoothed),
        "predictive parity": (PredictiveParity(), {"output": "probability"}, precision),
    }

    def objective(free: Tensor, terms: Terms, lam: float) -> Tensor:
        unfairness, error = terms(design @ free)
        return unfairness / lam + error

    def scipy_front(terms: Terms) -> list[float]:
        def value_and_gradient(free: np.ndarray, lam: float) -> tuple[float, np.ndarray]:
            point = torch.tensor(free, requires_grad=True)
            value = objective(point, terms, lam)
            return value.item(), torch.autograd.grad(value, point)[0].numpy()

        start, values = np.array([0.2] * 5 + [0]), []
        for lam in LAMBDAS:
            found = minimize(value_and_gradient, start, (lam,), jac=True, method="BFGS")
            start = found.x
            values.append(found.fun)
        return values

    for name, (criterion, options, terms) in cases.items():
        ours = partial(fit_front, *rows, criterion, task="binary", lambdas=LAMBDAS, **options)
        weights = ours().weights[:, [0, 1, 2, 3, 4, 6]]
        values = np.array([float(objective(free, terms, lam)) for free, lam in zip(weights, LAMBDAS, strict=True)])
        excess = values / scipy_front(terms) - 1
        title = f"Adult, {name} (our objective is {excess.min():+.2%} to {excess.max():+.2%} of SciPy's)"
        yield Race(title, ours, {"SciPy": partial(scipy_front, terms)}, 5)
