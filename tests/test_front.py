"""What a front promises: real figures, goals met or refused, costs in sight, results that depend on the data alone."""

import copy
import pickle

import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from torchmetrics.classification import BinaryAccuracy
from worlds import world

import fairtorch_avg as fa
from fairtorch_avg import DemographicParity, EqualizedOdds, FairnessWarning, GoalNotReachable, ParetoFront, fit_front
from fairtorch_avg.metrics import DisparateImpact

quiet = pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
KINDS = [("regression", "score")] + [
    (t, o) for t in ("binary", "multiclass") for o in ("score", "probability", "decision")
]
NOTIONS = {
    "DemographicParity": KINDS,
    "EqualizedOdds": KINDS,
    "DisparateMistreatment": KINDS,
    "EqualOpportunity": KINDS[1:],
    "FalsePositiveParity": KINDS[1:4],
    "PredictiveParity": [KINDS[2], KINDS[3], KINDS[6]],
    "FalseOmissionParity": [KINDS[2], KINDS[3], KINDS[6]],
    "Sufficiency": [KINDS[3]],
}
CONDITIONINGS = {
    "none": (None, lambda z: None),
    "discrete": (fa.Discrete(), oracles.discrete),
    "buckets": (fa.Buckets(2), lambda z: oracles.buckets(z, 2)),
    "kernel": (fa.Kernel(1.0), lambda z: oracles.kernel(z, 1.0)),
}


def as_columns(outputs, data):
    decided = data.task == "multiclass" and outputs.ndim == 1
    return np.eye(data.preds.shape[2])[outputs] if decided else outputs.double().numpy()


@quiet
@pytest.mark.parametrize("conditioning", CONDITIONINGS)
@pytest.mark.parametrize(("name", "task", "output"), [(n, *kind) for n, kinds in NOTIONS.items() for kind in kinds])
def test_the_reported_figures_are_those_of_the_heads_real_output(name, task, output, conditioning):
    data = world(task, 400, backbones=2)
    given, strata = CONDITIONINGS[conditioning]
    covariate = data.covariate > 0 if conditioning == "discrete" else data.covariate
    criterion = getattr(fa, name)(given=given, **({"label": 1} if name == "EqualOpportunity" else {}))
    front = data.fit(
        criterion,
        output=output,
        covariates=None if given is None else covariate,
        correctors=data.corrector,
        min_group_size=10,
        lambdas=None if output == "decision" else [0.05],
    )
    head = front.select(fairness_weight=0.4)
    outputs = as_columns(head(data.preds, correctors=data.corrector), data)
    table = oracles.compare(name, outputs, data.target, oracles.indicators(data.groups), strata(covariate), task=task)
    truth = np.eye(3)[data.target] if task == "multiclass" else data.target
    error = ((outputs - truth) ** 2).sum() / 400 / (2 if (task, output) == ("multiclass", "decision") else 1)
    after = head.summary().record["after"]
    binned = conditioning == "kernel" or (name, task) == ("EqualizedOdds", "regression")
    assert after["gap"] == pytest.approx(table.gap(), rel=5e-3 if binned else 1e-9, abs=2e-4 if binned else 1e-12)
    assert after["error"] == pytest.approx(error, rel=1e-9)
    assert float(head.weights.sum()) == pytest.approx(1, abs=1e-12)
    if output == "probability":
        assert 0 <= outputs.min() <= outputs.max() <= 1


@quiet
@pytest.mark.parametrize(("task", "output"), KINDS)
@pytest.mark.parametrize("criterion", [DemographicParity(), EqualizedOdds()])
def test_a_goal_is_met_and_not_overshot(criterion, task, output):
    data = world(task, groups=3)
    front = data.fit(criterion, output=output, group_aware=True)
    head = front.select(max_gap=0.05)
    outputs = as_columns(head(data.preds, data.groups), data)
    gap = oracles.compare(
        type(criterion).__name__, outputs, data.target, oracles.indicators(data.groups), task=task
    ).gap()
    assert (0.02 if output == "decision" else 0.0495) <= gap <= 0.05 * (1.002 if task == "regression" else 1)
    frame = front.to_frame()
    assert head.summary().record["after"]["error"] <= frame["error"][frame["gap"] <= 0.05].min()


@quiet
@pytest.mark.parametrize("output", ["score", "probability", "decision"])
def test_a_goal_bounds_every_part_of_a_mix_and_every_attribute(output):
    data = world(rows=3000)
    groups = pd.DataFrame({"race": data.groups, "sex": np.where(data.covariate + data.groups > 2, "f", "m")})
    criterion = DemographicParity(grouping="separate") + 0.5 * fa.EqualOpportunity(grouping="separate")
    front = fit_front(data.preds, data.target, groups, criterion, task="binary", output=output, group_aware=True)
    assert sum(name.startswith("gap[") for name in front.to_frame()) == 4
    outputs = pd.Series(front.select(max_gap=0.1)(data.preds, groups).double().numpy())
    gaps = [
        np.ptp(outputs[rows].groupby(groups[name]).mean())
        for name in groups
        for rows in (slice(None), data.target == 1)
    ]
    assert 0.08 < max(gaps) <= 0.1


def test_the_other_goals():
    data = world("regression")
    front = data.fit(DemographicParity(), group_aware=True)
    frame = front.to_frame()
    assert frame["gap"].diff()[1:].to_numpy() == pytest.approx(frame["gap"].max() / (len(frame) - 1), rel=0.05)
    limit = frame["error"][20:22].mean()
    after = front.select(max_error=limit).summary().record["after"]
    assert limit * (1 - 1e-4) < after["error"] <= limit
    assert frame["gap"][20] < after["gap"] < frame["gap"][21]
    direct = data.fit(DemographicParity(), group_aware=True, lambdas=[0.123]).weights[0]
    torch.testing.assert_close(front.select(lam=0.123).weights, direct)
    assert torch.equal(front.select(fairness_weight=1).weights, front.weights[0])
    assert torch.equal(front.select(fairness_weight=0).weights, front.weights[-1])
    assert front.select(max_gap=0).summary().record["after"]["gap"] < 1e-9


def test_an_unreachable_goal_carries_the_front_the_best_value_and_advice():
    front = world().fit(DemographicParity(), output="decision", constants=False, nonnegative=True)
    with pytest.raises(GoalNotReachable, match="constants=True") as refusal:
        front.select(max_gap=0.01)
    assert refusal.value.front is front
    assert 0.01 < refusal.value.best <= front.to_frame()["gap"].min()
    assert pickle.loads(pickle.dumps(refusal.value)).best == refusal.value.best
    with pytest.raises(GoalNotReachable, match="lowest error"):
        front.select(max_error=0.01)


def test_a_goal_that_only_a_constant_meets_is_refused():
    data = world("regression", backbones=1)
    front = data.fit(DemographicParity())
    with pytest.raises(GoalNotReachable, match=r"no better than a constant.*correctors.*allow_trivial"):
        front.select(max_gap=0)
    with pytest.warns(FairnessWarning, match="keeps none"):
        assert front.select(max_gap=0, allow_trivial=True)(data.preds).std() < 1e-6


def test_the_summary_gives_each_groups_rate_and_error_before_and_after():
    data = world()
    head = data.fit(DemographicParity(), output="decision", group_aware=True).select(max_gap=0.02)
    before = (data.preds > 0.5)[:, np.argmin(((data.preds > 0.5) != data.target[:, None]).mean(0))]
    after, table = head(data.preds, data.groups).numpy(), head.summary().to_frame()
    for when, decisions in (("before", before), ("after", after)):
        np.testing.assert_allclose(table[f"rate_{when}"], pd.Series(decisions).groupby(data.groups).mean())
        np.testing.assert_allclose(
            table[f"error_{when}"], pd.Series(decisions != data.target).groupby(data.groups).mean()
        )
    assert "reads each person's group" in str(head.summary())


def test_costly_heads_bring_a_warning_that_names_the_remedy():
    with pytest.warns(FairnessWarning, match=r"keeps only \d+% .*correctors"):
        world(backbones=1).fit(DemographicParity(), output="score").select(max_gap=0.02)
    data = world("regression", 4000, backbones=1)
    data.preds = (data.target + np.random.default_rng(0).normal(size=4000) * (0.1 + 0.1 * data.groups))[:, None]
    with pytest.warns(FairnessWarning, match="helps no group"):
        data.fit(fa.DisparateMistreatment()).select(max_gap=0.01)


def test_a_conditional_goal_below_the_noise_floor_warns():
    data = world()
    front = data.fit(
        DemographicParity(given=fa.Buckets(10)), output="score", covariates=data.covariate, group_aware=True
    )
    frame = front.to_frame()
    assert (frame["worst_stratum"] >= frame["gap"]).all()
    with pytest.warns(FairnessWarning) as caught:
        front.select(max_gap=0.005)
    assert any("noise floor" in str(warning.message) for warning in caught)


CASES = [
    ("regression", "score", EqualizedOdds()),
    ("regression", "score", fa.DisparateMistreatment()),
    ("binary", "decision", DemographicParity()),
    ("binary", "decision", EqualizedOdds()),
    ("binary", "probability", DemographicParity()),
    ("multiclass", "decision", DemographicParity()),
]


@quiet
@pytest.mark.parametrize("aware", [False, True])
@pytest.mark.parametrize("change", ["order", "names", "repeats", "duplicate"])
@pytest.mark.parametrize(("task", "output", "criterion"), CASES)
def test_the_result_depends_on_the_data_alone(task, output, criterion, change, aware):
    data, rng = world(task, 900, groups=3, backbones=3, seed=1), np.random.default_rng(0)
    aware = aware and not isinstance(criterion, fa.DisparateMistreatment)
    weight = rng.integers(0, 4, 900) if change == "repeats" else None

    def scores(fitted, served, sample_weight=None):
        options = {"group_aware": True} if aware else {"correctors": fitted.corrector}
        front = fitted.fit(criterion, output=output, sample_weight=sample_weight, **options)
        head = front.select(max_gap=0.08 if task != "regression" else 0.4, allow_trivial=True)
        return head(served.preds, served.groups, correctors=None if aware else served.corrector).double()

    other = served = data.rows(slice(None))
    if change == "order":
        other = data.rows(rng.permutation(900))
    elif change == "repeats":
        other = data.rows(np.repeat(np.arange(900), weight))
    elif change == "names":
        other.groups = np.array(["z", "a", "m"])[data.groups]
    else:
        other.preds = np.concatenate([data.preds, data.preds], 1)
    kept = slice(None) if weight is None else weight > 0
    options = {"atol": 2e-3 if output == "probability" or "Mistreatment" in str(criterion) else 1e-5, "rtol": 0}
    torch.testing.assert_close(scores(other, served)[kept], scores(data, data, weight)[kept], **options)


@quiet
@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
@pytest.mark.parametrize(
    ("criterion", "options", "power"),
    [
        (EqualizedOdds(), {"group_aware": True}, 1),
        (DemographicParity(), {"group_aware": True, "nonnegative": True}, 1),
        (DemographicParity(), {"group_aware": True, "loss": "absolute"}, 1),
        (fa.DisparateMistreatment(), {}, 2),
    ],
)
def test_the_units_of_the_target_do_not_matter(criterion, options, power, scale, shift):
    data, moved = world("regression"), world("regression")
    moved.preds, moved.target = data.preds * scale + shift, data.target * scale + shift
    expected = data.fit(criterion, **options).select(max_gap=0.4)(data.preds, data.groups)
    found = moved.fit(criterion, **options).select(max_gap=0.4 * scale**power)(moved.preds, data.groups)
    torch.testing.assert_close((found - shift) / scale, expected, atol=0.03 if "loss" in options else 1e-4, rtol=0)


@quiet
@pytest.mark.parametrize("constants", [True, False])
@pytest.mark.parametrize("columns", [[0], [0, 0], [0, 4], [4], [5], [0, 5]])
def test_degenerate_backbones_give_the_optimal_predictions(columns, constants):
    data = world("regression")
    data.preds = np.column_stack([data.preds, np.full(1200, 0.3), data.target])[:, columns]
    design = np.column_stack([data.preds[:, 1:] - data.preds[:, :1], np.zeros(1200)])
    design = np.column_stack([data.preds, np.ones(1200)]) if constants else design
    expected = data.preds[:, 0] + design @ np.linalg.lstsq(design, data.target - data.preds[:, 0], rcond=None)[0]
    for criterion in (DemographicParity(), fa.DisparateMistreatment(), DemographicParity(a=1)):
        front = data.fit(criterion, constants=constants)
        assert front.weights.isfinite().all()
        np.testing.assert_allclose(front.select(lam=np.inf)(data.preds), expected, atol=1e-6)


@quiet
@pytest.mark.parametrize("criterion", [DemographicParity(), EqualizedOdds(), fa.DisparateMistreatment()])
@pytest.mark.parametrize("output", ["score", "probability", "decision"])
def test_one_backbone_without_constants_is_a_front_of_itself(output, criterion):
    front = world(backbones=1).fit(criterion, output=output, constants=False)
    assert front.select(max_gap=1).weights.tolist() == [1]
    with pytest.raises(GoalNotReachable):
        front.select(max_gap=1e-4)


@pytest.mark.parametrize("form", ["float32", "float16", "read-only", "pandas", "column", "lists", "booleans"])
def test_every_input_form_gives_the_same_front(form):
    data = world()
    data.preds = data.preds.astype(np.float16).astype(np.float64)
    preds, target, groups = data.preds.copy(), data.target, data.groups
    if form.startswith("float"):
        preds = torch.tensor(preds, dtype=getattr(torch, form), requires_grad=True)
    elif form == "read-only":
        preds.flags.writeable = False
    elif form == "pandas":
        preds, target = pd.DataFrame(preds).astype("Float64"), pd.Series(target, dtype="Int64")
        groups = pd.Series(np.array(["a", "b"])[groups], dtype="category")
    elif form == "column":
        target, groups = target[:, None], groups[:, None]
    elif form == "lists":
        preds, target, groups = preds.tolist(), target.tolist(), groups.tolist()
    else:
        target, groups = target == 1, torch.tensor(groups == 1)
    front = fit_front(preds, target, groups, EqualizedOdds(), task="binary", output="score")
    torch.testing.assert_close(front.weights, data.fit(EqualizedOdds(), output="score").weights)


def test_evaluate_scores_the_same_weights_on_other_rows():
    data, fresh = world(groups=3), world(groups=3, seed=5)
    front = data.fit(DemographicParity(), output="probability", group_aware=True, lambdas=[0.01, 1])
    outputs = front.select(lam=1)(fresh.preds, fresh.groups).numpy()
    row = front.evaluate(fresh.preds, fresh.target, fresh.groups).to_frame().iloc[1]
    assert row["gap"] == pytest.approx(np.ptp(pd.Series(outputs).groupby(fresh.groups).mean()))
    assert row["decision_gap"] == pytest.approx(np.ptp(pd.Series(outputs > 0.5).groupby(fresh.groups).mean()))
    assert row["error"] == pytest.approx(np.mean((outputs - fresh.target) ** 2))
    partial = fresh.rows(fresh.groups < 2)
    assert front.evaluate(partial.preds, partial.target, partial.groups).to_frame()["gap"].isna().all()


def test_to_frame_adds_the_metrics_asked_for():
    front = world().fit(DemographicParity(), output="decision", group_aware=True)
    frame = front.to_frame({"accuracy": BinaryAccuracy(), "DI": DisparateImpact(), "share": lambda p, _: p.mean()})
    np.testing.assert_allclose(frame["accuracy"], 1 - frame["error"], rtol=1e-6)
    np.testing.assert_allclose(frame["DI"][1:], (frame["rate[0]"] / frame["rate[1]"])[1:], rtol=1e-6)
    assert (
        frame["share"]
        .between(frame[["rate[0]", "rate[1]"]].min(axis=1), frame[["rate[0]", "rate[1]"]].max(axis=1) + 1e-9)
        .all()
    )


@pytest.mark.parametrize(
    "clone", [lambda f: pickle.loads(pickle.dumps(f)), copy.deepcopy, lambda f: ParetoFront.from_dict(f.to_dict())]
)
def test_a_saved_front_has_no_rows_and_selects_among_its_points(clone):
    front = world(rows=50_000).fit(DemographicParity(), output="decision", group_aware=True)
    assert len(pickle.dumps(front)) < 50_000
    saved, frame = clone(front), front.to_frame()
    pd.testing.assert_frame_equal(saved.to_frame(), frame)
    assert torch.equal(saved.select(max_gap=0.05).weights, front.weights[frame["error"][frame["gap"] <= 0.05].idxmin()])


def test_small_groups_can_be_left_outside_the_goal():
    data = world()
    data.groups[:9] = 7
    with pytest.raises(ValueError, match=r"'7' \(9 rows\).*min_group_size.*small_groups"):
        data.fit(DemographicParity(), output="decision")
    head = data.fit(DemographicParity(), output="score", small_groups="report", group_aware=True).select(max_gap=0.01)
    table = head.summary().to_frame().set_index("group")
    assert table["in_goal"].to_dict() == {"0": True, "1": True, "7": False}
    assert abs(table["rate_after"]["0"] - table["rate_after"]["1"]) == pytest.approx(0.01, rel=1e-4)


def test_rows_without_a_group_count_for_the_error_alone():
    data = world()
    groups = np.where(np.arange(1200) % 5 == 0, np.nan, data.groups)
    front = fit_front(
        data.preds,
        data.target,
        groups,
        DemographicParity(),
        task="binary",
        output="score",
        missing_groups="ignore",
        group_aware=True,
    )
    head = front.select(max_gap=0.02)
    scores = head(data.preds, groups).numpy()
    assert np.ptp(pd.Series(scores).groupby(groups).mean()) == pytest.approx(0.02, rel=1e-4)
    assert head.summary().record["after"]["error"] == pytest.approx(np.mean((scores - data.target) ** 2))
    assert "80.0%" in str(head.summary())


def test_two_attributes_can_hide_a_gap_that_their_intersection_shows():
    groups = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], 40, 0)
    preds = np.repeat([0.8, 0.2, 0.2, 0.8], 40)[:, None]
    for grouping, gap in (("separate", 0), ("intersect", 0.6)):
        front = fit_front(
            preds, preds[:, 0], groups, DemographicParity(grouping=grouping), task="regression", constants=False
        )
        assert front.to_frame()["gap"][0] == pytest.approx(gap, abs=1e-12)


def test_a_users_own_notion_is_solved_like_any_other():
    class EqualShortfall(fa.Parity):
        def statistic(self, preds, target):
            return (target - preds).clamp(min=0)

    data = world("regression")
    outputs = data.fit(EqualShortfall(), group_aware=True).select(max_gap=0.01)(data.preds, data.groups).numpy()
    assert 0.009 < np.ptp(pd.Series((data.target - outputs).clip(0)).groupby(data.groups).mean()) <= 0.01


def test_plots_mark_backbones_the_constant_and_the_chosen_point():
    data = world()
    preds = pd.DataFrame(data.preds, columns=["a", "$b_$", "c", "_d"])
    front = fit_front(
        preds, data.target, data.groups, DemographicParity(), task="binary", output="decision", group_aware=True
    )
    front.select(max_gap=0.03)
    figure = front.plot(front.evaluate(preds, data.target, data.groups))
    labels = " ".join(text.get_text() for text in figure.axes[0].get_legend().get_texts())
    assert all(word in labels for word in ("calibration", "validation", "backbones", "constant", "max_gap=0.03"))
    figure.draw_without_rendering()
    assert len(front.plot_weights().axes[0].get_legend().get_texts()) == len(front.members)
