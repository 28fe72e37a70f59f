"""Small models, rows and Trainers for the tests that run under Lightning."""

import lightning as L
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fairtorch_avg import DemographicParity, FairAveragingHead, FairAveragingModule

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
DECISIONS = {"task": "binary", "output": "decision", "from_logits": True}
SCORES = {"task": "binary", "output": "score", "from_logits": True}
# Lightning's remarks on the tests' own loaders and on its own use of torch.
LIGHTNING_NOISE = ("ignore:.*LeafSpec", "ignore:.*does not have many workers")


def trainer(**options):
    return L.Trainer(**({"max_epochs": 1, "accelerator": "cpu", "devices": 1} | QUIET | options))


def make_rows(size=600, seed=0, dtype=torch.float64):
    """Inputs whose last column nearly gives the group away, a binary target, and two groups."""
    generator = torch.Generator().manual_seed(seed)
    groups = torch.randint(2, (size,), generator=generator)
    inputs = torch.randn(size, 4, generator=generator, dtype=torch.float64)
    inputs += groups[:, None] * torch.tensor([0.5, 0.3, 0.0, 3.0])
    noise = torch.randn(size, generator=generator, dtype=torch.float64)
    return inputs.to(dtype), (inputs[:, :3].sum(1) + noise > 0.4).long(), groups


def make_nets(dtype=torch.float64):
    nets = [nn.Linear(4, 1, bias=False, dtype=dtype) for _ in range(3)]
    for net, weight in zip(nets, ([1.5, 1.5, 1.5, -0.1], [2.0, 0.5, 1.0, 0.0], [0.1, 0.0, 0.2, 1.0]), strict=True):
        net.weight.data = torch.tensor([weight], dtype=dtype)
    return nets


def make_module(head_options=DECISIONS, criterion=None, nets=None, **options):
    head = FairAveragingHead(nets or make_nets(), **head_options)
    return FairAveragingModule(head, criterion or DemographicParity(), **options)


def loader(*columns, batch_size=128, **options):
    return DataLoader(TensorDataset(*columns), batch_size=batch_size, **options)


def raw_preds(nets, inputs):
    with torch.no_grad():
        return torch.stack([net(inputs) for net in nets], 1)


def take(values, rows):
    return {key: take(part, rows) for key, part in values.items()} if isinstance(values, dict) else values[rows]


class Stream(IterableDataset):
    """Mapping batches, from a loader that has no length."""

    def __init__(self, batch_size=100, **columns):
        self.columns, self.batch_size = columns, batch_size

    def __iter__(self):
        for start in range(0, len(self.columns["target"]), self.batch_size):
            yield take(self.columns, slice(start, start + self.batch_size))


def assert_same_front(found, expected, tolerance=1e-9):
    assert found.members == expected.members
    assert found.facts["rows"] == expected.facts["rows"]
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), rtol=tolerance, atol=tolerance)


def decision_gap(decisions, groups):
    return float(np.ptp([decisions[groups == group].double().mean() for group in groups.unique()]))
