"""One pass under `Trainer.fit`: the result, the Trainer's settings, and the user's models."""

import copy
import logging
import math
import warnings

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning_kit import (
    DECISIONS,
    LIGHTNING_NOISE,
    SCORES,
    Stream,
    assert_same_front,
    decision_gap,
    loader,
    make_module,
    make_nets,
    make_rows,
    raw_preds,
    trainer,
)
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

from fairtorch_avg import (
    DemographicParity,
    DisparateMistreatment,
    FairAveragingHead,
    FairAveragingModule,
    FairnessWarning,
    GoalNotReachable,
    fit_front,
)
from fairtorch_avg.callbacks import ParetoFrontLogger

pytestmark = pytest.mark.filterwarnings(*LIGHTNING_NOISE, "ignore::fairtorch_avg.FairnessWarning")
ROWS, FRESH = make_rows(), make_rows(500, seed=1)
AWARE = DECISIONS | {"group_aware": True}


def fitted(head=SCORES, **options):
    module = make_module(head, **({"max_gap": 0.05} | options))
    trainer().fit(module, loader(*ROWS), loader(*FRESH))
    return module


@pytest.mark.parametrize("head", [DECISIONS, SCORES, AWARE], ids=["decisions", "scores", "group-aware"])
def test_the_module_gives_the_fronts_of_fit_front_and_meets_its_goal(head):
    module = fitted(head)
    front = fit_front(raw_preds(make_nets(), ROWS[0]), *ROWS[1:], DemographicParity(), **head)
    assert_same_front(module.front, front)
    assert_same_front(module.validation_front, front.evaluate(raw_preds(make_nets(), FRESH[0]), *FRESH[1:]))
    assert 0.02 < decision_gap(module.head(ROWS[0], ROWS[2]), ROWS[2]) <= 0.05


def test_the_main_example_warns_of_nothing_and_logs_the_summary(tmp_path, caplog):
    module = make_module(AWARE, max_gap=0.05)
    run = trainer(default_root_dir=tmp_path, logger=True, enable_checkpointing=True, callbacks=[ParetoFrontLogger()])
    with warnings.catch_warnings(), caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"):
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*(LeafSpec|does not have many workers)")
        logging.getLogger("lightning.pytorch.utilities.rank_zero").addHandler(caplog.handler)
        try:
            run.fit(module, loader(*ROWS), loader(*FRESH))
        finally:
            logging.getLogger("lightning.pytorch.utilities.rank_zero").removeHandler(caplog.handler)
    assert str(module.head.summary()) in caplog.text
    assert run.checkpoint_callback.best_model_path.endswith("epoch=0-step=5.ckpt")
    assert run.log_every_n_steps == 50
    assert run.callback_metrics["calibration/rows"] == 600
    gap = decision_gap(module.head(FRESH[0], FRESH[2]), FRESH[2])
    assert run.callback_metrics["validation/gap"] == pytest.approx(gap, abs=1e-6)


def test_validate_test_and_predict_use_the_heads_real_output():
    module, (inputs, target, groups) = fitted(AWARE), make_rows(300, seed=2)
    decisions = module.head(inputs, groups)
    for stage, run in (("validation", trainer().validate), ("test", trainer().test)):
        (figures,) = run(module, loader(inputs, target, groups), verbose=False)
        assert figures[f"{stage}/gap"] == pytest.approx(decision_gap(decisions, groups), abs=1e-6)
        assert figures[f"{stage}/error"] == pytest.approx(float((decisions != target).double().mean()), abs=1e-6)
    assert torch.equal(torch.cat(trainer().predict(module, loader(inputs, target, groups))), decisions)
    with pytest.raises(ValueError, match="`groups` is required"):
        trainer().predict(module, loader(inputs, target))
    blind = fitted()
    for batches in (
        loader(inputs),
        loader(inputs, target),
        [{"inputs": inputs}],
        torch.utils.data.DataLoader(inputs, 64),
    ):
        torch.testing.assert_close(torch.cat(trainer().predict(blind, batches)), blind.head(inputs))


def test_without_a_goal_the_head_waits_and_select_moves_it():
    module = fitted(max_gap=None)
    with pytest.raises(RuntimeError, match=r"module\.select"):
        module.head(ROWS[0])
    for goal in (0.1, 0.02):
        assert module.select(max_gap=goal) is module.head
        assert decision_gap(module.head(ROWS[0]), ROWS[2]) == pytest.approx(goal, rel=1e-3)
        gap = decision_gap(module.head(FRESH[0]), FRESH[2])
        assert module.validation_front.chosen.point["gap"][0] == pytest.approx(gap)


def test_an_unfitted_module_says_so():
    with pytest.raises(RuntimeError, match="no front yet"):
        make_module().select(max_gap=0.1)
    with pytest.raises(RuntimeError, match="no front yet"):
        trainer().validate(make_module(), loader(*ROWS))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1)).double()
        self.rows = 0

    def forward(self, inputs):
        assert not torch.is_grad_enabled()
        self.rows += len(inputs)
        return self.layers(inputs)


@pytest.mark.parametrize("options", [{}, {"max_epochs": 5}, {"val_check_interval": 2}, {"precision": "bf16-true"}])
def test_a_model_in_train_mode_runs_once_per_row_and_is_left_as_it_was(options):
    net, reference = Counting(), Counting().eval()
    net.layers[0].eval().weight.requires_grad_(False)
    before = copy.deepcopy(net)
    module = make_module(SCORES, nets=[net, *make_nets()], max_gap=0.05)
    trainer(**options).fit(module.train(), loader(*ROWS, shuffle=True), loader(*FRESH))
    assert net.rows == 600 + 500
    assert [m.training for m in net.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in net.parameters()] == [p.requires_grad for p in before.parameters()]
    torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)
    preds = raw_preds([reference, *make_nets()], ROWS[0])
    assert_same_front(module.front, fit_front(preds, *ROWS[1:], DemographicParity(), **SCORES), 1e-7)


@pytest.mark.parametrize("options", [{"min_epochs": 3}, {"min_steps": 7}])
def test_more_epochs_count_no_row_twice(options):
    module = make_module(SCORES, max_gap=0.05)
    trainer(max_epochs=3, **options).fit(module, loader(*ROWS), loader(*FRESH))
    assert_same_front(module.front, fitted().front)
    assert module.validation_front.facts["rows"] == 500


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16-true"},
        {"precision": "16-true"},
        {"precision": "bf16-mixed"},
        {"precision": "64-true"},
        {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]},
    ],
    ids=["bf16-true", "16-true", "bf16-mixed", "64-true", "grad-scaler"],
)
def test_the_trainers_precision_changes_nothing(options):
    inputs, _, groups = make_rows(dtype=torch.float32)
    # Half precision would merge these groups, and round the target and the weights.
    columns = {"inputs": inputs, "target": inputs.double().sum(1), "groups": groups + 4096.0}
    stream, results = Stream(**columns, sample_weight=1 + inputs[:, 0].abs()), []
    for run in (trainer(), trainer(**options)):
        plugin, module = run.precision_plugin, make_module({"task": "regression"}, nets=make_nets(torch.float32), lam=1)
        run.fit(module, stream, stream)
        results.append((module.front.weights, module.validation_front.points["error"], run.predict(module, stream)))
        assert run.precision_plugin is plugin
    torch.testing.assert_close(*results, rtol=0, atol=0)


class StopAfterTwo(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        trainer.should_stop = index == 1


@pytest.mark.parametrize(
    ("options", "batches", "rows"),
    [
        ({"max_steps": 2}, loader(*ROWS), 256),
        ({"limit_train_batches": 3}, loader(*ROWS), 384),
        ({"limit_train_batches": 3}, Stream(inputs=ROWS[0], target=ROWS[1], groups=ROWS[2]), 300),
        ({"callbacks": [StopAfterTwo()]}, loader(*ROWS), 256),
        ({}, loader(*ROWS, drop_last=True), 512),
    ],
)
def test_a_shrunken_sample_is_reported(options, batches, rows):
    module = make_module(SCORES, max_gap=0.05)
    with pytest.warns(FairnessWarning, match=f"used {rows} rows"):
        trainer(**options).fit(module, batches, loader(*FRESH))
    assert module.head.summary().record["rows"] == rows
    assert module.validation_front is not None


@pytest.mark.parametrize("options", [{"limit_train_batches": 0}, {"max_epochs": 0}, {"max_steps": 0}])
def test_a_trainer_that_would_fit_nothing_is_refused(options):
    with pytest.raises(ValueError, match="no batch to fit on"):
        trainer(**options).fit(fitted(), loader(*ROWS))


@pytest.mark.filterwarnings("ignore:.*length")
@pytest.mark.parametrize("batches", [[], Stream(target=[])], ids=["sized", "unsized"])
def test_an_empty_loader_never_leaves_an_old_fit_standing_in_silence(batches):
    with pytest.raises(ValueError, match="no batch"):
        trainer().fit(fitted(), batches)


@pytest.mark.parametrize("same_trainer", [False, True])
def test_fitting_again_starts_afresh(same_trainer):
    module, run = make_module(SCORES, max_gap=0.05), trainer()
    run.fit(module, loader(*FRESH), loader(*ROWS))
    (run if same_trainer else trainer(enable_checkpointing=False)).fit(module, loader(*ROWS))
    assert_same_front(module.front, fitted().front)
    assert torch.equal(module.head.weights, fitted().head.weights)


class Fails(Callback):
    def __init__(self, hook, error):
        def fail(trainer, *arguments):
            if not trainer.sanity_checking:
                raise error

        setattr(self, hook, fail)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end", "on_train_end"])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_or_interrupted_fit_leaves_everything_as_it_was(hook, error):
    module = fitted()
    front, outputs = module.front, module.head(ROWS[0])
    run = trainer(callbacks=[Fails(hook, error)], precision="bf16-true")
    with pytest.raises((RuntimeError, SystemExit)):
        run.fit(module, loader(*FRESH), loader(*ROWS))
    assert module.front is front
    assert torch.equal(module.head(ROWS[0]), outputs)
    assert run.precision == "bf16-true"


def test_a_refused_goal_keeps_the_old_head_and_the_new_front():
    module = fitted()
    outputs, again = module.head(ROWS[0]), FairAveragingModule(module.head, DemographicParity(), max_error=0.001)
    run = trainer()
    with pytest.raises(GoalNotReachable) as refusal:
        run.fit(again, loader(*FRESH), loader(*ROWS))
    assert refusal.value.front is again.front
    assert torch.equal(module.head(ROWS[0]), outputs)
    assert decision_gap(again.select(max_gap=0.01)(FRESH[0]), FRESH[2]) <= 0.01


def test_no_value_is_read_between_batches():
    """Reading one would make a GPU wait."""
    reads = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function.__name__ in ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__"):
                reads.append(function.__name__)
            return function(*arguments, **(keywords or {}))

    class Watched(FairAveragingModule):
        def training_step(self, batch, batch_idx):
            with Reads():
                super().training_step(batch, batch_idx)
            counts.append(len(reads))

    counts = []
    trainer().fit(Watched(FairAveragingHead(make_nets(), **SCORES), DemographicParity()), loader(*ROWS))
    assert counts[:4] == [0] * 4
    assert counts[4] > 0


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        (DECISIONS, {"lam": 1}, "no lambda"),
        (DECISIONS, {"max_gap": 0.1, "max_error": 0.2}, "one goal"),
        (DECISIONS, {"min_ratio": 0.8}, "favorable_label"),
        (DECISIONS, {"max_error": 0.2, "confidence": 0.9}, "not `max_error`"),
        (DECISIONS, {"max_gap": 0.1, "confidence": 95}, "`confidence` must be"),
        (DECISIONS, {"threshold": 0.3}, "Pass it to the head"),
        (DECISIONS, {"maxgap": 0.3}, "Unknown option `maxgap`"),
        (DECISIONS, {"seed": 3}, 'belongs to solver="gradient"'),
        (AWARE, {"criterion": DisparateMistreatment()}, "group_aware=True"),
    ],
)
def test_senseless_combinations_are_refused_when_built(head, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_module(head, **options)


LARGE, LARGE_FRESH = make_rows(3000, seed=3), make_rows(4000, seed=4)


@pytest.mark.parametrize(("head", "options"), [(AWARE, {}), (SCORES, {"keep_rows": False})])
def test_confidence_gives_the_head_of_certify_and_none_before(head, options):
    class Early(Callback):
        def on_validation_batch_end(self, trainer, module, *arguments):
            assert not module.head.is_fitted

    module = make_module(head, max_gap=0.1, confidence=0.9, **options)
    trainer(callbacks=[Early()]).fit(module, loader(*LARGE, batch_size=999), loader(*LARGE_FRESH, batch_size=999))
    front = fit_front(raw_preds(make_nets(), LARGE[0]), *LARGE[1:], DemographicParity(), **head)
    fresh = (raw_preds(make_nets(), LARGE_FRESH[0]), *LARGE_FRESH[1:])
    torch.testing.assert_close(module.head.weights, front.certify(*fresh, max_gap=0.1, confidence=0.9).weights)
    module.select(max_gap=0.12)
    torch.testing.assert_close(module.head.weights, front.certify(*fresh, max_gap=0.12, confidence=0.9).weights)


@pytest.mark.parametrize(
    ("options", "validation", "message"),
    [
        ({}, None, "missing or turned off"),
        ({"limit_val_batches": 0}, loader(*FRESH), "missing or turned off"),
        ({"limit_val_batches": 2}, loader(*FRESH), "cut short at 256"),
        ({"limit_val_batches": 1}, Stream(inputs=FRESH[0], target=FRESH[1], groups=FRESH[2]), "cut short at 100"),
        ({}, loader(*FRESH, drop_last=True), "cut short at 384"),
        ({"check_val_every_n_epoch": 2}, loader(*FRESH), "none ran"),
        ({}, loader(*(column.flip(0) for column in ROWS)), "calibration"),
        ({}, loader(*make_rows(80, seed=5)), "rows"),
    ],
)
def test_confidence_never_gives_an_uncertified_head(options, validation, message):
    module = make_module(AWARE, max_gap=0.05, confidence=0.95)
    with pytest.raises(ValueError, match=message):
        trainer(**options).fit(module, loader(*ROWS), validation)
    assert not module.head.is_fitted


def test_figures_are_nan_while_the_head_has_no_weights():
    run = trainer()
    run.fit(make_module(), loader(*ROWS), loader(*FRESH))
    assert math.isnan(run.callback_metrics["validation/gap"])


WEIGHTED = WeightedRandomSampler(1.0 + ROWS[1], 600)


def test_rows_dropped_by_a_sampler_of_whole_batches_are_flagged():
    batches = BatchSampler(range(600), 256, drop_last=True)
    with pytest.warns(FairnessWarning, match="used 512 rows"):
        trainer().fit(make_module(SCORES), loader(*ROWS, batch_size=None, sampler=batches))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": WEIGHTED},
        {"batch_size": 1, "batch_sampler": BatchSampler(WEIGHTED, 128, False)},
        {"batch_size": None, "sampler": BatchSampler(WEIGHTED, 128, False)},
        {"sampler": RandomSampler(range(600), num_samples=1200)},
    ],
)
@pytest.mark.filterwarnings("ignore:.*has shuffling enabled")
def test_a_resampling_loader_is_flagged_and_certifies_nothing(options):
    balanced = loader(*ROWS, **options)
    with pytest.warns(FairnessWarning, match="met on that draw"):
        trainer().fit(make_module(SCORES), balanced)
    with pytest.raises(ValueError, match="each validation row once"):
        trainer().fit(make_module(SCORES, max_gap=0.3, confidence=0.9), loader(*FRESH), balanced)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_workers_that_each_read_everything_are_refused():
    stream = Stream(inputs=ROWS[0], target=ROWS[1], groups=ROWS[2])
    with pytest.raises(ValueError, match="get_worker_info"):
        trainer().fit(make_module(SCORES), torch.utils.data.DataLoader(stream, batch_size=None, num_workers=2))


@pytest.mark.filterwarnings("error:You defined a `validation_step`")
def test_a_validation_loader_is_optional_and_can_come_later():
    module = make_module(SCORES, max_gap=0.3)
    trainer().fit(module, loader(*ROWS))
    with pytest.raises(Exception, match="gradient clipping"):  # raised before `setup`
        trainer(gradient_clip_val=1).fit(module, loader(*ROWS))
    trainer().validate(module, loader(*FRESH), verbose=False)
    assert module.validation_front.facts["rows"] == len(FRESH[0])
