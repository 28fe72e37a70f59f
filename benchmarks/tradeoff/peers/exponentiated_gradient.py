"""fairlearn's ExponentiatedGradient: retrains a model on the features, so it is not a post-processor."""

from __future__ import annotations

import numpy as np
from fairlearn import reductions
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks.tradeoff.cells import GOALS
from benchmarks.tradeoff.measure import Array
from benchmarks.tradeoff.methods import REDUCTION_ROUNDS, REDUCTION_ROWS, REDUCTION_TREES
from benchmarks.tradeoff.problem import Problem

_MOMENTS = {
    "dp": reductions.DemographicParity,
    "eo": reductions.EqualizedOdds,
    "opportunity": reductions.TruePositiveRateParity,
}


def run(problem: Problem) -> list[Array]:
    rows = np.concatenate([problem.train, problem.calibration])[:REDUCTION_ROWS]
    groups = problem.merged_groups[rows]
    # Its bound is on a group's distance from the overall rate, which is this share of a two-group gap.
    larger_share = np.bincount(groups).max() / len(groups)
    learner = HistGradientBoostingClassifier(
        max_iter=REDUCTION_TREES,
        max_depth=4,
        learning_rate=0.25,
        early_stopping=False,
        random_state=problem.seed,
    )
    outputs = []
    for goal in GOALS:
        moment = _MOMENTS[problem.cell.notion](difference_bound=goal * larger_share)
        model = reductions.ExponentiatedGradient(learner, moment, max_iter=REDUCTION_ROUNDS)
        model.fit(problem.inputs[rows], problem.target[rows], sensitive_features=groups)
        outputs.append(model.predict(problem.inputs[problem.test], random_state=problem.seed))
    return outputs
