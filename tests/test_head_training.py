"""Gradients through the head, and weights that an optimizer moves."""

import pytest
import torch
from torch import nn

from fairtorch_avg import FairAveragingHead
from tests.fixtures.heads import FEATURES, corrector, fit, nets, rows, unfitted, with_every_member

pytestmark = pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9),
    lambda parameters: torch.optim.AdamW(parameters, 0.02, weight_decay=1),
    lambda parameters: torch.optim.LBFGS(parameters, max_iter=2, line_search_fn="strong_wolfe"),
]


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
@pytest.mark.parametrize("nonnegative", [False, True])
def test_the_constraint_holds_at_every_step(make_optimizer, nonnegative):
    inputs, target, _ = data = rows("regression")
    head = fit(unfitted(nets("regression"), "regression", nonnegative=nonnegative), data)
    start = head(inputs)
    torch.testing.assert_close(head.unfreeze()(inputs), start)
    optimizer = make_optimizer(head.parameters())

    def closure():
        optimizer.zero_grad()
        loss = (head(inputs) - target).square().mean()
        loss.backward()
        return loss

    for _ in range(15):
        optimizer.step(closure)
        assert head.weights.sum().item() == pytest.approx(1, abs=1e-12)
        assert not nonnegative or head.weights.min() >= 0
    assert closure() < 0.9 * (start - target).square().mean()


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_gradients_reach_the_layers_before_the_head_and_not_the_backbones(task):
    backbones = [net.double().train() for net in nets(task)]
    with torch.inference_mode():  # as in a validation hook
        head = with_every_member(unfitted(backbones, task, "score"), rows(task))
    inputs = rows(task).inputs[:4].double()
    assert torch.autograd.gradcheck(head, inputs.clone().requires_grad_())
    model = nn.Sequential(nn.Linear(FEATURES, FEATURES).double(), head.unfreeze())
    model(inputs).square().sum().backward()
    assert [bool(parameter.grad.any()) for parameter in model.parameters()] == [True] * 3
    assert all(p.grad is None and p.requires_grad for net in backbones for p in net.parameters())


def test_trained_weights_are_what_is_saved(tmp_path):
    inputs, correctors = rows().inputs, [corrector("binary", False)]
    head = fit(unfitted(nets(), correctors=correctors), rows())
    before, checkpoint = head(inputs), head.state_dict()
    parameter = head.unfreeze().free_weights
    parameter.data[0] += 0.2
    after = head(inputs)
    assert (after - before).abs().max() > 0.05
    with pytest.raises(RuntimeError, match="no summary"):  # the fit's figures no longer hold
        head.summary()

    head.save(tmp_path / "head.json")
    frozen = unfitted(nets(), correctors=correctors)
    frozen.load_state_dict(head.state_dict())
    for other in (frozen, FairAveragingHead.load(tmp_path / "head.json", nets(), correctors=correctors)):
        torch.testing.assert_close(other(inputs), after)

    head.load_state_dict(checkpoint)
    assert head.free_weights is parameter
    torch.testing.assert_close(head(inputs), before)
    parameter.data[0] += 0.2
    torch.testing.assert_close(head.freeze()(inputs), after)
    assert not list(head.parameters())
