"""Binned kernel regression against the exact n x n sums."""

import numpy as np
import oracles
import pytest
import torch

from fairtorch_avg.criteria import DemographicParity, EqualizedOdds, Kernel
from fairtorch_avg.criteria.cells import Cells
from fairtorch_avg.metrics.functional import fairness_gap


def draw(rows, skewed=False, seed=0):
    rng = np.random.default_rng(seed)
    groups = rng.integers(2, size=rows)
    target, z = rng.normal(size=rows) + 0.5 * groups, rng.normal(size=(rows, 2)) + 0.3 * groups[:, None]
    if skewed:
        target = np.exp(target)
        target[:2] = 80, -30
    return 0.7 * target + 0.3 * z[:, 0] + 0.2 * groups + 0.4 * rng.normal(size=rows), target, groups, z


def assert_matches(criterion, rows, table, tolerance=1e-3):
    assert float(criterion(*rows)) == pytest.approx(table.penalty(), rel=tolerance)
    assert float(fairness_gap(*rows, criterion=criterion)) == pytest.approx(table.gap(), rel=tolerance)


@pytest.mark.parametrize("debias", [True, False])
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_equalized_odds_matches_exact_sums(dimensions, skewed, debias):
    preds, target, groups, z = draw(600, skewed)
    bandwidth = 0.8 if dimensions == 3 else None  # the default would leave most windows nearly empty
    z, kernel = z[:, : dimensions - 1], Kernel(bandwidth, debias)
    each = [oracles.kernel(c, bandwidth or oracles.rule_of_thumb(c, None, dimensions), debias) for c in (*z.T, target)]
    table = oracles.compare_means(preds, oracles.indicators(groups), oracles.combine(*each))
    given, covariates = (kernel, z) if dimensions > 1 else (None, None)
    criterion = EqualizedOdds(task="regression", unbiased=False, target_strata=kernel, given=given)
    # Three dimensions are not binned.
    assert_matches(criterion, (preds, target, groups, covariates), table, 1e-3 if dimensions < 3 else 1e-7)


def test_a_far_outlier_does_not_stretch_the_grid():
    preds, target, groups, _ = draw(400)
    target[0] = 1e5
    criterion = DemographicParity(given=Kernel(0.3), unbiased=False)
    table = oracles.compare_means(preds, oracles.indicators(groups), oracles.kernel(target, 0.3))
    assert_matches(criterion, (preds, None, groups, target), table)
    assert criterion.read(preds, None, groups, target)[1][0].cells.placement.grid.size < 500


def test_a_bounded_number_of_query_rows_stands_for_all_in_any_order():
    preds, target, groups, z = draw(2600)
    covariates, criterion = np.column_stack([z, target]), DemographicParity(given=Kernel(0.8, debias=False))
    strata = oracles.combine(*(oracles.kernel(column, 0.8, False) for column in covariates.T))
    gap = float(fairness_gap(preds, None, groups, covariates, criterion=criterion))
    assert gap == pytest.approx(oracles.compare_means(preds, oracles.indicators(groups), strata).gap(), rel=0.01)
    assert fairness_gap(preds[::-1], None, groups[::-1], covariates[::-1], criterion=criterion) == pytest.approx(gap)


@pytest.mark.parametrize("skewed", [False, True])
def test_a_perfect_predictor_has_no_gap_unless_the_papers_estimator_is_asked_for(skewed):
    _, target, groups, _ = draw(1000, skewed)
    ours, papers = (EqualizedOdds(task="regression", target_strata=Kernel(debias=debias)) for debias in (True, False))
    assert fairness_gap(target, target, groups, criterion=ours) < 1e-7
    assert abs(ours(target, target, groups)) < 1e-9
    assert fairness_gap(target, target, groups, criterion=papers) > 0.01


def test_a_constant_covariate_changes_nothing():
    preds, _, groups, _ = draw(200)
    gap = fairness_gap(preds, None, groups, np.full(200, 0.1), criterion=DemographicParity(given=Kernel()))
    assert float(gap) == pytest.approx(float(fairness_gap(preds, None, groups, criterion=DemographicParity())))


def test_groups_that_never_meet_have_no_gap():
    preds, _, groups, z = draw(200)
    criterion = DemographicParity(given=Kernel(0.5))
    assert fairness_gap(preds, None, groups, z[:, 0] + 100 * groups, criterion=criterion).isnan()


def test_sums_on_a_fixed_grid_add_over_batches():
    preds, _, groups, z = draw(400)
    criterion = DemographicParity(given=Kernel(0.4, grid=(-5, 5)))
    halves = [criterion.read(preds[s], None, groups[s], z[s, 0]) for s in (slice(150), slice(150, None))]
    merged = Cells(halves[0][1][0].cells.placement, census=sum(part.cells.census for _, (part,) in halves))
    outputs, (whole,) = criterion.read(preds, None, groups, z[:, 0])
    sums = merged.finish(sum(part.cells.accumulate(values) for values, (part,) in halves))
    torch.testing.assert_close(sums, whole.cells.sums(outputs))


@pytest.mark.parametrize("frequency", [0.3, 6])
def test_cross_validation_picks_the_least_leave_one_out_error(frequency):
    rng = np.random.default_rng(0)
    z, groups = rng.uniform(-2, 2, 400), rng.integers(2, size=400)
    preds = np.sin(frequency * z) + 0.4 * rng.normal(size=400)

    def error(bandwidth):
        heights = np.exp(-0.5 * ((z - z[:, None]) / bandwidth) ** 2) - np.eye(400)
        return np.mean((heights @ preds / heights.sum(1) - preds) ** 2)

    _, sample = DemographicParity().read_sample(preds, None, groups)
    chosen = Kernel("cv").lay_out(z, "z", sample, 1).bandwidth
    assert error(chosen) < 1.002 * min(error(oracles.rule_of_thumb(z) * 2 ** (step / 2)) for step in range(-4, 7))
    assert (chosen < oracles.rule_of_thumb(z) / 2) == (frequency == 6)
