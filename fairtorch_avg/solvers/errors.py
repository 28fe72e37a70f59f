"""The accuracy term: each row's error, and the least error that ignores the inputs."""

from __future__ import annotations

import torch
from torch import Tensor

from ..criteria.conditioning import quantile_rows
from ..options import HeadOptions
from ..sample import Sample

_SMALLEST_PROBABILITY = 1e-15
_BARRIER = 1e-4


def _chance_of_outcome(outputs: Tensor, outcomes: Tensor) -> Tensor:
    chance = (outputs * outcomes).sum(-1)
    return chance if outputs.shape[-1] > 1 else chance + ((1 - outputs) * (1 - outcomes))[..., 0]


def row_errors(outputs: Tensor, outcomes: Tensor, head: HeadOptions, loss: str) -> Tensor:
    """`(..., n)` errors of `(..., n, width)` outputs."""
    if loss == "log":
        return -_chance_of_outcome(outputs, outcomes).clamp(min=_SMALLEST_PROBABILITY).log()
    residuals = outputs - outcomes
    errors = residuals.abs() if loss == "absolute" else residuals.square()
    if errors.shape[-1] > 1:
        return errors.sum(-1) / (2 if head.output == "decision" else 1)
    if head.threshold != 0.5:
        errors = errors * (2 * (head.threshold + outcomes * (1 - 2 * head.threshold)))
    return errors[..., 0]


def summed_errors(outputs: Tensor, outcomes: Tensor, weight: Tensor | None, head: HeadOptions, loss: str) -> Tensor:
    """The weighted sums of `row_errors`."""
    if head.output != "decision" or head.width > 1:
        errors = row_errors(outputs, outcomes, head, loss)
        return errors.sum(-1) if weight is None else errors @ weight
    # The error is linear in binary decisions, so one product sums it for every head.
    costs, ones = head.threshold - outcomes[:, 0], outcomes.sum() if weight is None else outcomes[:, 0] @ weight
    change = outputs[..., 0] @ (costs if weight is None else costs * weight)
    return 2 * change.add(ones, alpha=1 - head.threshold).clamp(min=0)


def steering_log_loss(outputs: Tensor, scores: Tensor, outcomes: Tensor) -> Tensor:
    """The log loss, continued along its tangent where clipping would leave a confident mistake no gradient."""
    chance = _chance_of_outcome(outputs, outcomes)
    beyond = torch.where(chance > 0, chance, _chance_of_outcome(scores, outcomes).clamp(max=0))
    return -chance.clamp(min=_BARRIER).log() + (_BARRIER - beyond).clamp(min=0) / _BARRIER


def constant_error(sample: Sample, head: HeadOptions, loss: str, mean: Tensor, variance: float) -> float:
    """The error of the best constant; with `positive_rate`, of deciding at random at that rate."""
    shares = mean if head.width > 1 else torch.cat([1 - mean, mean])
    if head.positive_rate is not None:
        return float(head.positive_rate * shares[0] + (1 - head.positive_rate) * shares[1])
    if head.output == "decision" and head.width == 1:
        return 2 * min(head.threshold * float(shares[0]), (1 - head.threshold) * float(shares[1]))
    if head.output == "decision":
        return 1 - float(shares.max())
    if loss == "squared":
        return variance
    if loss == "log":
        return float(torch.special.entr(shares.clamp(min=0)).sum())
    if head.width > 1:
        return 2 * (1 - float(shares.max()))
    ordered, order = sample.require_target().double().sort()
    median = ordered[quantile_rows(order, sample.weight, torch.tensor([0.5]))]
    return float(sample.mean((sample.require_target().double() - median).abs()))
