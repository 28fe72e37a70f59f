"""Bad input and senseless combinations are refused with the argument, the cause and the remedy."""

import numpy as np
import pandas as pd
import pytest
from worlds import world

import fairtorch_avg as fa
from fairtorch_avg import DemographicParity, EqualizedOdds, fit_front

DATA = world(rows=400)
GOOD = {
    "preds": DATA.preds,
    "target": DATA.target,
    "groups": DATA.groups,
    "criterion": DemographicParity(),
    "task": "binary",
    "output": "decision",
}


def spoiled(values, value, kind=float):
    values = values.astype(kind)
    values[3] = value
    return values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"preds": spoiled(DATA.preds, np.nan)}, r"`preds` has NaN.*position 3.*Drop"),
        ({"preds": spoiled(DATA.preds, np.inf)}, r"`preds` has NaN.*infinite"),
        ({"preds": spoiled(DATA.preds, np.nan), "from_logits": True}, r"`preds` has NaN"),
        ({"preds": DATA.preds * 6 - 3}, r"`preds` must be probabilities.*from_logits=True"),
        ({"preds": DATA.preds[..., None] * np.ones(3)}, r"`preds`.*task='binary'.*num_classes"),
        ({"preds": DATA.preds[..., None] * np.ones(2)}, r"do not sum to one"),
        ({"preds": DATA.preds.T}, r"`target` has 400 rows but `preds` has 4"),
        ({"preds": DATA.preds[:, :0]}, r"`preds` has 0 backbones"),
        ({"preds": DATA.preds[:0], "target": [], "groups": []}, r"no rows"),
        ({"target": None}, r"`target` is None"),
        ({"target": DATA.target[:-1]}, r"`target` has 399 rows.*one entry per row"),
        ({"target": spoiled(DATA.target, np.nan)}, r"`target` has NaN"),
        ({"target": DATA.target * 2}, r"`target`.*got 0, 2.*target == 2"),
        ({"target": np.array(["bad", "good"])[DATA.target]}, r"`target`.*'good'.*Encode"),
        ({"target": np.eye(2)[DATA.target]}, r"`target` must have shape"),
        ({"groups": np.zeros(400, int)}, r"`groups` has only the group 0.*two or more"),
        ({"groups": np.arange(400)}, r"`groups` has 400 distinct values.*id"),
        ({"groups": np.eye(2)[DATA.groups]}, r"`groups` has 2 columns.*grouping"),
        ({"groups": spoiled(DATA.groups, np.nan)}, r"`groups` is missing in 1 of 400 rows \(first at position 3\)"),
        ({"groups": spoiled(DATA.groups, None, object).tolist()}, r"`groups` is missing in 1 .*missing_groups"),
        ({"groups": pd.Series(spoiled(DATA.groups, pd.NA, object), dtype="string")}, r"`groups` is missing in 1 "),
        ({"groups": pd.Series(DATA.groups)[::-1], "target": pd.Series(DATA.target)}, r"different orders"),
        ({"target": DATA.target * DATA.groups, "criterion": EqualizedOdds()}, r"'0, target=1' \(0 rows\)"),
        ({"sample_weight": spoiled(np.ones(400), -1)}, r"`sample_weight` is negative"),
        ({"sample_weight": DATA.groups}, r"'0' \(0 rows\)"),
        ({"correctors": DATA.corrector * 5}, r"`correctors` must be probabilities"),
        ({"correctors": DATA.corrector[1:]}, r"`correctors` has 399 rows"),
        ({"covariates": DATA.covariate}, r"`covariates` were passed.*given"),
        ({"criterion": DemographicParity(given=fa.Kernel())}, r"`covariates` has 0 column"),
        (
            {"criterion": DemographicParity(given=fa.Discrete()), "covariates": DATA.covariate},
            r"100% of the rows.*Buckets",
        ),
        ({"criterion": DemographicParity}, r"`criterion` must be a criterion"),
        ({"criterion": fa.DisparateMistreatment(), "group_aware": True}, r"DisparateMistreatment with group_aware"),
        ({"criterion": fa.DistributionParity()}, r"DistributionParity.*decision"),
        (
            {"criterion": fa.FalsePositiveParity(), "task": "regression", "output": None},
            r"FalsePositiveParity is not defined",
        ),
        ({"criterion": EqualizedOdds(task="regression")}, r"task='regression' but the head"),
        ({"output": None}, r"`output` is required"),
        ({"task": "multiclass"}, r"`num_classes`"),
        ({"lambdas": [1]}, r"`lambdas` does not apply"),
        ({"lambdas": [-1], "output": "score"}, r"`lambdas` must be"),
        ({"loss": "log", "output": "score"}, r'needs output="probability"'),
        ({"sigma": 0.1}, r"belong to solver"),
        ({"solver": "smoothed", "output": "score"}, r"binary decisions"),
        ({"solver": "gradient", "output": "score"}, r"FairAveragingModule"),
        ({"threshold": 0.3, "positive_rate": 0.3}, r"Pass one of them"),
        ({"threshold": 0.3, "output": "score"}, r'output="decision"'),
        ({"favorable_label": 2}, r"`favorable_label` must be one of 0, 1"),
        ({"max_gap": 0.1}, r"`max_gap`.*front\.select"),
    ],
)
def test_fit_front_refuses(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_front(**GOOD | change)


@pytest.mark.parametrize(
    ("change", "goal", "message"),
    [
        ({}, {}, "needs a goal"),
        ({}, {"max_gap": 0.1, "max_error": 0.3}, "one goal"),
        ({}, {"max_gap": -1}, "`max_gap` must be"),
        ({}, {"max_gap": float("nan")}, "`max_gap` must be"),
        ({}, {"min_ratio": 80}, "`min_ratio` must be"),
        ({}, {"lam": 1}, "`lam` does not apply"),
        ({}, {"min_ratio": 0.8}, "favorable_label"),
        ({"output": "score", "favorable_label": 1}, {"min_ratio": 0.8}, "cannot be negative"),
        ({"task": "regression", "output": None, "target": DATA.covariate}, {"min_ratio": 0.8}, "negative values"),
    ],
)
def test_select_refuses(change, goal, message):
    front = fit_front(**GOOD | change)
    with pytest.raises(ValueError, match=message):
        front.select(**goal)
