"""The main job on a real data set: `python -m examples.tabular adult`, or compas, crime, law or oulad.

Adult and COMPAS are binary, OULAD has four classes, and Crime and Law are regressions.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from fairtorch_avg import (
    CalibrationDataModule,
    DemographicParity,
    FairAveragingHead,
    FairAveragingModule,
    GoalNotReachable,
    train_corrector,
)
from fairtorch_avg.callbacks import ParetoFrontLogger

from .datasets import LOADERS
from .nets import train_nets
from .report import compare, quiet_trainer


def decide(outputs: Tensor, task: str) -> Tensor:
    """What a net's user would deploy."""
    if task == "multiclass":
        return outputs.argmax(1)
    return (outputs[:, 0] > 0).long() if task == "binary" else outputs[:, 0].detach()


def main(name: str, max_gap: float = 0.02) -> None:
    data = LOADERS[name]()
    train, calibration, test = data.split()
    inputs = torch.from_numpy(data.encode(train))
    nets = train_nets(inputs[train], data.target[train], task=data.task)
    outputs = {f"{name} net alone": decide(net(inputs[test]), data.task) for name, net in nets.items()}

    num_classes = len(data.classes) if data.task == "multiclass" else None
    options: dict[str, Any] = {} if data.task == "regression" else {"output": "decision", "from_logits": True}
    variants: dict[str, dict[str, Any]] = {
        "blind": {},
        "corrector": {"correctors": [train_corrector(inputs[calibration], data.groups[calibration])]},
        "group-aware": {"group_aware": True},
    }
    rows = CalibrationDataModule(inputs[calibration], data.target[calibration], data.groups[calibration])
    for variant, extras in variants.items():
        head = FairAveragingHead(nets, task=data.task, num_classes=num_classes, **options, **extras)
        module = FairAveragingModule(head, DemographicParity(), max_gap=max_gap)
        logger = TensorBoardLogger("lightning_logs", name=f"{name}/{variant}", default_hp_metric=False)
        try:
            quiet_trainer(logger=logger, callbacks=[ParetoFrontLogger()]).fit(module, datamodule=rows)
        except GoalNotReachable as refusal:
            print(f"The {variant} head was refused. {refusal}")
        else:
            outputs[f"{variant} head"] = head(inputs[test], data.groups[test])  # read only if group-aware

    print(f"{name}, {len(test):,} test rows. The goal was a gap of {max_gap} on the calibration rows.")
    print(compare(outputs, data.target[test], data.groups[test], num_classes))
    print("\nSee the whole trade-off:  tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["adult", "compas", "crime", "law", "oulad"])
    parser.add_argument("--max-gap", type=float, default=0.02)
    main(**vars(parser.parse_args()))
