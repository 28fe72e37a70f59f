"""The paper's head and the paper's measures."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fairtorch_avg import DemographicParity, DisparateMistreatment, EqualizedOdds, Kernel, fit_front
from fairtorch_avg.metrics.functional import disparate_impact, disparate_mistreatment_rate, mean_lp_fairness

CRITERIA = {
    "DP": DemographicParity(),
    "EO": EqualizedOdds(target_strata=Kernel(debias=False)),
    "LDM": DisparateMistreatment(),
}
MEASURES = {"DP": "DI", "EO": "MLF", "LDM": "DMR"}  # each is 1 for a perfectly fair model


def paper_weights(
    preds: NDArray[Any], target: NDArray[Any], groups: NDArray[Any], notion: str, lambdas: NDArray[Any], **options: Any
) -> Tensor:
    """`(lambdas, models)`: the backbones alone are averaged, with no constants and no shrinkage."""
    criterion = CRITERIA[notion]
    return fit_front(
        preds, target, groups, criterion, lambdas=lambdas, constants=False, shrinkage=None, **options
    ).weights


def measure(outputs: NDArray[Any], target: NDArray[Any], groups: NDArray[Any], notion: str, task: str) -> list[float]:
    """The MSE and the notion's measure, with the exponents of the paper's tables: alpha = 1, beta = gamma = 2."""
    outputs = outputs.astype(np.float64)
    if notion == "DP":
        # As a regression, since the paper takes absolute values of scores that leave [0, 1].
        fairness = disparate_impact(outputs, None, groups, task="regression")
    elif notion == "LDM":
        fairness = disparate_mistreatment_rate(outputs, target, groups, gamma=2, task="regression")
    elif task == "binary":
        fairness = mean_lp_fairness(outputs, target, groups, beta=2, task="binary")
    else:
        fairness = mean_lp_fairness(
            outputs, target, groups, beta=2, task="regression", target_strata=Kernel(debias=False)
        )
    return [float(np.mean((outputs - target) ** 2)), float(fairness)]
