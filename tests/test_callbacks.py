import csv
import math

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning_kit import DECISIONS, LIGHTNING_NOISE, SCORES, Stream, loader, make_module, make_nets, make_rows, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fairtorch_avg import DemographicParity, EqualizedOdds, FairnessWarning, GoalNotReachable
from fairtorch_avg.callbacks import FairnessMonitor, ParetoFrontLogger

pytestmark = pytest.mark.filterwarnings(*LIGHTNING_NOISE, "ignore::fairtorch_avg.FairnessWarning")
ROWS, FRESH = make_rows(), make_rows(500, seed=1)
INPUTS, TARGET, GROUPS = ROWS
FEW = {"lambdas": [0.01, 1]}


def by_hand(outputs, target, groups, pair=(0, 1)):
    outputs, target, (first, second) = (
        np.asarray(outputs, float),
        np.asarray(target),
        (np.asarray(groups) == g for g in pair),
    )
    misses, both = np.abs(outputs - target), first | second
    gaps = [abs(outputs[first & (target == y)].mean() - outputs[second & (target == y)].mean()) for y in (0, 1)]
    return {
        "DI": outputs[first].mean() / outputs[second].mean(),
        "DMR": misses[first].mean() / misses[second].mean(),
        "MLF": 1 - np.average(gaps, weights=np.bincount(target[both])),
    }


def test_tensorboard_gets_figures_scalars_and_a_csv(tmp_path):
    module, logger = make_module(DECISIONS, max_gap=0.1), TensorBoardLogger(tmp_path)
    callback = ParetoFrontLogger({"positives": lambda preds, target: preds.mean()})
    trainer(logger=logger, callbacks=[callback]).fit(module, loader(*ROWS), loader(*FRESH))
    events = EventAccumulator(logger.log_dir).Reload()
    assert set(events.Tags()["images"]) == {"pareto/front", "pareto/weights"}
    assert "pareto/summary/text_summary" in events.Tags()["tensors"]
    table = pd.read_csv(f"{logger.log_dir}/pareto_front.csv", index_col=["rows", "point"])
    for name, front in (("calibration", module.front), ("validation", module.validation_front)):
        np.testing.assert_allclose(table.loc[name, "gap"], front.points["gap"])
        for column in ("error", "gap", "DI", "MLF", "DMR", "positives"):
            logged = {event.step: event.value for event in events.Scalars(f"front_{name}/{column}")}
            assert logged == pytest.approx(table.loc[name, column].dropna().to_dict(), abs=1e-6)


def test_a_refused_goal_still_logs_the_front_under_any_logger(tmp_path):
    logger = CSVLogger(tmp_path)
    with pytest.raises(GoalNotReachable):
        trainer(logger=logger, callbacks=[ParetoFrontLogger()]).fit(
            make_module(SCORES, max_error=0.001, **FEW), loader(*ROWS)
        )
    assert len(pd.read_csv(f"{logger.log_dir}/pareto_front.csv")) == 2
    assert pd.read_csv(f"{logger.log_dir}/metrics.csv")["front_calibration/gap"].count() == 2


def test_without_a_logger_files_go_only_where_asked(tmp_path):
    for callback, count in ((ParetoFrontLogger(), 0), (ParetoFrontLogger(directory=tmp_path), 3)):
        run = trainer(default_root_dir=tmp_path, callbacks=[callback])
        run.fit(make_module(SCORES, keep_rows=False, **FEW), loader(*ROWS))
        assert len(list(tmp_path.iterdir())) == count


def test_the_papers_metrics_compare_the_named_pair_and_names_stay_text(tmp_path):
    names = np.array(["=1+1", "x;=2+2", "$a^^$\n@b"])[GROUPS + (INPUTS[:, 2] > 0)]
    module = make_module(SCORES | {"output": "probability"}, lam=1, lambdas=[1])
    pair = ("x;=2+2", "=1+1")
    callback = ParetoFrontLogger({"=cmd": lambda preds, target: 0}, pair=pair, directory=tmp_path)
    trainer(callbacks=[callback]).fit(module, Stream(inputs=INPUTS, target=TARGET, groups=names))
    expected = by_hand(module.head(INPUTS), TARGET, names, pair)
    assert pd.read_csv(tmp_path / "pareto_front.csv").loc[0, list(expected)].to_dict() == pytest.approx(expected)
    for delimiter in ",;":
        with (tmp_path / "pareto_front.csv").open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert any("cmd" in cell for cell in cells)
        assert not any(cell.startswith(("=", "@", "+")) for cell in cells)


def class_nets():
    return [lambda x: x[:, :3], lambda x: x[:, 1:]]


@pytest.mark.parametrize(
    ("head", "criterion", "change", "columns"),
    [
        ({"task": "regression"}, None, {"target": INPUTS[:, 0], "sample_weight": TARGET + 0.5}, 3),
        (SCORES | {"task": "multiclass", "num_classes": 3}, None, {"target": INPUTS[:, :3].argmax(1)}, 2),
        (SCORES, None, {"groups": GROUPS + TARGET}, 0),
        (SCORES, DemographicParity(grouping="membership"), {"groups": {"a": GROUPS, "b": TARGET}}, 0),
    ],
    ids=["weighted regression", "multiclass", "three groups", "overlapping groups"],
)
def test_the_logger_takes_any_fit(tmp_path, head, criterion, change, columns):
    module = make_module(head, criterion, class_nets() if "num_classes" in head else None, **FEW)
    batches = Stream(**{"inputs": INPUTS, "target": TARGET, "groups": GROUPS} | change)
    trainer(callbacks=[ParetoFrontLogger(directory=tmp_path)]).fit(module, batches)
    assert len({"DI", "MLF", "DMR"} & set(pd.read_csv(tmp_path / "pareto_front.csv"))) == columns


class Classifier(L.LightningModule):
    def __init__(self, returns_preds=False, scale=1.0):
        super().__init__()
        self.net, self.returns_preds, self.scale, self.calls = make_nets()[0], returns_preds, scale, 0

    def forward(self, inputs):
        self.calls += 1
        return self.net(inputs) * self.scale

    def training_step(self, batch):
        return torch.nn.functional.binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1].double())

    def validation_step(self, batch):
        return {"preds": self(batch[0])} if self.returns_preds else torch.zeros(len(batch[0]))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


@pytest.mark.parametrize("returns_preds", [False, True])
@pytest.mark.parametrize("output", ["decision", "probability"])
def test_the_monitor_logs_each_epochs_figures_for_any_module(returns_preds, output):
    module = Classifier(returns_preds)
    run = trainer(max_epochs=2, callbacks=[FairnessMonitor(task="binary", from_logits=True, output=output)])
    run.fit(module, loader(*FRESH), loader(*ROWS))
    outputs = module(INPUTS).detach()[:, 0].sigmoid()
    outputs = (outputs > 0.5).double() if output == "decision" else outputs
    expected = by_hand(outputs, TARGET, GROUPS)
    expected["gap"] = float(outputs[GROUPS == 1].mean() - outputs[GROUPS == 0].mean())
    expected["error"] = float((outputs - TARGET).square().mean())
    assert {name: float(run.callback_metrics[f"validation_fairness/{name}"]) for name in expected} == pytest.approx(
        expected
    )
    module.calls = 0
    assert run.test(module, loader(*ROWS), verbose=False)[0]["test_fairness/gap"] == pytest.approx(expected["gap"])
    assert module.calls == 5


def monitored(module, rows=ROWS, **options):
    monitor = FairnessMonitor(**{"task": "binary", "from_logits": True} | options)
    return trainer(callbacks=[monitor]).validate(module, loader(*rows), verbose=False)[0]


def test_the_monitor_gives_nan_for_what_is_undefined():
    for figures in (monitored(Classifier(), (INPUTS, TARGET, GROUPS * 0)), monitored(Classifier(scale=math.nan))):
        assert math.isnan(figures["validation_fairness/gap"])
        assert math.isnan(figures["validation_fairness/DI"])
    with pytest.warns(FairnessWarning, match="`pair` names 7"):
        assert math.isnan(monitored(Classifier(), pair=(0, 7))["validation_fairness/DI"])


def test_the_monitor_takes_a_criterion_and_any_batch():
    def reorder(batch):
        return batch[0], batch[2], batch[1]

    figures = monitored(Classifier(), (INPUTS, GROUPS, TARGET), criterion=EqualizedOdds(), unpack_batch=reorder)
    rates = pd.Series(Classifier()(INPUTS)[:, 0] > 0).groupby([TARGET.numpy(), GROUPS.numpy()]).mean().unstack()
    assert figures["validation_fairness/gap"] == pytest.approx((rates[0] - rates[1]).abs().max())


def test_two_monitors_keep_their_figures_apart():
    criteria = DemographicParity(), EqualizedOdds()
    monitors = [FairnessMonitor(task="binary", from_logits=True, criterion=criterion) for criterion in criteria]
    (both,) = trainer(callbacks=monitors).validate(Classifier(), loader(*ROWS), verbose=False)
    alone = [monitored(Classifier(), criterion=criterion)["validation_fairness/gap"] for criterion in criteria]
    assert alone[0] != alone[1]
    assert [both["validation_fairness/gap"], both["validation_fairness_2/gap"]] == alone


def test_misuse_is_named():
    with pytest.raises(TypeError, match="Put it in a list"):
        ParetoFrontLogger(len)
    with pytest.raises(ValueError, match="from_logits=True"):
        monitored(Classifier(), from_logits=False)
    with pytest.raises(ValueError, match="two different groups"):
        ParetoFrontLogger(pair="ab")
    with pytest.raises(TypeError, match="needs a FairAveragingModule"):
        trainer(callbacks=[ParetoFrontLogger()]).fit(Classifier(), loader(*ROWS))
    with pytest.raises(ValueError, match="keep_rows=False"):
        trainer(callbacks=[ParetoFrontLogger([len])]).fit(make_module(SCORES, keep_rows=False), loader(*ROWS))
