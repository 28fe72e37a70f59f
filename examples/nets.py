"""A few small, different PyTorch nets that stand in for a user's own trained models."""

from __future__ import annotations

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

_BATCH_SIZE = 128


def train_nets(
    inputs: Tensor | ArrayLike, target: Tensor | ArrayLike, *, task: str, steps: int = 400, seed: int = 0
) -> dict[str, nn.Module]:
    """Train a linear, a wide and a deep net on standardised `inputs`; return them by name, in eval mode.

    Outputs are logits of shape (n, 1) for `task="binary"` and (n, C) for `"multiclass"`, so a head needs
    `from_logits=True`. For `"regression"` they are (n, 1), in the target's units.
    """
    if task not in ("binary", "multiclass", "regression"):
        raise ValueError(f'task must be "binary", "multiclass" or "regression", got {task!r}.')
    rows = torch.asarray(inputs, dtype=torch.float32, copy=True)
    labels = torch.asarray(target, dtype=torch.float32, copy=True)
    centre, scale = (labels.mean(), labels.std()) if task == "regression" else (0.0, 1.0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        nets = _build(rows.shape[1], int(labels.max()) + 1 if task == "multiclass" else 1)
        for net in nets.values():
            _fit(net, rows, (labels - centre) / scale, task, steps)
            _rescale_output(net, centre, scale)
    return {name: net.eval() for name, net in nets.items()}


def _build(num_inputs: int, num_outputs: int) -> dict[str, nn.Sequential]:
    return {
        "linear": nn.Sequential(nn.Linear(num_inputs, num_outputs)),
        "wide": nn.Sequential(nn.Linear(num_inputs, 96), nn.ReLU(), nn.Dropout(0.3), nn.Linear(96, num_outputs)),
        "deep": nn.Sequential(
            nn.Linear(num_inputs, 32), nn.Tanh(), nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, num_outputs)
        ),
    }


def _fit(net: nn.Module, inputs: Tensor, target: Tensor, task: str, steps: int) -> None:
    steps = min(steps, 20 * math.ceil(len(inputs) / _BATCH_SIZE))  # more epochs memorise a small data set
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for batch in torch.randint(len(inputs), (steps, _BATCH_SIZE)):
        _loss(net(inputs[batch]), target[batch], task).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _loss(outputs: Tensor, target: Tensor, task: str) -> Tensor:
    if task == "multiclass":
        return functional.cross_entropy(outputs, target.long())
    if task == "binary":
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], target)
    return functional.mse_loss(outputs[:, 0], target)


@torch.no_grad()
def _rescale_output(net: nn.Sequential, centre: Tensor | float, scale: Tensor | float) -> None:
    weight, bias = net[-1].parameters()
    weight.mul_(scale)
    bias.mul_(scale).add_(centre)
