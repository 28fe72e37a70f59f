"""Conditional fairness for a regression (Law): as a head, as a penalty in your own loop, and from a checkpoint.

Predicted grades should not differ by race among students of the same family income band and age.
"""

from __future__ import annotations

import copy
import subprocess
import sys
from pathlib import Path

import torch
from torch.nn import functional

from fairtorch_avg import (
    CalibrationDataModule,
    DemographicParity,
    Discrete,
    FairAveragingHead,
    FairAveragingModule,
    Kernel,
    train_corrector,
)
from fairtorch_avg.metrics.functional import fairness_gap

from .datasets import load_law
from .nets import train_nets
from .report import quiet_trainer

FOLDER = Path("outputs/research")
CRITERION = DemographicParity(given=[Discrete(), Kernel()])


def main(reload: bool = False) -> None:
    data = load_law()
    train, calibration, test = data.split()
    inputs, target = torch.from_numpy(data.encode(train)), torch.tensor(data.target, dtype=torch.float32)
    groups, covariates = data.groups, data.frame[["fam_inc", "age"]].to_numpy()

    def show(name: str, preds: torch.Tensor) -> None:
        gap = fairness_gap(preds, None, groups[test], covariates[test], criterion=CRITERION)
        print(
            f"{name:32} test MSE {functional.mse_loss(preds, target[test]):.4f}, conditional gap {gap:.4f}", flush=True
        )

    if reload:
        models = torch.load(FOLDER / "models.pt", weights_only=False)  # a pickle, written below
        module = FairAveragingModule.load_from_checkpoint(FOLDER / "head.ckpt", **models)
        show("head, in a new process", module(inputs[test]))
        return

    nets = train_nets(inputs[train], target[train], task="regression")
    show("deep net alone", nets["deep"](inputs[test])[:, 0].detach())

    # The criterion is also a loss.
    torch.manual_seed(0)
    net = copy.deepcopy(nets["deep"])
    optimizer = torch.optim.Adam(net.parameters(), lr=0.002)
    for rows in train[torch.randint(len(train), (200, 1024))]:
        preds = net(inputs[rows])[:, 0]
        loss = functional.mse_loss(preds, target[rows]) + 2 * CRITERION(preds, None, groups[rows], covariates[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    show("deep net tuned with the penalty", net(inputs[test])[:, 0].detach())

    models = {"backbones": nets, "correctors": [train_corrector(inputs[calibration], groups[calibration])]}
    module = FairAveragingModule(FairAveragingHead(**models, task="regression"), CRITERION, lam=0.5)
    columns = inputs[calibration], target[calibration], groups[calibration]
    trainer = quiet_trainer()
    trainer.fit(module, datamodule=CalibrationDataModule(*columns, covariates=covariates[calibration]))
    show("head", module(inputs[test]))

    # A checkpoint holds the head and its front, but not the models.
    trainer.save_checkpoint(FOLDER / "head.ckpt")
    torch.save(models, FOLDER / "models.pt")
    subprocess.run([sys.executable, "-m", "examples.research", "--reload"], check=True)


if __name__ == "__main__":
    main(reload="--reload" in sys.argv)
