"""The jobs of test_distributed.py. Run as a script, Lightning launches the second process."""

import json
import sys
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning_kit import DECISIONS, SCORES, Stream, loader, make_module, make_nets, make_rows, take, trainer
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from fairtorch_avg import CalibrationDataModule, EqualizedOdds
from fairtorch_avg.callbacks import FairnessMonitor, ParetoFrontLogger

ROWS, FRESH = make_rows(641), make_rows(1501, seed=1)  # in batches of 64, the padding is a batch by itself
AWARE = {"group_aware": True}
LAMBDAS = {"lambdas": [0.001, 0.1, 10], "lam": 0.1}


class Split(Stream):
    """Unevenly: the process of rank `light` gets one batch, and never sees the group "late"."""

    def __init__(self, rows, light):
        inputs, _, groups = rows
        names = np.where(np.arange(len(groups)) > 500, "late", np.where(groups, "a", "b"))
        super().__init__(inputs=inputs, target=inputs[:, :2].sum(1) + 50, groups=names)
        self.light = light

    def __iter__(self):
        columns = self.columns
        if Split.distributed:
            columns = take(columns, slice(70) if torch.distributed.get_rank() == self.light else slice(70, None))
        return iter(Stream(**columns))


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_nets()[0]

    def validation_step(self, batch):
        return {"preds": self.net(batch[0])}


def fit(new_trainer, module, *loaders, **options):
    run = new_trainer(**options)
    run.fit(module, *loaders)
    fronts = [front.to_frame() for front in (module.front, module.validation_front) if front is not None]
    return {
        "rows": [front.facts["rows"] for front in (module.front, module.validation_front) if front is not None],
        "numbers": [
            *(value for frame in fronts for value in frame.to_numpy(float).ravel().tolist()),
            *module.head.weights.tolist(),
            *(float(value) for _, value in sorted(run.callback_metrics.items())),
        ],
    }


def results(new_trainer, folder):
    def shuffled(rows):
        return loader(*rows, batch_size=64, shuffle=True)

    five = (ROWS[0][:5], torch.tensor([0, 1, 1, 0, 1]), torch.tensor([0, 1, 0, 1, 0]))  # rank 0 sees group 0 alone
    whole_batches = DataLoader(list(loader(*ROWS)) + list(loader(*FRESH))[:1], batch_size=None)
    logged = {"logger": CSVLogger(folder, version=0), "callbacks": [ParetoFrontLogger()]}
    found = {
        "decisions": fit(
            new_trainer, make_module(DECISIONS | AWARE, max_gap=0.05), shuffled(ROWS), loader(*FRESH), **logged
        ),
        "certified": fit(new_trainer, make_module(SCORES, max_gap=0.1, confidence=0.9), shuffled(ROWS), loader(*FRESH)),
        "five rows": fit(
            new_trainer, make_module(SCORES, min_group_size=1, shrinkage=0.1, **LAMBDAS), loader(*five), loader(*five)
        ),
        "whole batches": fit(new_trainer, make_module(SCORES, **LAMBDAS), whole_batches),
        "data module": fit(new_trainer, make_module(SCORES, **LAMBDAS), CalibrationDataModule(*ROWS, batch_size=50)),
        "streamed": fit(
            new_trainer,
            make_module(SCORES, EqualizedOdds(), keep_rows=False, **LAMBDAS),
            shuffled(ROWS),
            loader(*FRESH),
        ),
    }
    for light, keep_rows in enumerate((True, False)):
        module = make_module({"task": "regression"} | AWARE, keep_rows=keep_rows, **LAMBDAS)
        found[f"uneven, keep_rows={keep_rows}"] = fit(new_trainer, module, Split(ROWS, light), Split(FRESH, 1 - light))
    monitor = FairnessMonitor(task="binary", from_logits=True)
    (figures,) = new_trainer(callbacks=[monitor]).validate(Plain(), loader(*ROWS), verbose=False)
    found["monitor"] = {"rows": sorted(figures), "numbers": [value for _, value in sorted(figures.items())]}
    return found


def refusals(new_trainer):
    torch.manual_seed(torch.distributed.get_rank())
    cases = {
        "iterable": (Stream(inputs=ROWS[0], target=ROWS[1], groups=ROWS[2]), {}),
        "no sampler": (loader(*ROWS, shuffle=True), {"use_distributed_sampler": False}),
        "random sampler": (DataLoader(TensorDataset(*ROWS), 64, sampler=SubsetRandomSampler(range(600))), {}),
    }
    messages = {}
    for name, (batches, options) in cases.items():
        try:
            new_trainer(**options).fit(make_module(SCORES), batches)
        except ValueError as error:
            messages[name] = str(error)
    return messages


Split.distributed = __name__ == "__main__"

if __name__ == "__main__":
    warnings.simplefilter("ignore")

    def two_processes(**options):
        return trainer(devices=2, strategy="ddp", **options)

    found = results(two_processes, sys.argv[1]) | {"refusals": refusals(two_processes)}
    Path(sys.argv[1], f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
