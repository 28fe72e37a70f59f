"""`keep_rows=False` gives the front of `keep_rows=True` from sums alone."""

import weakref

import numpy as np
import pytest
import torch
from lightning_kit import (
    LIGHTNING_NOISE,
    SCORES,
    Stream,
    assert_same_front,
    make_module,
    make_nets,
    make_rows,
    trainer,
)

from fairtorch_avg import (
    Buckets,
    DemographicParity,
    Discrete,
    DisparateMistreatment,
    DistributionParity,
    EqualizedOdds,
    EqualOpportunity,
    Kernel,
)
from fairtorch_avg.training import passes
from fairtorch_avg.training.sums import SumStore

pytestmark = pytest.mark.filterwarnings(*LIGHTNING_NOISE, "ignore::fairtorch_avg.FairnessWarning")
SIZE = 701  # the last chunk holds one row
REGRESSION = {"task": "regression"}
AWARE = {"group_aware": True}
MULTICLASS = {"task": "multiclass", "num_classes": 3, "output": "score", "from_logits": True}
LAMBDAS = [0.001, 0.1, 10]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(passes, "_CHUNK_ROWS", 100)


def columns_for(task, kind, seed):
    inputs, target, groups = make_rows(SIZE, seed)
    generator = torch.Generator().manual_seed(seed + 100)
    noise, position = torch.randn(SIZE, generator=generator).double(), torch.arange(SIZE)
    if task == "regression":
        inputs[:, 0] += position / 200  # so that no chunk's mean is the overall one
        target = inputs[:, :3].sum(1) + noise
    elif task == "multiclass":
        target = target + (inputs[:, 0] + noise > 1)
    # "a" sorts first and comes last.
    late = np.where(position > 520, "a", np.where(groups, "m", "z")).astype(object)
    other = (inputs[:, 1] > 0).long()
    extras = {
        "late": {"groups": late},
        "missing": {"groups": np.where((position < 110) | (position % 7 == 0), None, late)},
        "columns": {"groups": {"site": late, "sex": other}},
        "flags": {"groups": {"b": groups, "a": other * (position > 300)}},
        "weights": {"groups": late, "sample_weight": torch.where(position // 100 == 0, 0, noise.abs())},
        "covariates": {"groups": late, "covariates": {"age": inputs[:, 2], "kind": other}},
    }
    return {"inputs": inputs, "target": target, **extras[kind]}


def fit_both(head, criterion, kind, nets=None, change=dict, **options):
    modules = []
    for keep_rows in (True, False):
        modules.append(make_module(head, criterion, nets, keep_rows=keep_rows, **options))
        trainer().fit(modules[-1], *(Stream(**change(columns_for(head["task"], kind, seed))) for seed in (0, 1)))
    return modules


def class_nets():
    return [lambda x, k=k: x[:, [k, k + 1, (k + 2) % 4]] * (k + 1) for k in range(3)]


GRID = Kernel(bandwidth=0.8, grid=(-9, 14))
CORRECTED = {"correctors": [lambda x: (3 * x[:, 3] - 4.5).sigmoid()]}
CASES = {
    "binary": (SCORES, DemographicParity(), "late", {}),
    "equal opportunity": (SCORES | AWARE, EqualOpportunity(), "late", {"min_group_size": 5}),
    "regression": (REGRESSION | AWARE | CORRECTED, DemographicParity(), "late", {}),
    "paper's head": (REGRESSION | {"constants": False, "nonnegative": True}, DemographicParity(), "late", {}),
    "kernel": (REGRESSION | AWARE, EqualizedOdds(target_strata=GRID), "weights", {}),
    "covariates": (REGRESSION, DemographicParity(given=[Buckets([-1, 0.5]), Discrete([0, 1])]), "covariates", {}),
    "missing": (REGRESSION | AWARE, DemographicParity(), "missing", {"missing_groups": "ignore"}),
    "small group": (SCORES, DemographicParity(), "late", {"min_group_size": 200, "small_groups": "report"}),
    "intersect": (REGRESSION | AWARE, DemographicParity(grouping="intersect"), "columns", {}),
    "separate": (REGRESSION | AWARE, DemographicParity(grouping="separate"), "columns", {}),
    "membership": (REGRESSION | AWARE, DemographicParity(grouping="membership"), "flags", {}),
    "mistreatment": (REGRESSION, DisparateMistreatment(grouping="membership"), "flags", {}),
    "mix": (SCORES, DemographicParity() + 0.5 * EqualizedOdds(), "weights", {"min_group_size": 5}),
    "multiclass": (MULTICLASS | AWARE | CORRECTED, DemographicParity(), "late", {"nets": class_nets()}),
}


class WithoutRowFigures:
    """A front less the columns that only rows can give."""

    def __init__(self, front, columns):
        self.members, self.facts, self.to_frame = front.members, front.facts, lambda: front.to_frame()[columns]


@pytest.mark.parametrize("case", CASES)
def test_streaming_equals_keeping_the_rows(case):
    head, criterion, kind, options = CASES[case]
    kept, streamed = fit_both(head, criterion, kind, lambdas=LAMBDAS, lam=0.1, **options)
    assert streamed.front.problem.inputs is None
    assert streamed.validation_front.problem.inputs is None
    for name in ("front", "validation_front"):
        found, expected = getattr(streamed, name), getattr(kept, name)
        columns = found.to_frame().columns
        assert set(expected.to_frame()) - set(columns) <= {"decision_gap", "noise_floor", "rate_low[a]", "rate_high[a]"}
        assert_same_front(found, WithoutRowFigures(expected, columns), 1e-8)
        assert found.facts["notes"] == expected.facts["notes"]
        assert found.facts["can_be_negative"] == expected.facts["can_be_negative"]
        assert found.constant_error == pytest.approx(expected.constant_error, rel=1e-10)
    found, expected = (module.head.summary().to_frame() for module in (streamed, kept))
    assert found[["group", "rows", "in_goal"]].equals(expected[["group", "rows", "in_goal"]])


def test_a_goal_is_met_with_default_shrinkage_and_fractional_weights():
    kept, streamed = fit_both(REGRESSION | AWARE, DemographicParity(), "weights", max_gap=0.05)
    columns = columns_for("regression", "weights", 0)
    outputs = streamed.head(columns["inputs"], columns["groups"])
    means = [np.average(outputs, weights=columns["sample_weight"].numpy() * (columns["groups"] == g)) for g in "amz"]
    assert 0.049 < np.ptp(means) <= 0.05
    torch.testing.assert_close(outputs, kept.head(columns["inputs"], columns["groups"]), rtol=0, atol=1e-6)


def test_targets_near_a_billion_keep_their_digits():
    nets = [lambda x, net=net: net(x) + 1e9 for net in make_nets()]

    def raised(columns):
        return columns | {"target": columns["target"] + 1e9}

    kept, streamed = fit_both(REGRESSION | AWARE, DemographicParity(), "late", nets, raised, lambdas=LAMBDAS)
    np.testing.assert_allclose(streamed.front.points["error"], kept.front.points["error"], rtol=1e-6)


def test_no_chunk_outlives_its_turn(monkeypatch):
    seen, alive, add = [], [], SumStore.add

    def watched(store, chunk):
        alive.append(sum(reference() is not None for reference in seen))
        seen.extend(weakref.ref(column) for column in chunk.values())
        add(store, chunk)

    monkeypatch.setattr(SumStore, "add", watched)
    module = make_module(SCORES, keep_rows=False)
    trainer().fit(module, Stream(**columns_for("binary", "weights", 0)))
    assert alive == [0] * 8
    assert all(reference() is None for reference in seen)


@pytest.mark.parametrize(
    ("head", "criterion", "message"),
    [
        (SCORES | {"output": "decision"}, DemographicParity(), 'only output="score"'),
        (SCORES, DemographicParity(given=Buckets(4)), "must be known before the rows"),
        (REGRESSION, EqualizedOdds(), "target_strata"),
        (REGRESSION, DistributionParity(), "do not suffice for DistributionParity"),
        (REGRESSION, DisparateMistreatment(a=1), "do not suffice"),
    ],
)
def test_what_cannot_stream_is_refused_when_built(head, criterion, message):
    with pytest.raises(ValueError, match=message):
        make_module(head, criterion, keep_rows=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": torch.arange(SIZE)}, "limit is 200"),
        ({"groups": np.full(SIZE, "a")}, "only the group 'a'"),
        ({"groups": np.full(SIZE, np.nan)}, "only missing values"),
        ({"sample_weight": torch.zeros(SIZE)}, "zero for all"),
        ({"target": torch.arange(SIZE) // 300}, "labels 0 to 1(.|\n)*the first 600"),
    ],
)
def test_bad_rows_are_named(change, message):
    module = make_module(SCORES, keep_rows=False, missing_groups="ignore")
    with pytest.raises(ValueError, match=message):
        trainer().fit(module, Stream(**columns_for("binary", "late", 0) | change))
