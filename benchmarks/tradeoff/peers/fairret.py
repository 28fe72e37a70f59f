"""fairret: a logistic head on the frozen score, trained with cross-entropy plus its `NormLoss`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from fairret import statistic
from fairret.loss import NormLoss
from torch.nn import functional

from benchmarks.tradeoff.measure import Array
from benchmarks.tradeoff.methods import FAIRRET_BATCH_ROWS, FAIRRET_STEPS
from benchmarks.tradeoff.peers.tuning import choose_per_goal
from benchmarks.tradeoff.problem import Problem

_STATISTICS = {
    "dp": [statistic.PositiveRate],
    "eo": [statistic.TruePositiveRate, statistic.FalsePositiveRate],
    "opportunity": [statistic.TruePositiveRate],
}
_STEPS_PER_CANDIDATE = 3


def run(problem: Problem, scores: Array) -> list[Array]:
    features = _features(problem, scores)
    candidates = list(_train(problem, features))
    calibration = features[problem.calibration]
    chosen = choose_per_goal(problem, (calibration @ weights > 0 for weights in candidates))
    return [features[problem.test] @ candidates[position] > 0 for position in chosen]


def _features(problem: Problem, scores: Array) -> Array:
    clipped = scores.clip(0.005, 0.995)[:, None]
    logit = np.log(clipped / (1 - clipped))
    if problem.cell.aware:
        one_hot = np.eye(problem.merged_groups.max() + 1)[problem.merged_groups]
        extras = np.column_stack([one_hot, one_hot * logit])
    else:
        extras = problem.correctors
    return np.column_stack([logit, np.ones_like(logit), extras]).astype(np.float32)


def _train(problem: Problem, features: Array) -> Iterator[Array]:
    """Yield weights along one run in which the penalty grows; a run per strength would take hours."""
    rows = problem.calibration
    inputs = torch.from_numpy(features[rows])
    target = torch.from_numpy(problem.target[rows, None]).float()
    groups = functional.one_hot(torch.from_numpy(problem.merged_groups[rows])).float()
    penalties = [NormLoss(rate()) for rate in _STATISTICS[problem.cell.notion]]
    weights = torch.eye(inputs.shape[1], 1, requires_grad=True)  # starts as the frozen score itself
    optimizer = torch.optim.Adam([weights], lr=0.05)
    generator = torch.Generator().manual_seed(problem.seed)
    for step, strength in enumerate(np.geomspace(0.003, 3.0, FAIRRET_STEPS).tolist()):
        if step % _STEPS_PER_CANDIDATE == 0:
            yield weights.detach().numpy()[:, 0].copy()
        batch = torch.randperm(len(rows), generator=generator)[:FAIRRET_BATCH_ROWS]
        logits, labels, sensitive = inputs[batch] @ weights, target[batch], groups[batch]
        label_argument = () if problem.cell.notion == "dp" else (labels,)
        unfairness = sum(penalty(logits, sensitive, *label_argument) for penalty in penalties)
        (functional.binary_cross_entropy_with_logits(logits, labels) + strength * unfairness).backward()
        optimizer.step()
        optimizer.zero_grad()
