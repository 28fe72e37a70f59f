"""Confidence intervals on a front, against SciPy and against known truth."""

import pickle

import numpy as np
import pytest
from scipy import stats

from benchmarks.certification import SCENARIOS, draw, population
from fairtorch_avg import (
    DemographicParity,
    Discrete,
    DistributionParity,
    EqualizedOdds,
    FairnessWarning,
    Parity,
    PredictiveParity,
    fit_front,
)

DECIDE = {"task": "binary", "output": "decision"}


class ErrorsPerHit(Parity):
    """A quotient of sums that is no mean over rows."""

    def statistic(self, preds, target):
        return preds * (1 - target), preds * target


def rows(size, seed, count=2, scenario=0):
    return draw(population(SCENARIOS[scenario], count), size, np.random.default_rng(seed))


def identity(criterion=None, **options):
    """A front of one head, which returns its one backbone, so that a test can state the outputs."""
    preds, target, groups = rows(400, 0)
    covariates = {"covariates": np.arange(400) % 2} if criterion and criterion.given else {}
    options = (options or DECIDE) | {"constants": False} | covariates
    return fit_front(preds[:, :1], target, groups, criterion or DemographicParity(), **options)


def measured(front, outputs, target, groups, confidence=0.95, **columns):
    fresh = front.evaluate(np.asarray(outputs, float)[:, None], target, groups, **columns)
    return fresh.to_frame(confidence=confidence).iloc[0]


def exact(successes, size, confidence=0.95):
    return tuple(stats.binomtest(int(successes), int(size)).proportion_ci(confidence, "exact"))


def ends(line, name, cell=""):
    return line[f"{name}_low{cell}"], line[f"{name}_high{cell}"]


def test_rates_and_errors_of_decisions_have_clopper_pearson_intervals():
    front = fit_front(*rows(2000, 0), EqualizedOdds(), group_aware=True, **DECIDE)
    head, (preds, target, groups) = front.select(fairness_weight=0), rows(700, 1)
    line = front.evaluate(preds, target, groups).to_frame(confidence=0.9).iloc[-1]
    decisions = head(preds, groups).numpy()
    assert ends(line, "error") == pytest.approx(exact((decisions != target).sum(), 700, 0.9))
    for group, label in np.ndindex(2, 2):
        inside, cell = decisions[(groups == group) & (target == label)], f"[{group}, target={label}]"
        assert ends(line, "rate", cell) == pytest.approx(exact(inside.sum(), len(inside), 0.9))
        assert ends(line, "error", cell) == pytest.approx(exact((inside != label).sum(), len(inside), 0.9))


def test_precision_counts_only_the_positive_decisions():
    preds, target, groups = rows(500, 1)
    line = measured(identity(PredictiveParity()), preds[:, 0], target, groups)
    hits = target[(preds[:, 0] > 0.5) & (groups == 1)]
    assert ends(line, "rate", "[1]") == pytest.approx(exact(hits.sum(), len(hits)))


@pytest.mark.parametrize("options", [DECIDE, {"task": "binary", "output": "probability"}, {"task": "regression"}])
def test_a_group_of_one_row_has_a_wide_interval(options):
    line = measured(identity(**options), [0, 1] * 5, [0, 1, 1, 0, 0] * 2, [0] * 9 + [1])
    assert ends(line, "rate", "[1]") == pytest.approx((0.025, 1))
    assert line["gap_low"] == 0
    assert line["gap_high"] > 0.8


def test_small_counts_add_two_exact_limits():
    line = measured(identity(), [0] * 30 + [1] * 2 + [0] * 198, [0, 1] * 115, [0] * 30 + [1] * 200)
    assert line["gap_high"] == pytest.approx(exact(0, 30, 0.975)[1] - exact(2, 200, 0.975)[0])
    assert line["ratio_low"] == 0


@pytest.mark.parametrize("shift", [0, 1e9])
def test_many_rows_give_welchs_interval_and_the_delta_method(shift):
    groups = np.arange(40_000) % 2
    outputs = np.random.default_rng(0).normal(5 + groups, 1 + groups)
    line = measured(identity(task="regression"), outputs + shift, outputs + shift, groups)
    low, high = outputs[::2], outputs[1::2]
    assert ends(line, "gap") == pytest.approx(
        stats.ttest_ind(high, low, equal_var=False).confidence_interval(), abs=1e-3
    )
    spread = 1.96 * np.hypot(*(stats.sem(side) / (side.mean() + shift) for side in (low, high)))
    ratio = (low.mean() + shift) / (high.mean() + shift)
    assert ends(line, "ratio") == pytest.approx(ratio * np.exp([-spread, spread]), abs=2e-4)


def test_weights_count_kishs_size_even_when_whole():
    outputs, groups = [0, 0, 1, 1] * 20, [0] * 40 + [1] * 40
    plain = measured(identity(), outputs, outputs, groups)
    repeated = measured(identity(), outputs, outputs, groups, sample_weight=[7] * 80)
    assert ends(repeated, "gap") == pytest.approx(ends(plain, "gap"))
    # Half weigh 1 and half 3, so 40 rows count as 80 ** 2 / 200 = 32.
    uneven = measured(identity(), outputs, outputs, groups, sample_weight=[1, 3] * 40)
    assert ends(uneven, "rate", "[0]") == pytest.approx(exact(16, 32))


def test_heavy_rows_that_carry_the_positives_widen_the_interval():
    outputs, groups = np.arange(40_000) % 20 == 0, np.arange(40_000) // 20_000
    weight = np.where(outputs, 4.0, 1.0)
    low, high = ends(measured(identity(), outputs, outputs, groups, sample_weight=weight), "rate", "[0]")
    rates = [4 * count / (4 * count + 20_000 - count) for count in stats.binom.interval(0.95, 20_000, 0.05)]
    assert (low, high) == pytest.approx(rates, abs=1e-3)


@pytest.mark.parametrize("rates", [[[0.3, 0.3], [0.6, 0.6]], [[0.1, 0.5], [0.7, 0.6]]])
def test_conditional_intervals_cover_the_true_gap(rates):
    front, rates = identity(DemographicParity(given=Discrete())), np.array(rates)
    truth, random, found = np.ptp(rates, axis=1).mean(), np.random.default_rng(0), []
    for _ in range(60):
        strata, groups = random.integers(2, size=(2, 1000))
        outputs = random.random(1000) < rates[strata, groups]
        found.append(ends(measured(front, outputs, outputs, groups, covariates=strata), "gap"))
    low, high = np.array(found).T
    assert np.mean((low <= truth) & (truth <= high)) >= 0.93
    assert np.mean(high - low) < 0.18


def test_what_has_no_valid_interval_is_nan():
    preds, target, groups = rows(300, 1)
    assert np.isnan(ends(measured(identity(), preds[:, 0], target, 0 * groups), "gap")).all()
    line = measured(identity(DistributionParity(), task="regression"), preds[:, 0], target, groups)
    assert np.isnan(ends(line, "gap")).all()
    assert line["rate_low[0]"] < preds[groups == 0, 0].mean() < line["rate_high[0]"]
    line = measured(identity(task="regression"), preds[:, 0] - 0.5, target, groups)
    assert np.isnan(ends(line, "ratio")).all()
    line = measured(identity(PredictiveParity(), task="binary", output="probability"), preds[:, 0], target, groups)
    assert line["gap_low"] <= line["gap"] < line["gap_high"]
    line = measured(identity(ErrorsPerHit()), preds[:, 0], target, groups)
    assert np.isnan(ends(line, "gap")).all()


def test_intervals_on_the_fitted_rows_say_that_they_are_optimistic():
    front = fit_front(*rows(1000, 0), DemographicParity(), **DECIDE)
    with pytest.warns(FairnessWarning, match="optimistic"):
        front.to_frame(confidence=0.95)
    bands = front.plot(front.evaluate(*rows(500, 1))).axes[0].get_legend_handles_labels()[1]
    assert {"95% intervals, optimistic: fitted on these rows", "95% intervals"} <= set(bands)
    with pytest.raises(ValueError, match="`confidence`"):
        front.to_frame(confidence=95)


def test_a_group_outside_the_goal_is_shown_with_its_interval_also_after_saving():
    preds, target, groups = rows(1000, 0)
    groups[:9] = 2
    front = fit_front(preds, target, groups, DemographicParity(), small_groups="report", **DECIDE)
    for source in (front, pickle.loads(pickle.dumps(front))):
        head = source.select(fairness_weight=0)
        *covered, small = head.summary().record["groups"]
        assert small["interval"] == pytest.approx(exact(head(preds[:9]).sum(), 9))
        assert not any("interval" in group for group in covered)
