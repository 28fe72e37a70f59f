"""The main job on generated data: three trained nets become one whose decisions are fair."""

from __future__ import annotations

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from fairtorch_avg import (
    CalibrationDataModule,
    DemographicParity,
    FairAveragingHead,
    FairAveragingModule,
    train_corrector,
)
from fairtorch_avg.callbacks import ParetoFrontLogger

from .nets import train_nets
from .report import compare, quiet_trainer


def applicants(count: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, target and groups. The group shifts one feature that matters and two that do not."""
    generator = torch.Generator().manual_seed(seed)
    groups = torch.randint(2, (count,), generator=generator)
    inputs = torch.randn(count, 6, generator=generator)
    inputs[:, :3] += torch.tensor([0.8, 1.5, 1.5]) * (groups[:, None] - 0.5)
    merit = inputs[:, 0] + inputs[:, 3] + inputs[:, 4] * inputs[:, 5]
    return inputs, (merit + 0.7 * torch.randn(count, generator=generator) > 0).long(), groups


def main() -> None:
    train, calibration, test = applicants(4_000, seed=0), applicants(12_000, seed=1), applicants(20_000, seed=2)
    nets = train_nets(*train[:2], task="binary")
    decisions = {f"{name} net alone": (net(test[0])[:, 0] > 0).long() for name, net in nets.items()}

    # A corrector is a small model of the group given the inputs. Neither head reads the group when it predicts.
    corrector = train_corrector(calibration[0], calibration[2])
    for name, correctors in {"head": [], "head with a corrector": [corrector]}.items():
        head = FairAveragingHead(nets, task="binary", output="decision", from_logits=True, correctors=correctors)
        module = FairAveragingModule(head, DemographicParity(), max_gap=0.02)
        logger = TensorBoardLogger("lightning_logs", name="demo", default_hp_metric=False)
        trainer = quiet_trainer(logger=logger, callbacks=[ParetoFrontLogger()])
        trainer.fit(module, datamodule=CalibrationDataModule(*calibration))
        decisions[name] = head(test[0])

    print("On 20,000 test rows. The gap is between the groups' shares of positive decisions; the goal was 0.02.")
    print(compare(decisions, *test[1:]))
    print("\nSee the whole trade-off:  tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()
