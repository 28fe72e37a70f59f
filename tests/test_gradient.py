"""`solver="gradient"` reaches the exact objective, or says that it has not."""

import pytest
import torch
from lightning_kit import (
    DECISIONS,
    LIGHTNING_NOISE,
    SCORES,
    Stream,
    loader,
    make_module,
    make_nets,
    make_rows,
    raw_preds,
    trainer,
)

from examples.datasets import DataUnavailable, load_adult
from examples.nets import train_nets
from fairtorch_avg import (
    Buckets,
    DemographicParity,
    DisparateMistreatment,
    EqualizedOdds,
    FairAveragingModule,
    FairnessWarning,
    fit_front,
)

pytestmark = pytest.mark.filterwarnings(*LIGHTNING_NOISE, "ignore::fairtorch_avg.FairnessWarning")
ROWS = INPUTS, TARGET, GROUPS = make_rows(1500)


def excess(module, exact, lam):
    found, least = (float(p["unfairness"][0] + lam * p["error"][0]) for p in (module.front.chosen.point, exact.points))
    return found / least - 1


@pytest.mark.parametrize(
    ("head", "criterion", "columns"),
    [
        (SCORES | {"nonnegative": True}, EqualizedOdds(), {"sample_weight": INPUTS[:, 0].abs()}),
        (SCORES | {"output": "probability"}, DemographicParity(), {}),
        (
            {"task": "regression", "group_aware": True},
            DemographicParity(given=Buckets(3)),
            {"covariates": INPUTS[:, 2]},
        ),
        ({"task": "regression"}, DisparateMistreatment(), {"target": INPUTS[:, 0] * (1 + GROUPS)}),
    ],
    ids=["simplex", "probabilities", "conditional", "mistreatment"],
)
def test_it_ends_within_a_percent(head, criterion, columns):
    columns = {"target": TARGET, "groups": GROUPS} | columns
    module = make_module(head, criterion, solver="gradient", lam=0.1, shrinkage=None)
    trainer().fit(module, Stream(500, inputs=INPUTS, **columns))
    exact = fit_front(raw_preds(make_nets(), INPUTS), criterion=criterion, lambdas=[0.1], **columns, **head)
    assert abs(excess(module, exact, 0.1)) < 0.01
    assert module.front.to_frame()["converged"].all()


def test_it_ends_within_a_percent_on_adult():
    try:
        adult = load_adult()
    except DataUnavailable as error:
        pytest.skip(str(error))
    train, rows, _ = adult.split()
    inputs = torch.from_numpy(adult.encode(train))
    nets = train_nets(inputs[train], adult.target[train], task="binary", steps=100)
    columns = {"target": adult.target[rows], "groups": adult.groups[rows]}
    module = make_module(SCORES, nets=nets, solver="gradient", lam=0.01, batch_size=256)
    trainer().fit(module, Stream(4096, inputs=inputs[rows], **columns))
    exact = fit_front(
        raw_preds(nets.values(), inputs[rows]), criterion=DemographicParity(), lambdas=[0.01], **columns, **SCORES
    )
    assert abs(excess(module, exact, 0.01)) < 0.01


def test_a_short_run_is_flagged_and_depends_on_the_seed_but_not_on_the_loader(tmp_path):
    weights = []
    for seed, batches in [(0, loader(*ROWS)), (0, loader(*ROWS, batch_size=77, shuffle=True)), (1, loader(*ROWS))]:
        module, run = make_module(SCORES, solver="gradient", lam=0.001, max_rounds=1, seed=seed), trainer()
        with pytest.warns(FairnessWarning, match="did not converge"):
            run.fit(module, batches)
        assert not module.front.to_frame()["converged"].any()
        weights.append(module.head.weights)
    torch.testing.assert_close(weights[0], weights[1], rtol=0, atol=1e-7)
    assert (weights[0] - weights[2]).abs().max() > 1e-4
    run.save_checkpoint(tmp_path / "gradient.ckpt")
    loaded = FairAveragingModule.load_from_checkpoint(tmp_path / "gradient.ckpt", backbones=make_nets())
    assert loaded.plan == module.plan
    assert "did not converge" in str(loaded.head.summary())


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        (SCORES, {}, "got no goal"),
        (SCORES, {"max_gap": 0.1}, "one finite `lam`"),
        (SCORES, {"lam": 0}, "above zero"),
        (SCORES, {"lam": 1, "batch_size": 1}, "`batch_size` must be"),
        (DECISIONS, {"lam": 1}, "scores or probabilities"),
    ],
)
def test_what_it_cannot_do_is_refused_when_built(head, options, message):
    with pytest.raises(ValueError, match=message):
        make_module(head, solver="gradient", **options)
