"""Criteria as losses: debiasing, the closed-form gradient, and the noise floor."""

import numpy as np
import oracles
import pytest
import torch

from fairtorch_avg.criteria import (
    Buckets,
    DemographicParity,
    Discrete,
    DisparateMistreatment,
    DistributionParity,
    EqualizedOdds,
    EqualOpportunity,
    Kernel,
    PredictiveParity,
)
from fairtorch_avg.metrics.functional import fairness_gap


def fair_batch(rng, rows, criterion):
    """Groups differ in size, in spread and in z, but not in what the criterion compares."""
    conditional = criterion.given is not None
    groups = (rng.random(rows) < 0.35).astype(int)
    z = rng.normal(size=rows) + 0.5 * groups
    covariates = None if not conditional else z if isinstance(criterion.given, Kernel) else (z > 0).astype(int)
    preds = rng.uniform(size=rows) + (0.3 * covariates if conditional else 0)
    if isinstance(criterion, DemographicParity):
        preds += rng.uniform(-0.5, 0.5, rows) * groups
    target = (rng.random(rows) < 0.5).astype(int)
    if criterion.grouping == "membership":
        groups = rng.random((rows, 3)) < [0.7, 0.6, 0.3]
    return preds, target, groups, covariates


@pytest.mark.parametrize(
    ("kind", "options", "weighted"),
    [
        (DemographicParity, {}, False),
        (DemographicParity, {}, True),
        (DemographicParity, {"given": Discrete()}, False),
        (DemographicParity, {"given": Kernel()}, False),
        (DemographicParity, {"grouping": "membership"}, False),
        (EqualizedOdds, {"grouping": "membership"}, False),
        (EqualizedOdds, {}, False),
        (DisparateMistreatment, {}, False),
        (PredictiveParity, {}, False),
        (DistributionParity, {"distance": "mmd", "given": Discrete()}, False),
    ],
)
def test_debiased_losses_average_zero_on_fair_data(kind, options, weighted):
    debiased, plug_in = (kind(task="binary", unbiased=unbiased, **options) for unbiased in (True, False))
    rng = np.random.default_rng(0)
    batches = [(*fair_batch(rng, 128, debiased), rng.uniform(0.2, 2, 128) if weighted else None) for _ in range(200)]
    losses = np.array([float(debiased(*batch)) for batch in batches])
    margin = 3 * losses.std() / np.sqrt(len(losses))
    assert abs(losses.mean()) < margin
    bias = np.mean([float(plug_in(*batch)) for batch in batches[:20]] - losses[:20])
    assert bias > 1.5 * margin  # so the plug-in value would have failed


@pytest.mark.parametrize("grouping", [None, "membership"])
def test_debiased_mmd_is_the_u_statistic(grouping):
    rng = np.random.default_rng(0)
    preds, weight = rng.normal(size=60), rng.uniform(0.5, 2, 60)
    groups = rng.random((60, 3)) < 0.5 if grouping else rng.integers(3, size=60)
    products = np.exp(-0.5 * (preds - preds[:, None]) ** 2 / 0.49)
    expected = oracles.u_statistic(products, groups if grouping else oracles.indicators(groups), weight)
    found = DistributionParity("mmd", bandwidth=0.7, grouping=grouping)(preds, None, groups, None, weight)
    assert float(found) == pytest.approx(expected, abs=1e-7)


def test_debiased_demographic_parity_is_the_u_statistic():
    rng = np.random.default_rng(0)
    preds, groups = rng.normal(size=60), rng.integers(3, size=60)
    expected = oracles.u_statistic(np.outer(preds, preds), oracles.indicators(groups))
    assert float(DemographicParity()(preds, None, groups)) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("kind", [DemographicParity, EqualizedOdds, EqualOpportunity, DisparateMistreatment])
@pytest.mark.parametrize(("task", "classes"), [("binary", 2), ("multiclass", 3)])
def test_closed_form_and_general_route_agree_to_the_second_derivative(task, classes, kind, unbiased):
    # Unit weights take the general route. With so few rows, many cells are empty or hold one row.
    rng = np.random.default_rng(0)
    options = {"label": classes - 1} if kind is EqualOpportunity else {}
    criterion = kind(task=task, given=Discrete(), unbiased=unbiased, **options)
    rows = rng.integers(classes, size=70), rng.integers(4, size=70), rng.integers(3, size=70)
    preds = torch.tensor(rng.random(70) if task == "binary" else rng.dirichlet(np.ones(3), 70), requires_grad=True)
    found = []
    for weight in (None, np.ones(70)):
        loss = 3 * criterion(preds, *rows, weight)
        (plain,) = torch.autograd.grad(loss, preds, retain_graph=True)
        (gradient,) = torch.autograd.grad(loss, preds, create_graph=True)
        found.append((loss, plain, gradient, *torch.autograd.grad(gradient.square().sum(), preds)))
    assert found[0][1].abs().max() > 1e-3
    torch.testing.assert_close(found[0], found[1], rtol=1e-9, atol=1e-13)


def test_functional_gradients_work():
    preds, groups = torch.tensor([0.1, 0.5, 0.7, 0.8], requires_grad=True), torch.tensor([0, 0, 1, 1])
    expected = torch.autograd.grad(DemographicParity()(preds, None, groups), preds)[0]
    torch.testing.assert_close(torch.func.grad(lambda p: DemographicParity()(p, None, groups))(preds), expected)


@pytest.mark.parametrize("exponent", [0.5, 1, 3])
def test_exponents(exponent):
    rng = np.random.default_rng(0)
    preds, target, groups = rng.random(90), rng.integers(2, size=90), rng.integers(3, size=90)
    for criterion, a in [
        (EqualizedOdds(a=exponent, task="binary"), 2),
        (DisparateMistreatment(a=1.5, b=exponent), 1.5),
    ]:
        table = oracles.compare(type(criterion).__name__, preds, target, oracles.indicators(groups), task="binary", a=a)
        assert float(criterion(preds, target, groups)) == pytest.approx(table.penalty(exponent))


def test_a_mix_adds_losses_and_reports_its_worst_gap():
    rng = np.random.default_rng(0)
    rows = rng.random(90), rng.integers(2, size=90), rng.integers(2, size=90)
    parity, odds = DemographicParity(), EqualizedOdds(task="binary")
    mix = 2 * (parity + 0.25 * odds)
    assert float(mix(*rows)) == pytest.approx(float(2 * parity(*rows) + 0.5 * odds(*rows)))
    assert fairness_gap(*rows, criterion=mix) == max(fairness_gap(*rows, criterion=each) for each in (parity, odds))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("criterion", "width", "weight"),
    [
        (DemographicParity(), 1, None),
        (DemographicParity(), 3, None),
        (DemographicParity(), 1, torch.ones(5000)),
        (DemographicParity(a=1), 1, None),
        (DisparateMistreatment(task="regression"), 1, None),
    ],
)
def test_low_precision_predictions_are_summed_exactly(criterion, width, weight, dtype):
    generator = torch.Generator().manual_seed(0)
    preds = (3 + torch.rand(5000, width, generator=generator)).to(dtype).requires_grad_()
    rows = torch.zeros(5000), torch.arange(5000) % 2, None, weight
    with torch.autocast("cpu", torch.bfloat16):
        loss = criterion(preds, *rows)
    exact = criterion(preds.double(), *rows)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(exact.item(), rel=2e-7, abs=0)
    torch.testing.assert_close(*(torch.autograd.grad(1e6 * value, preds) for value in (loss, exact)))


@pytest.mark.parametrize("shift", [0, 1e9])
def test_the_noise_floor_is_the_mean_gap_under_shuffled_groups(shift):
    rng = np.random.default_rng(0)
    z, groups = rng.normal(size=600), rng.integers(3, size=600)
    preds, criterion = z + rng.normal(size=600) + shift, DemographicParity(given=Buckets(5))
    outputs, (part,) = criterion.read(preds, None, groups, z)
    gaps = [float(fairness_gap(preds, None, rng.permutation(groups), z, criterion=criterion)) for _ in range(100)]
    assert float(criterion.noise_floor(part, outputs[None])) == pytest.approx(np.mean(gaps), rel=0.08)
