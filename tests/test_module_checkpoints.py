"""Checkpoints hold the fit and no rows, and never pass half a fit off as a whole one."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_kit import (
    DECISIONS,
    LIGHTNING_NOISE,
    SCORES,
    assert_same_front,
    decision_gap,
    loader,
    make_module,
    make_nets,
    make_rows,
    trainer,
)

from fairtorch_avg import DemographicParity, EqualizedOdds, FairAveragingModule

pytestmark = pytest.mark.filterwarnings(
    *LIGHTNING_NOISE,
    "ignore::fairtorch_avg.FairnessWarning",
    "ignore:.*(exists and is not empty|ModelCheckpoint with manual|when using `ckpt_path`)",
)
ROWS, FRESH = make_rows(), make_rows(500, seed=1)
load = FairAveragingModule.load_from_checkpoint


def save(folder, module, rows=ROWS, fresh=FRESH, **options):
    saver = ModelCheckpoint(folder, "{step}", **options)
    trainer(enable_checkpointing=True, callbacks=[saver]).fit(module, loader(*rows), loader(*fresh))
    return saver.best_model_path


def corrector(inputs):
    return (3 * inputs[:, 3] - 4.5).sigmoid()


def test_a_checkpoint_restores_everything_but_the_models(tmp_path):
    criterion = DemographicParity() + 0.5 * EqualizedOdds()
    module = make_module(DECISIONS | {"correctors": [corrector]}, criterion, max_gap=0.15, min_group_size=5)
    loaded = load(save(tmp_path, module), backbones=make_nets(), correctors=[corrector])
    assert torch.equal(loaded.head(FRESH[0]), module.head(FRESH[0]))
    assert str(loaded.head.summary()) == str(module.head.summary())
    assert loaded.plan == module.plan
    assert_same_front(loaded.front, module.front)
    assert_same_front(loaded.validation_front, module.validation_front)
    (figures,) = trainer().test(loaded, loader(*FRESH), verbose=False)
    assert figures["test/gap"] == pytest.approx(module.validation_front.chosen.point["gap"][0], abs=1e-6)


def test_no_copy_of_a_module_grows_with_the_rows(tmp_path):
    sizes = []
    for count in (500, 5000):
        module = make_module(SCORES, max_gap=0.05)
        state = torch.load(
            save(tmp_path / str(count), module, make_rows(count), make_rows(count, 1)), weights_only=True
        )
        sizes.append((len(pickle.dumps(state)), len(pickle.dumps(module))))
        for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module).half()):
            assert torch.equal(twin.head(FRESH[0]), module.head(FRESH[0]))
    assert sizes[1] == pytest.approx(sizes[0], abs=1000)


def test_another_goal_needs_no_data(tmp_path):
    path = save(tmp_path, make_module(SCORES))
    for head in (
        load(path, backbones=make_nets()).select(max_gap=0.05),
        load(path, backbones=make_nets(), max_gap=0.05).head,
    ):
        assert 0.04 < decision_gap(head(ROWS[0]), ROWS[2]) <= 0.05


@pytest.mark.parametrize("goal", [None, 0.05])
def test_other_models_are_refused_even_before_a_goal_is_chosen(tmp_path, goal):
    path = save(tmp_path, make_module(SCORES, max_gap=goal))
    with pytest.raises(ValueError, match="in another order"):
        load(path, backbones=make_nets()[::-1])
    with pytest.raises(TypeError, match="`backbones` is required"):
        load(path)
    assert load(path, backbones=make_nets()[::-1], verify=False).front is not None


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize("step", [2, 5, None])
def test_resuming_gives_the_whole_fit(tmp_path, step, epochs):
    module, resumed = make_module(SCORES, max_gap=0.05), make_module(SCORES, max_gap=0.05)
    path = save(tmp_path, module, **({"every_n_train_steps": 1, "save_top_k": -1} if step else {}))
    path = tmp_path / f"step={step}.ckpt" if step else path
    trainer(max_epochs=epochs).fit(resumed, loader(*ROWS), loader(*FRESH), ckpt_path=path, weights_only=True)
    assert_same_front(resumed.front, module.front)
    assert_same_front(resumed.validation_front, module.validation_front)
    assert torch.equal(resumed.head.weights, module.head.weights)


def test_resuming_with_another_goal_meets_that_goal(tmp_path):
    path, stricter = save(tmp_path, make_module(SCORES, max_gap=0.1)), make_module(SCORES, max_gap=0.01)
    trainer().fit(stricter, loader(*ROWS), ckpt_path=path)
    assert decision_gap(stricter.head(ROWS[0]), ROWS[2]) <= 0.01


def test_a_loaded_module_certifies_only_once_it_has_rows(tmp_path):
    fresh = make_rows(3000, seed=4)
    loaded = load(save(tmp_path, make_module(SCORES, max_gap=0.1, confidence=0.9), fresh=fresh), backbones=make_nets())
    assert "certificate" in loaded.head.summary().record
    with pytest.raises(RuntimeError, match="holds none"):
        loaded.select(max_gap=0.12)
    trainer().validate(loaded, loader(*fresh), verbose=False)
    assert "certificate" in loaded.select(max_gap=0.12).summary().record


def test_a_version_1_checkpoint_still_opens_whole():
    backbones = [lambda inputs: inputs[:, 0], lambda inputs: inputs[:, 1]]
    module = load(Path(__file__).parent / "fixtures" / "module_version_1.ckpt", backbones=backbones)
    assert module.head.summary().record["goal"] == "max_gap=0.05"
    assert module.head.summary().record["after"]["gap"] <= 0.05
    assert len(module.validation_front.to_frame()) == len(module.front.to_frame()) > 5

    head = module.select(max_gap=0.1)
    assert 0.05 < head.summary().record["after"]["gap"] <= 0.1
    logits = torch.linspace(-3, 3, 60).reshape(2, 30).T
    members = torch.cat([logits.sigmoid(), torch.tensor([0.0, 1.0]).expand(30, 2)], 1).double()
    assert head(logits).tolist() == (members @ head.weights > 0.5).tolist()
