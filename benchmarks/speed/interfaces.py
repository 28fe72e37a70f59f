"""The Trainer, the served head, metrics, losses and evidence."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

import fairtorch_avg as fa
from benchmarks.speed.data import generate
from benchmarks.speed.timing import Race
from fairtorch_avg.metrics import DisparateImpact, FairnessGap

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def backbones() -> Iterator[Race]:
    torch.manual_seed(0)
    nets = [
        nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)).eval()
        for _ in range(5)
    ]
    groups = torch.randint(2, (200_000,))
    inputs = torch.randn(200_000, 64) + 0.1 * groups[:, None]
    with torch.no_grad():
        signal = nets[0](inputs)[:, 0]
    target = (signal - signal.mean() + signal.std() * torch.randn(200_000) > 0).long()
    batches = list(zip(*(column.split(1024) for column in (inputs, target, groups)), strict=True))
    loader: Any = torch.utils.data.DataLoader(batches, batch_size=None)
    head = fa.FairAveragingHead(nets, task="binary", output="decision", from_logits=True)

    @torch.no_grad()
    def run_nets(rows: Tensor) -> list[Tensor]:
        return [net(rows) for net in nets]

    def fit() -> None:
        quiet = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        L.Trainer(max_epochs=1, **quiet).fit(fa.FairAveragingModule(head, fa.DemographicParity(), max_gap=0.02), loader)

    bare = {"bare no-grad loop": lambda: [run_nets(batch[0]) for batch in loader]}
    yield Race("`Trainer.fit`, 5 MLPs, 200,000 rows", fit, bare, 1 / 1.3)
    for size, allowed in [(1024, 1.05), (1, 1.5)]:
        alone = {"backbones alone": partial(run_nets, inputs[:size])}
        yield Race(f"The head's forward, batch {size:,}", partial(head, inputs[:size]), alone, 1 / allowed)


def metrics() -> Iterator[Race]:
    from torchmetrics.classification import BinaryFairness

    for size in (256, 1_000_000):
        preds, target, groups = map(torch.from_numpy, generate(size, 1))
        batch = (preds[:, 0] > 0.5).float(), target, groups
        for name, metric in [("DI", DisparateImpact()), ("EO gap", FairnessGap(fa.EqualizedOdds(task="binary")))]:
            peer = {"BinaryFairness": partial(BinaryFairness(2).update, *batch)}
            yield Race(f"{name} metric update, {size:,} rows", partial(metric.update, *batch), peer, 2)


def losses() -> Iterator[Race]:
    from fairret.loss import NormLoss
    from fairret.statistic import FalsePositiveRate, PositiveRate, StackedLinearFractionalStatistic, TruePositiveRate

    preds, target, groups = map(torch.from_numpy, generate(1024, 1))
    logits = preds.float().logit().requires_grad_()
    one_hot, labels = nn.functional.one_hot(groups).float(), target.float()[:, None]
    odds = StackedLinearFractionalStatistic(TruePositiveRate(), FalsePositiveRate())
    for name, criterion, peer, extra in [
        ("DP", fa.DemographicParity(), NormLoss(PositiveRate()), ()),
        ("EO", fa.EqualizedOdds(task="binary"), NormLoss(odds), (labels,)),
    ]:
        yield Race(
            f"{name} loss, forward and backward, batch 1,024",
            lambda criterion=criterion: criterion(logits.sigmoid(), target, groups).backward(),
            {"fairret": lambda peer=peer, extra=extra: peer(logits, one_hot, *extra).backward()},
            2,
        )


def evidence() -> Iterator[Race]:
    from fairlearn.metrics import MetricFrame, selection_rate

    options = {"task": "binary", "output": "decision", "group_aware": True}
    front, fresh = fa.fit_front(*generate(22_000), fa.DemographicParity(), **options), generate(9_000, seed=1)
    head = front.select(max_gap=0.02)
    decisions = head(fresh.preds, fresh.groups).numpy()

    def resample() -> None:
        rows = {"y_true": fresh.target, "y_pred": decisions, "sensitive_features": fresh.groups}
        MetricFrame(metrics=selection_rate, **rows, n_boot=1000, ci_quantiles=[0.025, 0.975]).difference_ci()

    for name, job in {
        "Intervals for a whole front": lambda: front.evaluate(*fresh).to_frame(confidence=0.95),
        "`certify`": lambda: front.certify(*fresh, max_gap=0.05),
        "`audit`": lambda: fa.audit(head, *fresh, max_gap=0.05),
    }.items():
        yield Race(f"{name}, 9,000 rows", job, {"MetricFrame for one head, 1,000 resamples": resample}, 100)
