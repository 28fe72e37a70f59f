"""Large fits work in chunks and batches, whose sizes must not show in the results."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from worlds import world

from fairtorch_avg import Buckets, DemographicParity, EqualizedOdds, Kernel, PredictiveParity, fit_front
from fairtorch_avg.criteria import cells
from fairtorch_avg.solvers import cuts, moments, problem, scoring

ROWS = 9000


def fit(criterion, task, output, group_count):
    rng = np.random.default_rng(0)
    groups = rng.integers(group_count, size=ROWS)
    signal = rng.normal(size=(ROWS, 3)) + np.outer(groups / group_count, [1, 0, 0])
    preds, noisy = signal[:, None] + rng.normal(size=(ROWS, 4, 3)), signal + rng.normal(size=(ROWS, 3))
    preds, target = {
        "regression": (preds[..., 0], noisy[:, 0]),
        "binary": (expit(preds[..., 0]), noisy[:, 0] > 0),
        "multiclass": (softmax(preds, -1), noisy.argmax(1)),
    }[task]
    options = {"task": task, "output": output, "sample_weight": rng.random(ROWS)}
    options |= {"num_classes": 3} if task == "multiclass" else {}
    options |= {"covariates": signal[:, 1]} if criterion.given else {}
    front = fit_front(preds, target, groups, criterion, group_aware=group_count > 2, **options)
    return front.to_frame(), front.select(max_gap=0.7 * front.points["gap"][-1]).weights.numpy()


@pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
@pytest.mark.parametrize(
    "case",
    [
        (EqualizedOdds(), "regression", "score", 2),
        (DemographicParity(given=Kernel()), "binary", "score", 2),
        (DemographicParity(given=Buckets(4)), "binary", "decision", 2),
        (PredictiveParity(), "binary", "decision", 2),
        (DemographicParity(), "binary", "score", 30),
        (DemographicParity(), "multiclass", "decision", 3),
    ],
)
def test_the_smallest_chunks_give_the_same_front_and_head(case, monkeypatch):
    frame, weights = fit(*case)
    monkeypatch.setattr(scoring, "_CACHED_VALUES", 0)
    for module in (cells, moments):
        monkeypatch.setattr(module, "_CHUNK_VALUES", 1)
    for module in (cuts, problem):
        monkeypatch.setattr(module, "_BATCH_VALUES", 1)
    chunked_frame, chunked_weights = fit(*case)
    pd.testing.assert_frame_equal(chunked_frame, frame, rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(chunked_weights, weights, atol=1e-7)


@pytest.mark.parametrize("criterion", [EqualizedOdds(), PredictiveParity()])
def test_gradients_taken_in_pieces_give_the_same_weights(criterion, monkeypatch):
    data = world()
    options = {"output": "probability", "lambdas": [0.1], "sample_weight": np.linspace(0.5, 2, len(data.target))}
    whole = data.fit(criterion, **options).weights
    monkeypatch.setattr(moments, "_CHUNK_VALUES", 1)
    np.testing.assert_allclose(data.fit(criterion, **options).weights, whole, atol=1e-6)
