"""Ordinary inputs that could give a wrong answer without a word."""

import pickle

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score, precision_score
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy, BinaryPrecision

from fairtorch_avg import (
    DemographicParity,
    EqualizedOdds,
    FairAveragingHead,
    FairAveragingModule,
    audit,
    fit_front,
    train_corrector,
)
from fairtorch_avg.criteria import Buckets, Discrete, EqualOpportunity, Sufficiency
from fairtorch_avg.metrics import FairnessGap

pytestmark = pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")

MODELS = ["p", "q"]
SCORES = {"task": "binary", "output": "score"}
DECISIONS = {"output": "decision", "group_aware": True}


def people(seed, rows=1200):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "sex": random.choice(["f", "m"], rows),
            "race": random.choice(["a", "b", "c"], rows),
            **{name: random.integers(2, size=rows) for name in ("old", "veteran", "urban")},
            "region": random.integers(6, size=rows),
            "income": random.integers(9, size=rows),
        }
    )
    signal = 2 * random.normal(size=rows) + (frame.sex == "m") + frame.old - 1
    frame["y"] = (random.random(rows) < 1 / (1 + np.exp(-signal))).astype(int)
    for name in MODELS:
        frame[name] = 1 / (1 + np.exp(-signal - random.normal(size=rows)))
    frame["proxy"] = (0.25 + 0.5 * (frame.sex == "m") + 0.2 * random.normal(size=rows)).clip(0, 1)
    frame["noise"] = random.random(rows)
    return frame


FIT, FRESH = people(0), people(1)


def fitted(groups, criterion, **options):
    return fit_front(FIT[MODELS], FIT.y, groups, criterion, **SCORES | options)


@pytest.mark.parametrize("group_aware", [False, True])
@pytest.mark.parametrize(
    ("grouping", "columns"),
    [("separate", ["sex", "race"]), ("intersect", ["old", "sex"]), ("membership", ["veteran", "old"])],
)
def test_group_columns_are_matched_by_name_or_else_by_position(grouping, columns, group_aware):
    front = fitted(FIT[columns], DemographicParity(grouping=grouping), group_aware=group_aware)
    front = pickle.loads(pickle.dumps(front))
    head = front.select(max_gap=0.1)
    expected = front.evaluate(FRESH[MODELS], FRESH.y, FRESH[columns]).to_frame()
    report = audit(head, FRESH[MODELS], FRESH.y, FRESH[columns]).to_frame()
    assert expected.gap.notna().all()
    for groups in (FRESH[columns[::-1]], FRESH[columns].to_numpy()):
        pd.testing.assert_frame_equal(front.evaluate(FRESH[MODELS], FRESH.y, groups).to_frame(), expected)
        pd.testing.assert_frame_equal(audit(head, FRESH[MODELS], FRESH.y, groups).to_frame(), report)
    decided_here = audit(head, FRESH[MODELS], FRESH.y, FRESH[columns[::-1]], small_groups="error")
    pd.testing.assert_frame_equal(decided_here.to_frame(), report)


def test_other_group_columns_with_the_same_labels_certify_nothing():
    front = fitted(FIT[["old", "veteran"]], DemographicParity(grouping="separate"))
    others = FRESH[MODELS], FRESH.y, FRESH[["urban", "veteran"]]
    with pytest.raises(ValueError, match="columns 'urban', 'veteran', but the head was fitted on 'old', 'veteran'"):
        front.certify(*others, max_gap=0.1)
    head = front.select(max_gap=0.1)
    with pytest.raises(ValueError, match="fitted on 'old', 'veteran'"):
        audit(head, *others)
    asked_for = audit(head, *others, criterion=DemographicParity(grouping="separate"), max_gap=0.1)
    assert asked_for.to_frame().group[0] == "urban=0"


def test_covariates_are_matched_by_name():
    columns = ["region", "income"]
    front = fitted(FIT.sex, DemographicParity(given=[Discrete(), Buckets(3)]), covariates=FIT[columns])
    given, swapped = (
        front.evaluate(FRESH[MODELS], FRESH.y, FRESH.sex, covariates=FRESH[order]).points["gap"]
        for order in (columns, columns[::-1])
    )
    np.testing.assert_array_equal(given, swapped)


def test_correctors_are_matched_by_name(tmp_path):
    columns = ["proxy", "noise"]
    front = fitted(FIT.sex, DemographicParity(), correctors=FIT[columns])
    front.select(max_gap=0.02).save(tmp_path / "head.json")
    head = FairAveragingHead.load(tmp_path / "head.json")
    expected = head(FRESH[MODELS], correctors=FRESH[columns].to_numpy())
    torch.testing.assert_close(head(FRESH[MODELS], correctors=FRESH[columns[::-1]]), expected)
    given, swapped = (
        front.evaluate(FRESH[MODELS], FRESH.y, FRESH.sex, correctors=FRESH[order]).points["gap"]
        for order in (columns, columns[::-1])
    )
    np.testing.assert_array_equal(given, swapped)
    with pytest.raises(ValueError, match="`correctors` has the columns 'proxy', 'p'"):
        head(FRESH[MODELS], correctors=FRESH[["proxy", "p"]])


def test_shuffled_series_inside_a_dict_or_list_are_refused():
    shuffled, criterion = FIT.sample(frac=1, random_state=0), DemographicParity()
    head = fitted(FIT.sex, criterion).select(max_gap=0.1)
    for call in (
        lambda: fit_front({"p": shuffled.p, "q": shuffled.q}, FIT.y, FIT.sex, criterion, **SCORES),
        lambda: fit_front([FIT.p.to_numpy(), shuffled.q], FIT.y, FIT.sex, criterion, **SCORES),
        lambda: fitted({"sex": shuffled.sex}, criterion),
        lambda: criterion(FIT.p, None, {"sex": shuffled.sex}),
        lambda: audit(head, FIT[MODELS], FIT.y, FIT.sex, baseline=shuffled.p),
        lambda: train_corrector(FIT[MODELS], shuffled.sex),
        lambda: head({"p": FIT.p, "q": shuffled.q}),
    ):
        with pytest.raises(ValueError, match="same pandas index in different orders"):
            call()


def test_groups_that_read_the_same_are_refused():
    with pytest.raises(ValueError, match="labels 1 and '1'"):
        fitted([1 if old else "1" for old in FIT.old], DemographicParity())
    with pytest.raises(ValueError, match="labels 0 and '0', here or in the fit"):
        fitted(FIT.old, DemographicParity()).evaluate(FRESH[MODELS], FRESH.y, FRESH.old.astype(str))


@pytest.mark.parametrize("criterion", [DemographicParity(), EqualizedOdds()])
def test_tensors_from_inference_mode_can_be_fitted(criterion):
    def gap(mode):
        with torch.inference_mode(mode):
            preds, target, groups, weight = (
                torch.tensor(values[:300].to_numpy()) for values in (FIT[MODELS], FIT.y * 1.0, FIT.old, FIT.noise)
            )
            options = {"task": "binary", "output": "probability", "loss": "log", "lambdas": [0.1, 1]}
            front = fit_front(preds, target, groups, criterion, sample_weight=weight, **options)
            front.to_frame()
        return front.select(lam=0.5).summary().record["after"]["gap"]

    assert gap(True) == pytest.approx(gap(False))


def test_a_corrector_matches_the_columns_of_a_frame_by_name():
    columns = ["proxy", "noise"]
    corrector = train_corrector(FIT[columns][:100], FIT.sex[:100])
    torch.testing.assert_close(corrector(FRESH[columns[::-1]]), corrector(FRESH[columns]))
    head = FairAveragingHead([lambda frame: frame.proxy], correctors=[corrector], **SCORES)
    torch.testing.assert_close(head.predictions(FRESH[columns[::-1]]), head.predictions(FRESH[columns]))
    with pytest.raises(ValueError, match="differ in the columns 'noise', 'p'"):
        corrector(FRESH[["proxy", "p"]])


def test_a_backbone_that_cannot_hold_the_positive_rate_is_not_shown_as_deciding_nothing():
    preds, target = FIT[MODELS].assign(p=FIT.p.round()), FIT.y * (FIT.income > 6)
    options = {"task": "binary", "output": "decision", "positive_rate": 0.3}
    front = fit_front(preds, target, FIT.sex, DemographicParity(), **options)
    record = pickle.loads(pickle.dumps(front)).select(max_gap=0.5, allow_trivial=True).summary().record
    rates = (preds.q > preds.q.quantile(0.7)).groupby(FIT.sex).mean()
    assert record["baseline"] == "q"
    assert [group["rate_before"] for group in record["groups"]] == pytest.approx(rates.tolist())
    assert front.backbones["error"][0] == pytest.approx((preds.p != target).mean())


def test_scikit_learn_metrics_get_their_arguments_in_their_own_order():
    front = fitted(FIT.sex, DemographicParity(), **DECISIONS)
    frame = front.to_frame({"theirs": precision_score, "ours": BinaryPrecision(), "accuracy": accuracy_score})
    np.testing.assert_allclose(frame.theirs, frame.ours, atol=1e-6)
    np.testing.assert_allclose(frame.accuracy, 1 - frame.error)


def test_scores_outside_the_unit_interval_are_not_read_as_logits_by_metrics():
    preds = FIT[MODELS].assign(p=FIT.y * 0.5 + FIT.noise * 0.5)
    front = fit_front(preds, FIT.y, FIT.sex, DemographicParity(), lambdas=[10], **SCORES)
    scores = front.select(lam=10)(preds).numpy()
    assert scores.min() < 0
    assert front.to_frame([BinaryAccuracy()]).BinaryAccuracy[0] == pytest.approx(((scores > 0.5) == FIT.y).mean())


def test_metrics_see_every_separate_attribute():
    criterion = DemographicParity(grouping="separate")
    front = fitted(FIT[["race", "sex"]], criterion, lambdas=[1, 100])
    frame = front.to_frame({"metric": FairnessGap(criterion, num_groups=(3, 2))})
    np.testing.assert_allclose(frame.metric, frame.gap, atol=1e-6)


def test_naming_the_good_outcome_in_an_audit_keeps_the_fitted_criterion():
    head = fitted(FIT.sex, EqualOpportunity(), **DECISIONS).select(max_gap=0.1)
    plain, named = (audit(head, FRESH[MODELS], FRESH.y, FRESH.sex, favorable_label=label) for label in (None, 0))
    assert named.facts["value"] == plain.facts["value"]


def test_sufficiency_shows_no_ratio():
    options = {"task": "binary", "output": "probability", "constants": False, "lambdas": [1]}
    assert fit_front(FIT[MODELS] / 2, FIT.y, FIT.sex, Sufficiency(), **options).to_frame().ratio.isna().all()


@pytest.mark.parametrize("options", [{}, {"small_groups": "error"}])
def test_a_new_group_does_not_hide_that_a_fitted_one_is_absent(options):
    head = fitted(FIT.race, DemographicParity(), output="decision", favorable_label=1).select(max_gap=0.3)
    result = audit(head, FRESH[MODELS], FRESH.y, FRESH.race.replace("a", "z"), **options)
    assert result.verdict == "inconclusive"
    assert "no rows for 'a'" in result.facts["reason"]
    assert "no rows for 'a'" in result.facts["four_fifths"]["reason"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("keep_rows", [True, False])
def test_a_validation_loader_may_order_its_columns_otherwise(keep_rows):
    def loader(frame, step):
        def table(*names):
            return {name: torch.tensor(frame[name].to_numpy()) for name in names[::step]}

        inputs, target = (torch.tensor(frame[name].to_numpy()) for name in (MODELS, "y"))
        return DataLoader([(inputs, target, table("old", "urban"), table("region", "income"))], batch_size=None)

    def gap(step):
        head = FairAveragingHead([lambda x: x[:, 0], lambda x: x[:, 1]], **SCORES)
        criterion = DemographicParity(grouping="separate", given=[Buckets([1]), Buckets([4])])
        trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
        module = FairAveragingModule(head, criterion, lam=1, keep_rows=keep_rows)
        trainer.fit(module, loader(FIT, 1), loader(FRESH, step))
        return float(trainer.callback_metrics["validation/gap"])

    assert gap(-1) == gap(1)


@pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
@pytest.mark.parametrize(("offset", "dtype"), [(100, torch.float32), (1e6, torch.float64)])
def test_float32_backbones_far_from_zero_meet_the_goal_on_the_returned_outputs(offset, dtype):
    rng = np.random.default_rng(0)
    groups = rng.integers(2, size=500)
    preds = (offset + groups + rng.normal(size=(3, 500))).T.astype(np.float32)
    front = fit_front(preds[:, :2], preds.mean(1), groups, DemographicParity(), task="regression", group_aware=True)
    outputs = front.select(max_gap=0.05)(preds[:, :2], groups)
    assert outputs.dtype == dtype
    assert abs(outputs.double()[groups == 0].mean() - outputs.double()[groups == 1].mean()) <= 0.05 + 1e-6
