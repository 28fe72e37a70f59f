"""Distances between the groups' distributions."""

import numpy as np
import oracles
import pytest
import torch
from scipy import stats

from fairtorch_avg.criteria import Buckets, Discrete, DistributionParity, Kernel, ranks
from fairtorch_avg.metrics.functional import distribution_gap

EDGES = [-0.5, 0.0, 0.7]
DISTANCES = {
    "ks": ({}, oracles.kolmogorov_smirnov),
    "wasserstein": ({}, oracles.wasserstein),
    "mmd": ({"bandwidth": 0.4}, oracles.mmd(0.4)),
    "tv": ({"bins": EDGES}, oracles.on_histogram("tv", EDGES)),
    "kl": ({"bins": EDGES}, oracles.on_histogram("kl", EDGES)),
}
RNG = np.random.default_rng(0)
GROUPS, LABELS, WEIGHT = RNG.integers(3, size=500), RNG.integers(2, size=500), RNG.integers(4, size=500) / 1.7
PREDS = (RNG.normal(size=500) * (1 + 0.3 * GROUPS)).round(1)  # rounded, for ties
TARGET = (0.3 * PREDS + RNG.normal(size=500)).round(1)
MEMBERSHIP = RNG.random((500, 3)) < 0.5


@pytest.mark.parametrize("form", ["plain", "residuals", "labels", "target", "membership", "uneven"])
@pytest.mark.parametrize("distance", DISTANCES)
def test_every_distance_matches_the_oracle(distance, form):
    options, oracle = DISTANCES[distance]
    target, groups, covariates, values, strata, label = TARGET, GROUPS, None, PREDS, None, None
    if form == "residuals":
        options, values = options | {"of": "residuals"}, PREDS - TARGET
    elif form == "labels":
        options, target, label = options | {"given_target": True, "task": "binary"}, LABELS, LABELS
    elif form == "target":
        options = options | {"given_target": True, "task": "regression", "target_strata": Buckets(2)}
        strata = oracles.buckets(TARGET, 2, WEIGHT)
    elif form == "membership":
        options, groups = options | {"grouping": "membership"}, MEMBERSHIP
    elif form == "uneven":
        covariates = LABELS * (GROUPS > 0) + 2 * (np.arange(500) == 0)  # strata that lack one group, or two
        options, strata = options | {"given": Discrete()}, oracles.discrete(covariates)
    membership = groups if form == "membership" else oracles.indicators(groups)
    expected = oracles.compare_distributions(oracle, values, membership, strata, WEIGHT, label=label).gap()
    found = distribution_gap(PREDS, target, groups, covariates, WEIGHT, distance=distance, **options)
    assert np.isfinite(expected)
    assert float(found) == pytest.approx(expected, rel=1e-7)


def test_kolmogorov_smirnov_is_scipys():
    expected = stats.ks_2samp(PREDS[LABELS == 0], PREDS[LABELS == 1]).statistic
    assert float(distribution_gap(PREDS, None, LABELS, distance="ks")) == pytest.approx(expected)


@pytest.mark.parametrize("distance", ["ks", "wasserstein"])
def test_groups_taken_in_blocks_give_the_same_distance(distance, monkeypatch):
    expected = float(distribution_gap(PREDS, None, GROUPS, distance=distance))
    monkeypatch.setattr(ranks, "_BLOCK_ENTRIES", 1000)
    assert float(distribution_gap(PREDS, None, GROUPS, distance=distance)) == pytest.approx(expected)


def test_default_bins_hold_equal_weight():
    preds = np.random.default_rng(1).normal(size=500)
    oracle = oracles.on_histogram("tv", oracles.bucket_edges(preds, 10))
    expected = oracles.compare_distributions(oracle, preds, oracles.indicators(GROUPS)).gap()
    assert float(distribution_gap(preds, None, GROUPS, distance="tv")) == pytest.approx(expected)


@pytest.mark.parametrize("common", [0, 1])
def test_lopsided_decisions_do_not_share_one_bin(common):
    preds, groups = np.where(np.arange(100) < 3, 1 - common, common), np.arange(100) // 50
    assert float(distribution_gap(preds, None, groups, distance="tv")) == pytest.approx(0.06)
    assert distribution_gap(preds, None, groups, distance="kl") == np.inf


def test_an_outlier_costs_the_mmd_nothing():
    preds = np.append(PREDS[1:], 1e12)
    expected = oracles.compare_distributions(oracles.mmd(0.4), preds, oracles.indicators(GROUPS)).gap()
    assert float(distribution_gap(preds, None, GROUPS, distance="mmd", bandwidth=0.4)) == pytest.approx(expected)


def test_the_mmd_bandwidth_does_not_follow_the_predictions():
    wide, narrow = (distribution_gap(s * PREDS, TARGET, GROUPS, distance="mmd", task="regression") for s in (1, 0.01))
    assert narrow < wide / 10


@pytest.mark.parametrize("distance", ["wasserstein", "mmd"])
def test_gradients_at_ties_do_not_depend_on_row_order(distance):
    criterion, order = DistributionParity(distance, task="binary"), RNG.permutation(500)
    preds = torch.tensor(PREDS, requires_grad=True)
    (plain,) = torch.autograd.grad(criterion(preds, None, GROUPS), preds)
    (shuffled,) = torch.autograd.grad(criterion(preds[order], None, GROUPS[order]), preds)
    assert plain.abs().max() > 1e-4
    torch.testing.assert_close(plain, shuffled, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("distance", ["wasserstein", "mmd"])
def test_a_constant_is_fair_in_its_predictions_only(distance):
    preds = torch.full((500,), 0.3, dtype=torch.float64, requires_grad=True)
    for of in ("predictions", "residuals"):
        criterion = DistributionParity(distance, of=of, task="regression", unbiased=False)
        loss = criterion(preds, TARGET, GROUPS)
        assert (loss.item() < 1e-20) == criterion.constant_is_fair == (of == "predictions")
        assert torch.autograd.grad(loss, preds)[0].isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": [Discrete(), Kernel()]}, "`given` a Kernel"),
        ({"target_strata": Kernel()}, "`target_strata` must be"),
        ({"distance": "ks"}, "`distance` must be"),
        ({"of": "errors"}, "`of` must be"),
        ({"bandwidth": 1.0}, 'is for distance="mmd"'),
        ({"distance": "mmd"}, "needs `task`"),
    ],
)
def test_nonsense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        DistributionParity(**options)(PREDS, TARGET, GROUPS)
