"""Correctors learn what the inputs say about the group, and nothing about the rows they were trained on."""

from __future__ import annotations

import copy
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
import torch
from torch import Tensor, nn

from fairtorch_avg import FairAveragingHead
from fairtorch_avg.backbones import fingerprint
from fairtorch_avg.correctors import Corrector, train_corrector


def draw(num_rows: int, *, num_features: int = 5, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Return inputs, groups, and the true probability of group 1."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(num_rows, num_features, generator=generator)
    truth = (1.5 * inputs[:, 0] - inputs[:, 1] - 0.5).sigmoid()
    return inputs, torch.bernoulli(truth, generator=generator).long(), truth


def separation(corrector: Corrector, inputs: Tensor, groups: Tensor) -> float:
    probability = corrector(inputs)[:, 1]
    return float(probability[groups == 1].mean() - probability[groups == 0].mean())


@pytest.fixture(scope="module")
def corrector() -> Corrector:
    return train_corrector(*draw(500)[:2])


def test_is_calibrated_on_500_rows(corrector: Corrector) -> None:
    inputs, _, truth = draw(5000, seed=1)
    probabilities = corrector(inputs)
    torch.testing.assert_close(probabilities.sum(dim=1), torch.ones(5000))
    assert (probabilities[:, 1] - truth).abs().mean() < 0.06


def test_learns_a_nonlinear_boundary() -> None:
    inputs, fresh = draw(1500)[0], draw(1500, seed=1)[0]
    corrector = train_corrector(inputs, inputs[:, 0] * inputs[:, 1] > 0)
    assert (corrector(fresh).argmax(dim=1) == (fresh[:, 0] * fresh[:, 1] > 0)).float().mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_pure_noise_is_not_memorised(seed: int) -> None:
    # With 200 features for 400 rows, even a linear model could separate the groups it was trained on.
    inputs, groups = draw(400, num_features=200, seed=seed)[0], torch.arange(400) % 2
    corrector = train_corrector(inputs, groups, seed=seed)
    assert abs(separation(corrector, inputs, groups)) < 0.03
    assert (corrector(inputs) - 0.5).abs().mean() < 0.08


def test_training_rows_look_like_fresh_rows() -> None:
    seen, fresh = draw(600, num_features=100)[:2], draw(5000, num_features=100, seed=1)[:2]
    corrector = train_corrector(*seen)
    assert separation(corrector, *fresh) > 0.1
    assert separation(corrector, *seen) == pytest.approx(separation(corrector, *fresh), abs=0.05)


def test_learns_from_few_distinct_rows() -> None:
    category = torch.arange(900) % 3
    shares = torch.tensor([0.1, 0.8, 0.4])
    groups = torch.arange(900) / 900 < shares[category]
    corrector = train_corrector(torch.eye(3)[category], groups)
    torch.testing.assert_close(corrector(torch.eye(3))[:, 1], shares, atol=0.04, rtol=0)


def test_constant_inputs_give_the_group_shares() -> None:
    corrector = train_corrector(torch.ones(200, 2), torch.arange(200) < 50)
    torch.testing.assert_close(corrector(torch.ones(1, 2)), torch.tensor([[0.75, 0.25]]), atol=0.02, rtol=0)


def test_cells_are_in_sorted_group_order_with_the_label_fastest() -> None:
    inputs = draw(500)[0]
    corrector = train_corrector(inputs, np.where(inputs[:, 0] > 0, "a", "b"), (inputs[:, 1] > 0).long())
    assert corrector.columns == (("a", 0), ("a", 1), ("b", 0), ("b", 1))
    corners = torch.zeros(4, 5)
    corners[:, :2] = torch.tensor([[1, -1], [1, 1], [-1, -1], [-1, 1]])
    assert corrector(corners).argmax(dim=1).tolist() == [0, 1, 2, 3]


def test_depends_on_the_data_and_seed_alone(corrector: Corrector) -> None:
    inputs, groups, _ = draw(500)
    state = torch.get_rng_state()
    reordered = train_corrector(pd.DataFrame(inputs.flip(0).numpy()), pd.Series(groups.flip(0).numpy()))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(reordered(inputs), corrector(inputs))
    assert not torch.equal(train_corrector(inputs, groups, seed=1)(inputs), corrector(inputs))


def test_a_row_is_answered_alike_in_any_batch_or_precision(corrector: Corrector) -> None:
    inputs = draw(100)[0]
    torch.testing.assert_close(torch.cat([corrector(row) for row in inputs.split(1)]), corrector(inputs))
    torch.testing.assert_close(copy.deepcopy(corrector).float()(inputs), corrector(inputs))
    torch.testing.assert_close(copy.deepcopy(corrector).double()(inputs).float(), corrector(inputs))


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0.0), (1.0, 1e9)])
def test_inputs_may_have_any_scale(scale: float, offset: float) -> None:
    inputs, groups, truth = draw(500)
    inputs = inputs.double() * scale + offset
    assert (train_corrector(inputs, groups)(inputs)[:, 1] - truth).abs().mean() < 0.06


def test_trains_inside_inference_mode_and_autocast(corrector: Corrector) -> None:
    with torch.inference_mode(), torch.autocast("cpu"):
        inputs, groups, _ = draw(500)
        inside = train_corrector(inputs, groups)
    assert torch.equal(inside(inputs), corrector(inputs))


def test_survives_pickling_and_export(corrector: Corrector) -> None:
    inputs = draw(50)[0]
    assert corrector.source is None
    assert torch.equal(pickle.loads(pickle.dumps(corrector))(inputs), corrector(inputs))
    program = torch.export.export(corrector, (inputs[:4],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.testing.assert_close(program.module()(inputs), corrector(inputs))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_runs_in_onnx(corrector: Corrector, tmp_path: Path) -> None:
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    inputs, path = draw(50)[0], str(tmp_path / "corrector.onnx")
    torch.onnx.export(corrector, (inputs[:4],), path, dynamic_shapes=({0: torch.export.Dim("rows")},))
    (output,) = runtime.InferenceSession(path).run(None, {"inputs": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), corrector(inputs))


@pytest.mark.parametrize("layer_shape", [(12,), (3, 4), (3, 2, 2)])
def test_learns_from_a_backbone_layer(layer_shape: tuple[int, ...]) -> None:
    inputs, groups, _ = draw(500, num_features=2)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        backbone = nn.Sequential(
            nn.Linear(2, 12), nn.Unflatten(1, layer_shape), nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 1)
        )
    before = copy.deepcopy(backbone.state_dict())
    corrector = train_corrector(inputs, groups, backbone=backbone, layer="1")
    assert corrector.source == (fingerprint(backbone), "1")
    assert separation(corrector, backbone[:2](inputs).detach(), groups) > 0.25
    assert backbone.training
    torch.testing.assert_close(backbone.state_dict(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": torch.zeros(100)}, r"shape \(rows, features\)"),
        ({"inputs": [["red"]] * 100}, "table of numbers"),
        ({"inputs": torch.full((100, 2), torch.nan)}, "200 missing or infinite values, the first at row 0"),
        ({"inputs": torch.zeros(5, 2)}, "at least 20 rows"),
        ({"groups": [0, 1]}, "each of 100 rows"),
        ({"groups": ["a"] * 100}, "only 'a'"),
        ({"groups": ["a", None] * 50}, "missing"),
        ({"target": torch.linspace(0, 1, 100)}, "target"),
        ({"layer": "0"}, "go together"),
        ({"backbone": nn.Identity()}, "go together"),
        ({"backbone": nn.Sequential(nn.Identity()), "layer": "absent"}, "absent"),
    ],
)
def test_bad_input_is_explained(change: dict[str, Any], message: str) -> None:
    inputs, groups, _ = draw(100)
    with pytest.raises((ValueError, TypeError), match=message):
        train_corrector(**{"inputs": inputs, "groups": groups, **change})


def test_wrong_width_at_prediction_is_explained(corrector: Corrector) -> None:
    with pytest.raises(ValueError, match="4 features, but the corrector was trained on 5"):
        corrector(torch.zeros(3, 4))


def test_a_head_does_not_round_rows_into_other_folds() -> None:
    inputs, groups, _ = draw(300, num_features=30)
    inputs = inputs.double()
    inputs[:, 0] = 1.7e9 + 3600 * inputs[:, 0]  # seconds, which float32 holds in steps of 128
    trained = train_corrector(inputs, groups, seed=np.int64(1))
    assert not torch.equal(trained(inputs.float()), trained(inputs))
    head = FairAveragingHead([lambda rows: rows[:, 1]], task="regression", correctors=[trained])
    assert torch.equal(head.predictions(inputs)[1][0], trained(inputs))


def test_a_corrector_pickled_by_release_0_1_0_gives_its_outputs() -> None:
    saved = torch.load(Path(__file__).parent / "fixtures" / "corrector_version_1.pt", weights_only=False)
    torch.testing.assert_close(saved["corrector"](saved["inputs"]), saved["outputs"])


def test_a_layer_needs_a_module_and_a_seed_a_number() -> None:
    with pytest.raises(TypeError, match=r"is an nn\.Module; got function"):
        train_corrector(*draw(50)[:2], backbone=lambda rows: rows, layer="0")
    with pytest.raises(TypeError, match="`seed` must be a whole number"):
        train_corrector(*draw(50)[:2], seed=None)
