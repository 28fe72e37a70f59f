"""A corrector's parts: folds that are a function of a row, and a small net for each that never sees it."""

from __future__ import annotations

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

NUM_FOLDS = 5
_HIDDEN_UNITS = 32
# Thin enough that no net has to extrapolate, thick enough that float32 rounding moves few rows in 100,000.
_SLABS_PER_QUARTILE_RANGE = 64
_INPUT_LIMIT = 6.0

_BATCH_SIZE = 256
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.3
_MAX_STEPS = 800
_PATIENCE = 5
_MAX_CHECK_ROWS = 6000
_SHARPNESS_GRID = (0.0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.25)


class Folds(nn.Module):
    """Standardises rows, and deals them into folds by thin slabs of a random projection, in float64."""

    centre: Tensor
    scale: Tensor
    direction: Tensor

    def __init__(self, features: Tensor, generator: torch.Generator) -> None:
        super().__init__()
        low, high = features.aminmax(dim=0)
        # Dividing a rare indicator by its standard deviation would make it the loudest input.
        two_valued = ((features == low) | (features == high)).all(dim=0)
        scale = torch.where(two_valued, high - low, features.std(dim=0))
        self.register_buffer("centre", features.mean(dim=0))
        self.register_buffer("scale", torch.where(scale > 0, scale, 1.0))
        direction = torch.randn(features.shape[1], 1, generator=generator, dtype=torch.float64)
        lower, upper = np.quantile((self._standardise(features) @ direction).unique().numpy(), [0.25, 0.75])
        self.register_buffer("direction", direction * _SLABS_PER_QUARTILE_RANGE / float(upper - lower or 1))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standardised rows and an `(n, folds)` mask of each row's fold."""
        standardised = self._standardise(features)
        slab = (standardised @ self.direction.double() + 0.5).floor().long()
        return standardised, slab % NUM_FOLDS == torch.arange(NUM_FOLDS, device=slab.device)

    def _standardise(self, features: Tensor) -> Tensor:
        return ((features - self.centre.double()) / self.scale.double()).clamp(-_INPUT_LIMIT, _INPUT_LIMIT)


class FoldNets(nn.Module):
    """One net per fold, run as one batch: the log prior, plus a linear part and one hidden layer."""

    log_prior: Tensor
    sharpness: Tensor

    def __init__(self, num_features: int, cell_counts: Tensor, generator: torch.Generator) -> None:
        super().__init__()

        def normal(*shape: int, std: float) -> nn.Parameter:
            return nn.Parameter(std * torch.randn(NUM_FOLDS, *shape, generator=generator, dtype=torch.float32))

        num_cells = len(cell_counts)
        self.hidden_weight = normal(num_features, _HIDDEN_UNITS, std=num_features**-0.5)
        self.hidden_bias = normal(1, _HIDDEN_UNITS, std=0.3)
        # Zeros start every net at the prior, so that stopping early shrinks towards it.
        self.output_weight = normal(_HIDDEN_UNITS, num_cells, std=0.0)
        self.output_bias = normal(1, num_cells, std=0.0)
        self.linear_weight = normal(num_features, num_cells, std=0.0)
        self.register_buffer("log_prior", (cell_counts.float() + 0.5).log().log_softmax(dim=0))
        self.register_buffer("sharpness", torch.ones((), dtype=torch.float32))

    def forward(self, standardised: Tensor) -> Tensor:
        """Return every net's logits, `(folds, n, J)`."""
        rows = standardised.to(self.hidden_weight.dtype).expand(NUM_FOLDS, -1, -1)
        hidden = (rows @ self.hidden_weight + self.hidden_bias).relu()
        evidence = hidden @ self.output_weight + rows @ self.linear_weight + self.output_bias
        return self.log_prior + self.sharpness * evidence

    def answer(self, standardised: Tensor, fold: Tensor) -> Tensor:
        """Return each row's logits from the net that was trained without its fold."""
        return (self(standardised) * fold.T.unsqueeze(2)).sum(dim=0)


def train_nets(
    nets: FoldNets, rows: Tensor, fold: Tensor, cells: Tensor, common: Tensor, generator: torch.Generator
) -> FoldNets:
    """Return the running average of the nets at its best out-of-fold loss.

    All nets share one stopping step and one sharpness: two numbers are too few to memorise rows with.
    """
    rows = rows.float()
    may_see = (~fold | common.unsqueeze(1)).T
    check = torch.randperm(len(rows), generator=generator)[:_MAX_CHECK_ROWS]
    steps_per_check = min(max(2 * len(rows) // _BATCH_SIZE, 4), 40)
    # Adam moves each weight at the same speed, so wide inputs would otherwise overshoot at once.
    learning_rate = _LEARNING_RATE * min(1.0, math.sqrt(100 / rows.shape[1]))
    optimizer = torch.optim.AdamW(nets.parameters(), learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    average, best = copy.deepcopy(nets).requires_grad_(False), copy.deepcopy(nets)
    best_loss, best_step = math.inf, 0
    for step in range(1, _MAX_STEPS + 1):
        batch = torch.randint(len(rows), (_BATCH_SIZE,), generator=generator)
        logits = nets(rows[batch]).transpose(1, 2)
        losses = functional.cross_entropy(logits, cells[batch].expand(NUM_FOLDS, -1), reduction="none")
        (losses * may_see[:, batch]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        for averaged, current in zip(average.parameters(), nets.parameters(), strict=True):
            averaged.lerp_(current.detach(), 8 / (step + 7))  # mostly the last eighth of the steps
        if step % steps_per_check == 0:
            loss = _calibrate(average, rows[check], fold[check], cells[check])
            if loss < best_loss:
                best, best_loss, best_step = copy.deepcopy(average), loss, step
            elif step - best_step >= _PATIENCE * steps_per_check:
                break
    return best


def _calibrate(nets: FoldNets, rows: Tensor, fold: Tensor, cells: Tensor) -> float:
    """Set the nets' sharpness (an inverse temperature) to minimise the out-of-fold loss, and return that."""
    nets.sharpness.fill_(1.0)
    evidence = (nets.answer(rows, fold) - nets.log_prior).T
    grid = torch.tensor(_SHARPNESS_GRID, dtype=evidence.dtype)
    logits = nets.log_prior.unsqueeze(1) + grid.view(-1, 1, 1) * evidence
    losses = functional.cross_entropy(logits, cells.expand(len(grid), -1), reduction="none").mean(dim=1)
    nets.sharpness.copy_(grid[losses.argmin()])
    return float(losses.min())
