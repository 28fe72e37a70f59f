"""Every criterion, conditioning, grouping and task against the slow oracles."""

from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import oracles
import pytest
import torch

from fairtorch_avg import criteria
from fairtorch_avg.criteria import Buckets, Discrete, Kernel
from fairtorch_avg.metrics.functional import fairness_gap, fairness_ratio

TASKS = {
    "DemographicParity": ["binary", "multiclass", "regression"],
    "EqualizedOdds": ["binary", "multiclass", "regression"],
    "DisparateMistreatment": ["binary", "multiclass", "regression"],
    "EqualOpportunity": ["binary", "multiclass"],
    "FalsePositiveParity": ["binary"],
    "PredictiveParity": ["binary", "multiclass"],
    "FalseOmissionParity": ["binary", "multiclass"],
    "Sufficiency": ["binary", "multiclass"],
    "wasserstein": ["binary", "multiclass", "regression"],
    "mmd": ["binary", "multiclass", "regression"],
}
NOTIONS = [(name, task) for name, tasks in TASKS.items() for task in tasks]
GIVEN = {
    "none": None,
    "discrete": Discrete(),
    "buckets": Buckets(3),
    "kernel": Kernel(1.5),
    "mixed": [Discrete(), Kernel(2.0, debias=False)],
}
GROUPINGS = [None, "intersect", "separate", "membership"]


def allowed(name, given):
    return name not in ("wasserstein", "mmd") or given not in ("kernel", "mixed")


CASES = [(*notion, given) for notion, given in product(NOTIONS, GIVEN) if allowed(notion[0], given)]
SOME_CASES = [case for case in CASES if case[2] in ("none", "buckets", "kernel")]


@cache
def draw(task, rows=240):
    rng = np.random.default_rng(0)
    flags = rng.integers(2, size=(rows, 3))
    level, z = rng.integers(2, size=rows), rng.uniform(-1, 1, rows) + 0.3 * flags[:, 0]
    signal = rng.normal(size=(rows, 3)) + 0.6 * flags + 0.4 * z[:, None]
    noisy = signal + rng.normal(size=(rows, 3))
    if task == "multiclass":
        preds, target = np.exp(signal) / np.exp(signal).sum(1, keepdims=True), noisy.argmax(1)
    elif task == "binary":
        preds, target = 1 / (1 + np.exp(0.4 - signal[:, 0])), (noisy[:, 0] > 0.4).astype(int)
    else:
        preds, target = signal[:, 0] + 5, np.tanh(noisy[:, 0] / 2) + 5
    three = np.where(flags[:, 0], 2 - flags[:, 1] * flags[:, 2], flags[:, 1])
    return SimpleNamespace(
        preds=preds, target=target, flags=flags, three=three, level=level, z=z, weight=rng.uniform(0.5, 2, rows)
    )


def build(name, task, given="none", grouping=None, **options):
    options |= {"task": task, "given": GIVEN[given], "grouping": grouping}
    if name in ("wasserstein", "mmd"):
        return criteria.DistributionParity(name, **options)
    return getattr(criteria, name)(**options, **({"label": 1} if name == "EqualOpportunity" else {}))


def arguments(task, given="none", grouping=None, rows=240):
    data = draw(task, rows)
    groups = data.three if grouping is None else data.flags if grouping == "membership" else data.flags[:, :2]
    covariates = {"none": None, "discrete": data.level, "mixed": np.stack([data.level, data.z], 1)}.get(given, data.z)
    return data.preds, data.target, groups, covariates


def oracle_tables(name, task, given, grouping, weight):
    data = draw(task)
    memberships = {
        None: [oracles.indicators(data.three)],
        "intersect": [oracles.indicators(data.flags[:, :2])],
        "separate": [oracles.indicators(column) for column in data.flags.T[:2]],
        "membership": [data.flags == 1],
    }[grouping]
    strata = {
        "none": None,
        "discrete": oracles.discrete(data.level),
        "buckets": oracles.buckets(data.z, 3, weight),
        "kernel": oracles.kernel(data.z, 1.5),
        "mixed": oracles.combine(oracles.discrete(data.level), oracles.kernel(data.z, 2.0, debias=False)),
    }[given]
    if name in ("wasserstein", "mmd"):
        bandwidth = np.sqrt(np.cov(data.target, aweights=weight, ddof=0)) / 2 if task == "regression" else 0.25
        distance = oracles.wasserstein if name == "wasserstein" else oracles.mmd(bandwidth)
        return [oracles.compare_distributions(distance, data.preds, m, strata, weight) for m in memberships]
    return [oracles.compare(name, data.preds, data.target, m, strata, weight, task=task) for m in memberships]


def scores(criterion, *rows):
    return np.array([float(criterion(*rows)), float(fairness_gap(*rows, criterion=criterion))])


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize(("name", "task", "given"), CASES)
def test_penalty_gap_and_ratio_match_the_oracle(name, task, given, grouping):
    # Weights alternate, so that every option meets both without doubling the cases.
    weight = draw(task).weight if (CASES.index((name, task, given)) + GROUPINGS.index(grouping)) % 2 else None
    criterion = build(name, task, given, grouping, unbiased=False)
    rows = (*arguments(task, given, grouping), weight)
    tables = oracle_tables(name, task, given, grouping, weight)
    binned = given in ("kernel", "mixed") or (name, task) == ("EqualizedOdds", "regression")
    tolerance = 1e-3 if binned else 1e-7 if name == "mmd" else 1e-10
    expected = [sum(table.penalty() for table in tables), max(table.gap() for table in tables)]
    np.testing.assert_allclose(scores(criterion, *rows), expected, rtol=tolerance)
    if criterion.has_ratio and not binned:
        assert fairness_ratio(*rows, criterion=criterion) == pytest.approx(min(t.ratio() for t in tables), tolerance)


@pytest.mark.parametrize(("name", "task", "given"), SOME_CASES)
def test_row_order_names_and_repeated_rows_do_not_matter(name, task, given):
    criterion, rows = build(name, task, given, unbiased=False), arguments(task, given)
    rng = np.random.default_rng(1)
    counts = rng.integers(4, size=240)
    order = rng.permutation(np.repeat(np.arange(240), counts))
    preds, target, groups, covariates = (None if column is None else column[order] for column in rows)
    repeated = scores(criterion, preds, target, np.array(["z", "a", "m"])[groups], covariates)
    np.testing.assert_allclose(scores(criterion, *rows, counts), repeated, rtol=1e-7, equal_nan=False)


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
@pytest.mark.parametrize(
    ("name", "degree"),
    [("DemographicParity", 1), ("EqualizedOdds", 1), ("DisparateMistreatment", 2), ("wasserstein", 1), ("mmd", 0)],
)
def test_units_of_the_target_only_rescale_the_debiased_loss_and_the_gap(name, degree, scale, shift):
    criterion, (preds, target, groups, _) = build(name, "regression"), arguments("regression")
    expected = scores(criterion, preds, target, groups) * [scale ** (2 * degree), scale**degree]
    found = scores(criterion, preds * scale + shift, target * scale + shift, groups)
    np.testing.assert_allclose(found, expected, rtol=1e-4, equal_nan=False)


@pytest.mark.parametrize(("name", "task", "given"), [case for case in SOME_CASES if case[1] != "binary"])
def test_leading_axes_are_heads(name, task, given):
    outputs, (part,) = build(name, task, given).read(*arguments(task, given))
    heads = torch.stack([outputs, outputs.flip(0), outputs.roll(7, 0), outputs.sqrt()]).unflatten(0, (2, 2))
    together, alone = part.compare(heads), [part.compare(head) for head in heads.flatten(0, 1)]
    torch.testing.assert_close(together.gap().flatten(), torch.stack([each.gap() for each in alone]))
    torch.testing.assert_close(together.penalty().flatten(), torch.stack([each.penalty() for each in alone]))


@pytest.mark.parametrize(("unbiased", "grouping"), [(False, None), (True, None), (True, "membership")])
@pytest.mark.parametrize(("name", "task", "given"), [c for c in SOME_CASES if c[1] == TASKS[c[0]][-1]])
def test_gradients(name, task, given, unbiased, grouping):
    criterion = build(name, task, given, grouping, unbiased=unbiased)
    preds, *rest = arguments(task, given, grouping)
    weight = draw(task).weight if given == "buckets" else None
    preds = torch.tensor(preds, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda p: criterion(p, *rest, weight), [preds], eps=1e-7, atol=1e-8, rtol=1e-4, fast_mode=True
    )


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("groups", [[], [0], [1, 1, 1, 1]])
@pytest.mark.parametrize(("name", "task"), [notion for notion in NOTIONS if notion[1] != "multiclass"])
def test_a_batch_without_two_groups_gives_zero_loss_and_no_gap(name, task, groups, unbiased):
    criterion, size = build(name, task, unbiased=unbiased), len(groups)
    preds = torch.tensor([0.1, 0.9, 0.4, 0.7][:size], requires_grad=True)
    rows = preds, torch.tensor([0, 1, 0, 1][:size]), torch.tensor(groups, dtype=torch.int64)
    loss = criterion(*rows)
    assert loss == 0
    assert (torch.autograd.grad(loss, preds)[0] == 0).all()
    assert fairness_gap(*rows, criterion=criterion).isnan()


@pytest.mark.parametrize("groups", [[0, 0, 1, 1], [0, 1, 1, 2]])
@pytest.mark.parametrize(("name", "task"), [notion for notion in NOTIONS if notion[1] != "multiclass"])
def test_tiny_degenerate_batches_keep_gradients_finite(name, task, groups):
    preds = torch.tensor([0.0, 0.0, 1.0, 1.0], requires_grad=True)
    loss = build(name, task)(preds, [0, 0, 1, 1], groups)
    assert loss.isfinite()
    assert torch.autograd.grad(loss, preds)[0].isfinite().all()
