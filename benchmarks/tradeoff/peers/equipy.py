"""EquiPy: moves each group's predictions towards their Wasserstein barycentre."""

from __future__ import annotations

import numpy as np
import pandas as pd
from equipy.fairness import FairWasserstein

from benchmarks.tradeoff.measure import Array
from benchmarks.tradeoff.peers.tuning import choose_per_goal
from benchmarks.tradeoff.problem import Problem

_EPSILONS = np.concatenate([np.linspace(0, 0.2, 41), np.linspace(0.22, 1, 40)])


def run(problem: Problem, scores: Array) -> list[Array]:
    rows, test = problem.calibration, problem.test
    groups = pd.DataFrame({"group": problem.merged_groups})
    model = FairWasserstein(seed=problem.seed)
    model.fit(scores[rows], groups.iloc[rows])
    # Its `epsilon` mixes the fair and the original predictions linearly, so one transform serves them all.
    fair = model.transform(scores[rows], groups.iloc[rows])
    chosen = choose_per_goal(problem, (fair + epsilon * (scores[rows] - fair) for epsilon in _EPSILONS))
    return [model.transform(scores[test], groups.iloc[test], epsilon=float(_EPSILONS[i])) for i in chosen]
