"""The metrics' values, as functions and as classes."""

import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from test_criteria import GROUPINGS, NOTIONS, arguments, build, draw

from fairtorch_avg.criteria import (
    Buckets,
    DemographicParity,
    Discrete,
    EqualizedOdds,
    Kernel,
    PredictiveParity,
    Sufficiency,
)
from fairtorch_avg.metrics import (
    DisparateImpact,
    DisparateMistreatmentRate,
    DistributionGap,
    FairnessGap,
    FairnessRatio,
    MeanLpFairness,
    functional,
)

FUNCTIONS = {
    DisparateImpact: functional.disparate_impact,
    DisparateMistreatmentRate: functional.disparate_mistreatment_rate,
    MeanLpFairness: functional.mean_lp_fairness,
    FairnessGap: functional.fairness_gap,
    FairnessRatio: functional.fairness_ratio,
    DistributionGap: functional.distribution_gap,
}
DP, EO = DemographicParity(), EqualizedOdds(task="binary")


def as_function(kind, *rows, num_classes=None, **options):
    return float(FUNCTIONS[kind](*rows, **options))


def as_class(kind, *rows, **options):
    """Fed in uneven batches, one of them empty, by `update` and by calling."""
    metric, size = kind(**options), len(rows[0])
    for step, batch in enumerate([slice(0, size // 2), slice(0, 0), slice(size // 2, size - 1), slice(size - 1, None)]):
        (metric if step % 2 else metric.update)(*(None if column is None else column[batch] for column in rows))
    return float(metric.compute())


both_forms = pytest.mark.parametrize("measure", [as_function, as_class])


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize(("name", "task"), NOTIONS)
def test_batches_give_the_value_of_all_rows(name, task, grouping):
    turn = NOTIONS.index((name, task)) + GROUPINGS.index(grouping)
    given = "buckets" if turn % 5 == 0 else "none"
    criterion = build(name, task, given, grouping)
    rows = (*arguments(task, given, grouping), draw(task).weight if turn % 2 else None)
    declared = {
        "num_groups": 3 if grouping in (None, "membership") else (2, 2),
        "num_classes": 3 if task == "multiclass" else None,
    }
    for kind in [FairnessGap, FairnessRatio] if criterion.has_ratio else [FairnessGap]:
        expected = as_function(kind, *rows, criterion=criterion)
        assert as_class(kind, *rows, criterion=criterion, **declared) == pytest.approx(expected, rel=1e-10)


@both_forms
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (FairnessGap, {"criterion": DemographicParity() + Sufficiency(task="binary", knots=[0, 0.5, 1]) + EO}),
        (DistributionGap, {"distance": "kl", "bins": 3, "given_target": True, "task": "binary"}),
    ],
)
def test_declaring_the_groups_changes_nothing(measure, kind, options):
    rows = arguments("binary")
    assert measure(kind, *rows, num_groups=3, **options) == pytest.approx(as_function(kind, *rows, **options))


@both_forms
@pytest.mark.parametrize("at_a_point", [False, True])
@pytest.mark.parametrize("given", ["none", "discrete", "buckets", "kernel"])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_the_papers_metrics_match_its_formulas(task, given, at_a_point, measure):
    data = draw(task)
    kept = data.three != 1  # with a pair, only its rows count
    preds, target, level, z = (column[kept] for column in (data.preds, data.target, data.level, data.z))
    membership = data.three[kept, None] == [2, 0]
    conditioning, covariates, point, strata, weight = {
        "none": (None, None, None, None, None),
        "discrete": (Discrete(), data.level, 1, oracles.discrete(level), 1.0 * (level == 1)),
        "buckets": (Buckets([0.2]), data.z, 0.2, oracles.discrete(z > 0.2), 1.0 * (z <= 0.2)),
        "kernel": (Kernel(0.6, False), data.z, 0.3, oracles.kernel(z, 0.6, False), np.exp(-((z - 0.3) ** 2) / 0.72)),
    }[given]
    strata, weight = (None, weight) if at_a_point else (strata, None)
    rows = data.preds, data.target, data.three, covariates
    options = {
        "task": task,
        "given": conditioning,
        "at": point if at_a_point else None,
        "pair": (2, 0),
        "num_groups": 3,
    }
    impact, errors = (
        oracles.compare_means(v, membership, strata, weight) for v in (preds**2, abs(preds - target) ** 3)
    )
    odds = oracles.compare("EqualizedOdds", preds, target, membership, strata, weight, task=task)
    tolerance = 1e-4 if given == "kernel" else 1e-10
    assert measure(DisparateImpact, *rows, alpha=2, **options) == pytest.approx(impact.mean_quotient(), tolerance)
    found = measure(DisparateMistreatmentRate, *rows, gamma=3, **options)
    assert found == pytest.approx(errors.mean_quotient(), tolerance)
    assert 1 - measure(MeanLpFairness, *rows, beta=1.5, **options) == pytest.approx(odds.penalty(1.5), 1e-3)


@both_forms
@pytest.mark.parametrize(("given", "point"), [(Kernel(0.2), 5), (Discrete(), 7), (Buckets([3]), 4)])
def test_a_point_without_rows_has_no_value(measure, given, point):
    data = draw("binary")
    assert np.isnan(measure(DisparateImpact, data.preds, None, data.flags[:, 0], data.level, given=given, at=point))


@both_forms
@pytest.mark.parametrize(
    ("kind", "options", "preds", "target", "groups", "expected"),
    [
        (DisparateImpact, {}, [1, 1, 1, 0], None, [0, 0, 1, 1], 2),
        (DisparateImpact, {}, [0.2, 0.3, 0.7, 1.01], None, [0, 0, 1, 1], 0.25 / 0.855),
        (DisparateImpact, {"task": "regression"}, [-2, 4], None, [False, True], 0.5),
        (DisparateImpact, {}, [1, 0], None, [0, 1], np.inf),
        (DisparateImpact, {}, [0, 0], None, [0, 1], np.nan),
        (DisparateImpact, {}, [1, 0], None, [1, 1], np.nan),
        (DisparateMistreatmentRate, {}, [1, 0], [1, 0], [0, 1], np.nan),
        (MeanLpFairness, {"task": "binary"}, [1, 0, 0], [1, 0, 0], [0, 0, 1], np.nan),
        (FairnessGap, {"criterion": DP}, [0.1, 0.2, 10.1, 10.2], None, [0, 0, 1, 1], 10),
        (FairnessGap, {"criterion": DP}, [1, 0], None, [0, 0], np.nan),
        (FairnessGap, {"criterion": DP, "num_groups": 3}, [1, 1], None, [0, 1], np.nan),
        (FairnessGap, {"criterion": EO}, [1, 0, 0], [True, False, False], [0, 0, 1], np.nan),
        (FairnessGap, {"criterion": EO}, [0.8, 0.1, 0.6, 0.3], [True, False, True, False], [0, 0, 1, 1], 0.2),
        (FairnessGap, {"criterion": PredictiveParity()}, [1, 0], [1, 1], [0, 1], np.nan),
        (FairnessRatio, {"criterion": DP}, [0.1, 0.4], None, [0, 1], 0.25),
        (FairnessRatio, {"criterion": DP, "favorable_label": 0}, [0.1, 0.4], None, [0, 1], 0.6 / 0.9),
        (FairnessRatio, {"criterion": DP}, [0, 0], None, [0, 1], np.nan),
        (FairnessRatio, {"criterion": DP}, [-1, -1], None, [0, 1], np.nan),
        (DistributionGap, {"distance": "ks", "num_groups": 3}, [1, 1], None, [0, 1], np.nan),
    ],
)
def test_small_cases(measure, kind, options, preds, target, groups, expected):
    assert measure(kind, preds, target, groups, **options) == pytest.approx(expected, nan_ok=True)


@both_forms
def test_a_multiclass_ratio_reads_the_favorable_class(measure):
    rows = np.array([[0.2, 0.3, 0.5], [0.1, 0.5, 0.4]]), None, [0, 1]
    assert measure(FairnessRatio, *rows, criterion=DP, num_classes=3) == pytest.approx(0.5)
    assert measure(FairnessRatio, *rows, criterion=DP, num_classes=3, favorable_label=2) == pytest.approx(0.8)


@both_forms
@pytest.mark.parametrize(
    ("grouping", "rows", "expected"),
    [("separate", 4, 0), ("intersect", 4, 0.6), ("intersect", 3, 0.6), ("intersect", 2, np.nan)],
)
def test_two_attributes(measure, grouping, rows, expected):
    preds, groups = [0.8, 0.2, 0.2, 0.8][:rows], [[0, 0], [0, 1], [1, 0], [1, 1]][:rows]
    criterion = DemographicParity(grouping=grouping)
    found = measure(FairnessGap, preds, None, np.array(groups), criterion=criterion, num_groups=(2, 2))
    assert found == pytest.approx(expected, nan_ok=True)


@both_forms
@pytest.mark.parametrize("given", [None, Kernel()])
def test_integer_weights_repeat_rows(measure, given):
    data, counts = draw("binary"), np.arange(240) % 3
    rows = data.preds, data.target, data.flags[:, 0], data.z if given else None
    repeated = [None if column is None else column.repeat(counts) for column in rows]
    expected = as_function(MeanLpFairness, *repeated, task="binary", given=given)
    assert measure(MeanLpFairness, *rows, counts, task="binary", given=given) == pytest.approx(expected, rel=1e-9)


@both_forms
@pytest.mark.parametrize(
    "convert",
    [
        lambda values: torch.tensor(values).half(),
        lambda values: torch.tensor(values).float()[:, None].requires_grad_(),
        lambda values: np.broadcast_to(values, values.shape),
        lambda values: pd.Series(values).convert_dtypes(),
        lambda values: pd.Series(values, dtype="category"),
    ],
)
def test_containers_and_dtypes(measure, convert):
    rows = arguments("binary")[:3]
    expected = as_function(FairnessGap, *rows, criterion=EO)
    assert measure(FairnessGap, *map(convert, rows), criterion=EO, num_groups=3) == pytest.approx(expected, abs=1e-4)


@both_forms
@pytest.mark.parametrize("given", [None, Discrete()])
@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        (0, [0.1, np.nan, 1, 0], "`preds` ha. NaN"),
        (0, [0.1, np.inf, 1, 0], "`preds` ha. NaN"),
        (0, np.ones((4, 2)), "`preds` must have shape"),
        (1, [0, 2, 0, 2], "labels 0 to 1"),
        (1, [0, 0.5, 0, 1], "labels 0 to 1"),
        (1, ["good", "bad", "good", "bad"], "'good', 'bad'"),
        (1, None, "`target` is None"),
        (2, [0, 0, 1, 2], "`groups` has 1 value"),
        (2, [0, -1, 1, 0.5], "`groups` has 2 value"),
        (2, [0, None, 1, 1], "`groups` has 1 value"),
        (2, [0, 0, 1], "`groups` has . rows"),
        (2, np.ones((4, 2)), "`groups` has 2 column"),
        (4, [1, -1, 1, 1], "`sample_weight` .* negative"),
        (4, [1, np.nan, 1, 1], "`sample_weight` .* NaN"),
    ],
)
def test_bad_input_is_named(measure, given, column, values, message):
    rows = [[0.1, 0.9, 1, 0], [0, 1, 0, 1], [0, 0, 1, 1], [0] * 4 if given else None, None]
    rows[column] = values
    with pytest.raises(ValueError, match=message):
        measure(MeanLpFairness, *rows, task="binary", given=given, num_groups=2)


@both_forms
@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (DisparateImpact, {}, "logits of -2 and 2"),
        (DisparateImpact, {"task": "binary"}, "logits of -2 and 2"),
        (DisparateImpact, {"task": "multiclass"}, "`task` must be"),
        (DisparateImpact, {"alpha": 0}, "`alpha` must be"),
        (DisparateMistreatmentRate, {}, "`target` ha. NaN"),
        (DisparateImpact, {"task": "regression", "num_groups": 3}, "`pair=.first, second.`"),
        (DisparateImpact, {"task": "regression", "pair": (0, 2)}, "Name two of those"),
        (DisparateImpact, {"pair": (1, 1)}, "two different groups"),
        (DisparateImpact, {"at": 1}, "needs `given`"),
        (FairnessGap, {"criterion": DemographicParity}, "`criterion` must be"),
        (FairnessGap, {"criterion": EqualizedOdds()}, "needs `task`"),
        (FairnessGap, {"criterion": DP, "num_groups": 1}, "`num_groups` must be"),
        (FairnessGap, {"criterion": DP, "num_groups": (2, 2)}, "grouping="),
        (FairnessRatio, {"criterion": Sufficiency(task="binary")}, "has no ratio"),
        (FairnessRatio, {"criterion": DP, "favorable_label": 2}, "`favorable_label` must be"),
        (DistributionGap, {"distance": "tv", "bins": 1}, "`bins` must be"),
    ],
)
def test_bad_options_are_named(measure, kind, options, message):
    target = [0, np.nan] if kind is DisparateMistreatmentRate else None
    with pytest.raises((ValueError, TypeError), match=message):
        measure(kind, [-2, 2], target, [0, 1], **options)


def test_functions_take_any_labels():
    assert functional.disparate_impact([1, 1, 1, 0], None, list("aabb"), pair=("b", "a")) == 0.5
    assert functional.fairness_gap([1, 1, 1, 0], None, list("aabb"), criterion=DP) == 0.5
    with pytest.raises(ValueError, match="groups are 'a', 'b'"):
        functional.disparate_impact([1, 1, 1, 0], None, list("aabb"))


@pytest.mark.parametrize("container", [list, lambda v: np.array(v, dtype=object), pd.Series])
@pytest.mark.parametrize("missing", [np.nan, None, pd.NA])
def test_missing_groups_are_counted(missing, container):
    with pytest.raises(ValueError, match=r"1 of 3 rows \(first at position 2\)"):
        functional.fairness_gap([1, 0, 1], None, container(["a", "b", missing]), criterion=DP)
