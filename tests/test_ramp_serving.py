"""A head with ramps under Lightning, in checkpoints and in graphs."""

from pathlib import Path

import pytest
import torch
from lightning_kit import (
    LIGHTNING_NOISE,
    assert_same_front,
    loader,
    make_module,
    make_nets,
    make_rows,
    raw_preds,
    trainer,
)
from scipy.stats import wasserstein_distance
from test_export import compiled, exported, onnx

from fairtorch_avg import DistributionParity, FairAveragingHead, FairAveragingModule, ParetoFront, fit_front

pytestmark = pytest.mark.filterwarnings(*LIGHTNING_NOISE, "ignore::fairtorch_avg.FairnessWarning")
FIXTURES = Path(__file__).parent / "fixtures"
OPTIONS = {"task": "binary", "output": "probability", "from_logits": True, "group_aware": True}


def test_the_module_fits_what_fit_front_does_and_its_checkpoint_restores_it(tmp_path):
    (inputs, target, groups), fresh = make_rows(), make_rows(300, seed=1)
    module, fitter = make_module(OPTIONS, DistributionParity(), max_gap=0.02), trainer()
    fitter.fit(module, loader(inputs, target, groups, shuffle=True), loader(*fresh))
    front = fit_front(raw_preds(make_nets(), inputs), target, groups, DistributionParity(), **OPTIONS)
    assert "group 1 ramp 1" in front.members
    assert_same_front(module.front, front, 1e-6)
    outputs = module.head(inputs, groups)
    assert 0.0199 < wasserstein_distance(outputs[groups == 0], outputs[groups == 1]) <= 0.02

    fitter.save_checkpoint(tmp_path / "fit.ckpt")
    loaded = FairAveragingModule.load_from_checkpoint(tmp_path / "fit.ckpt", backbones=make_nets())
    assert torch.equal(loaded.head(inputs, groups), outputs)
    assert_same_front(loaded.validation_front, module.validation_front)


def test_a_version_2_checkpoint_still_opens_whole():
    backbones = [lambda inputs: inputs[:, 0], lambda inputs: inputs[:, 1]]
    module = FairAveragingModule.load_from_checkpoint(FIXTURES / "module_version_2.ckpt", backbones=backbones)
    inputs, groups = torch.linspace(-3, 3, 60).reshape(2, 30).T, torch.arange(30) % 2
    same_head = FairAveragingHead.load(FIXTURES / "head_version_2.json")
    assert torch.equal(module.head(inputs, groups), same_head(inputs, groups))
    assert len(module.validation_front.to_frame()) == len(module.front.to_frame()) == 3
    assert 0.1 < module.select(max_gap=0.5).summary().record["after"]["gap"] <= 0.5
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        ParetoFront.from_dict(module.front.to_dict() | {"version": 3})


@pytest.mark.parametrize("convert", [exported, compiled, onnx])
def test_a_graph_gives_the_same_outputs_and_marks_unusable_rows(convert):
    head = FairAveragingHead.load(FIXTURES / "head_version_2.json").eval()
    preds, groups = torch.linspace(-6, 20, 200)[:, None] + torch.tensor([0, 0.3]), torch.arange(200) % 2
    graph, expected = convert(head, (preds, groups)), head(preds, groups)
    preds[2, 0], groups[5], expected[[2, 5]] = torch.nan, 7, torch.nan
    torch.testing.assert_close(graph(preds, groups), expected, equal_nan=True)


def test_gradients_pass_through_ramps_that_were_loaded_in_inference_mode():
    with torch.inference_mode():
        head = FairAveragingHead.load(FIXTURES / "head_version_2.json")
    preds = torch.randn(20, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.autograd.gradcheck(lambda preds: head(preds, torch.arange(20) % 2), preds)
