"""Building, saving, extending and misusing criteria."""

import json
import pickle
from dataclasses import dataclass

import numpy as np
import oracles
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from sklearn.metrics import precision_score

from fairtorch_avg.criteria import (
    Buckets,
    DemographicParity,
    Discrete,
    DisparateMistreatment,
    DistributionParity,
    EqualizedOdds,
    EqualOpportunity,
    FalsePositiveParity,
    Kernel,
    Parity,
    PredictiveParity,
    Sufficiency,
)
from fairtorch_avg.criteria.config import from_config, to_config
from fairtorch_avg.metrics import FairnessGap
from fairtorch_avg.metrics.functional import fairness_gap, fairness_ratio

RNG = np.random.default_rng(0)
SCORES, TARGET, GROUPS = RNG.random(300), RNG.integers(2, size=300), RNG.integers(3, size=300)
DECISIONS = (SCORES + 0.3 * TARGET + 0.1 * GROUPS > 0.7).astype(int)


@dataclass(frozen=True, kw_only=True)
class ShortfallParity(Parity):
    margin: float = 0.0

    def statistic(self, preds, target):
        return (target - preds - self.margin).clamp(min=0)


@pytest.mark.parametrize(
    ("criterion", "name"),
    [
        (DemographicParity(), "demographic_parity"),
        (EqualizedOdds(task="binary"), "equalized_odds"),
        (EqualOpportunity(task="binary"), "true_positive_rate"),
        (FalsePositiveParity(task="binary"), "false_positive_rate"),
    ],
)
def test_decisions_agree_with_fairlearn(criterion, name):
    for ours, suffix in [(fairness_gap, "difference"), (fairness_ratio, "ratio")]:
        expected = getattr(fairlearn, f"{name}_{suffix}")(TARGET, DECISIONS, sensitive_features=GROUPS)
        assert float(ours(DECISIONS, TARGET, GROUPS, criterion=criterion)) == pytest.approx(expected)


def test_predictive_parity_is_a_difference_in_precision():
    precisions = [precision_score(TARGET[rows], DECISIONS[rows]) for rows in oracles.indicators(GROUPS).T]
    gap = fairness_gap(DECISIONS, TARGET, GROUPS, criterion=PredictiveParity())
    assert float(gap) == pytest.approx(np.ptp(precisions))


def test_sufficiency_of_scores_averages_over_knots():
    knots = [0.1, 0.5, 0.9]
    shares = np.stack([np.interp(SCORES, knots, hat) for hat in np.eye(3)], 1)
    table = oracles.compare_means(shares * (TARGET - SCORES)[:, None], oracles.indicators(GROUPS), denominator=shares)
    criterion, differences = Sufficiency(task="binary", knots=knots), np.abs(table.difference[0])
    gap = fairness_gap(SCORES, TARGET, GROUPS, criterion=criterion)
    assert float(gap) == pytest.approx(differences.max(0) @ shares.mean(0))
    assert float(criterion(SCORES, TARGET, GROUPS)) == pytest.approx((differences**2).mean(0) @ shares.mean(0))


def test_strata_of_one_group_are_left_out_unless_they_are_most_rows():
    criterion, preds = DemographicParity(given=Discrete()), [1, 1, 0, 1, 0, 0]
    assert fairness_gap(preds, None, [0, 0, 1, 1, 0, 1], list("aaaabc"), criterion=criterion) == 0.5
    assert fairness_gap(preds, None, [0, 0, 1, 1, 0, 1], list("xaabcd"), criterion=criterion).isnan()


def test_a_users_notion_is_a_loss_and_a_metric():
    notion = ShortfallParity(margin=0.1, unbiased=False)
    table = oracles.compare_means(np.maximum(TARGET - SCORES - 0.1, 0), oracles.indicators(GROUPS))
    assert float(notion(SCORES, TARGET, GROUPS)) == pytest.approx(table.penalty())
    assert float(FairnessGap(notion, num_groups=3)(SCORES, TARGET, GROUPS)) == pytest.approx(table.gap())


def test_a_statistic_that_drops_its_last_axis_is_refused():
    class Flat(Parity):
        def statistic(self, preds, target):
            return (preds - target).sum(-1)

    with pytest.raises(ValueError, match=r"Flat.statistic must return shape"):
        Flat()(SCORES, TARGET, GROUPS)


@pytest.mark.parametrize(
    "criterion",
    [
        DemographicParity(a=np.float64(1), given=[Discrete(["a", 2]), Buckets([0, 1.5]), Kernel(0.5, False, (0, 1))]),
        EqualizedOdds(task="regression", target_strata=Buckets(np.int64(4)), grouping="separate"),
        EqualOpportunity(label=0) + 0.5 * DisparateMistreatment(a=1, given=Kernel("cv")),
        Sufficiency(knots=np.linspace(0, 1, 3)),
        DistributionParity("mmd", of="residuals", given_target=True, bandwidth=0.3),
        ShortfallParity(margin=0.2),
    ],
)
def test_round_trips(criterion):
    assert from_config(json.loads(json.dumps(to_config(criterion)))) == criterion
    assert pickle.loads(pickle.dumps(criterion)) == criterion


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DemographicParity(a=0), "`a` must be"),
        (lambda: DemographicParity(grouping="both"), "`grouping` must be"),
        (lambda: DemographicParity(given="age"), "`given` must be"),
        (lambda: -1 * DemographicParity(), "factor"),
        (lambda: PredictiveParity(task="regression"), "not defined for task='regression'"),
        (lambda: Sufficiency(task="regression"), "needs `knots`"),
        (lambda: EqualizedOdds(target_strata=10), "`target_strata` must be"),
        (lambda: EqualOpportunity(label=-1), "`label` must be"),
        (lambda: EqualOpportunity(label=0.5), "`label` must be"),
        (lambda: Buckets([1, 0]), "increasing"),
        (lambda: Kernel(0), "`bandwidth` must be"),
        (lambda: from_config({"type": "Unheard"}), "'Unheard' is not defined"),
    ],
)
def test_nonsense_is_refused_when_built(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("criterion", "changes", "message"),
    [
        (EqualizedOdds(), {}, "needs `task`"),
        (EqualizedOdds(task="binary") + DemographicParity(task="regression"), {}, "different tasks"),
        (EqualizedOdds(task="binary"), {"target": None}, "`target` is None"),
        (EqualOpportunity(task="binary", label=2), {}, "`label` must be"),
        (PredictiveParity(), {"target": 2 * TARGET}, "labels 0 to 1"),
        (DisparateMistreatment(), {"preds": np.eye(2)[DECISIONS], "target": GROUPS}, "labels 0 to 1"),
        (DemographicParity(task="multiclass"), {}, "one_hot"),
        (DemographicParity(), {"preds": np.append(SCORES[1:], np.nan)}, "`preds` has NaN"),
        (DemographicParity(), {"groups": GROUPS[1:]}, "`groups` has 299 rows"),
        (DemographicParity(), {"groups": np.stack([GROUPS, TARGET], 1)}, "grouping="),
        (DemographicParity(), {"covariates": SCORES}, "does not condition"),
        (DemographicParity(given=Buckets()), {}, "Pass `covariates`"),
        (DemographicParity(given=Discrete([0, 1])), {"covariates": GROUPS}, "does not list"),
        (DemographicParity(given=Kernel(0.1, grid=(0, 0.5))), {"covariates": SCORES}, "Widen the grid"),
        (DemographicParity(), {"sample_weight": SCORES - 0.5}, "`sample_weight` is negative"),
        (DemographicParity(), {"preds": pd.Series(SCORES), "groups": pd.Series(GROUPS)[::-1]}, "different orders"),
    ],
)
def test_bad_input_is_named(criterion, changes, message):
    with pytest.raises(ValueError, match=message):
        criterion(**{"preds": SCORES, "target": TARGET, "groups": GROUPS} | changes)


@pytest.mark.parametrize(
    ("criterion", "groups", "strata", "message"),
    [
        (DemographicParity(), 20_000, None, "20000 distinct values; the limit is 200"),
        (DemographicParity(given=Discrete()), 2, 20_000, "20000 distinct values; the limit is 10000"),
        (DemographicParity(given=Discrete()), 200, 2000, "over the limit of 20,000,000"),
        (DemographicParity(given=Kernel(1e-3, grid=(0, 1e9))), 2, 2000, "wider bandwidth"),
        (DistributionParity("mmd", bandwidth=1e-3), 100, None, "wider `bandwidth`"),
    ],
)
def test_limits_are_refused_before_any_large_table_is_made(criterion, groups, strata, message):
    ids = np.arange(20_000)
    with pytest.raises(ValueError, match=message):
        criterion(ids, None, ids % groups, None if strata is None else ids % strata)
