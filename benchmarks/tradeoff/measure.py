"""The measure, in plain NumPy so that no contestant scores itself."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import wasserstein_distance

MIN_GROUP_ROWS = 30
SHUFFLES = 10

Array = NDArray[Any]


def error(outputs: Array, target: Array) -> float:
    """Mean squared error, which for 0/1 decisions is the error rate."""
    return float(np.mean((outputs - target) ** 2))


def gap(outputs: Array, target: Array, groups: Array, notion: str) -> float:
    """The largest difference between two groups, among groups with at least `MIN_GROUP_ROWS` rows."""
    large = np.bincount(groups) >= MIN_GROUP_ROWS
    if notion == "wasserstein":
        samples = [outputs[groups == group] for group in np.flatnonzero(large)]
        return max(float(wasserstein_distance(*pair)) for pair in combinations(samples, 2))
    strata = {"dp": [slice(None)], "opportunity": [target == 1], "eo": [target == 0, target == 1]}[notion]
    return max(_range_of_means(outputs[rows], groups[rows], large) for rows in strata)


def excess(test_gap: float, goal: float) -> float:
    return max(test_gap - goal, 0.0)


def chance_excess(outputs: Array, target: Array, groups: Array, notion: str, goal: float) -> float:
    """The mean excess with the groups dealt out again at random, which leaves sampling noise and no real gap."""
    rng, dealt, found = np.random.default_rng(0), groups.copy(), []
    strata = [target == 0, target == 1] if notion in ("eo", "opportunity") else [slice(None)]
    for _ in range(SHUFFLES):
        for rows in strata:
            dealt[rows] = rng.permutation(groups[rows])
        found.append(excess(gap(outputs, target, dealt, notion), goal))
    return float(np.mean(found))


def _range_of_means(outputs: Array, groups: Array, large: Array) -> float:
    counts = np.bincount(groups, minlength=len(large))
    sums = np.bincount(groups, weights=outputs, minlength=len(large))
    compared = large & (counts > 0)
    return float(np.ptp(sums[compared] / counts[compared]))
