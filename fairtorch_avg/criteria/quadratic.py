"""The common training loss, with its gradient in closed form.

For a plain mean over unweighted rows that each lie in one cell, the squared penalty is a quadratic form v'Qv in the
rows' values. One product Qv then gives both the loss and its gradient, in a third of the time that autograd takes
to retrace the general route.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .part import Part


def applies(part: Part) -> bool:
    placement = part.cells.placement
    return placement.share is None and placement.weight is None and not placement.is_kernel


def squared_penalty(part: Part, values: Tensor) -> Tensor:
    """The loss for `(n, K)` values, debiased if the notion says so."""
    if torch._C._are_functorch_transforms_active():
        # torch.func needs a slower kind of autograd.Function, and can differentiate the product by itself.
        return _product(part, values)[1]
    return _QuadraticForm.apply(values, part)


def _product(part: Part, values: Tensor) -> tuple[Tensor, Tensor]:
    """Qv and v'Qv."""
    placement, rows, unbiased = part.cells.placement, part.cells.mass, part.notion.unbiased
    centred = values - values[:1]  # Q ignores a shift, and rounding does not
    fewest = 2 if unbiased else 1
    usable = rows * part.included[:, None, :, None] >= fewest
    groups = usable.sum(-2, keepdim=True)
    share = rows.sum(-2, keepdim=True) * (groups > 1)
    rows, groups = rows.clamp(min=fewest), groups.clamp(min=2)
    # A cell is in 2 / groups of its stratum's pairs; each of its rows carries an equal part of that weight.
    weight = usable * share / (share.sum().clamp(min=1) / 2 * groups * rows)
    means = placement.add(centred) / rows
    ahead_of_others = (means * groups - (means * usable).sum(-2, keepdim=True)) / (groups - 1)
    cell = placement.index[:, 0]
    if unbiased:
        noise = weight / (rows - 1)
        level = (weight * ahead_of_others).addcmul(noise, means).flatten(0, 2).index_select(0, cell)
        product = level.addcmul(noise.flatten(0, 2).index_select(0, cell), centred, value=-1)
    else:
        product = (weight * ahead_of_others).flatten(0, 2).index_select(0, cell)
    return product, (product * centred).sum()


class _QuadraticForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, part: Part) -> Tensor:
        product, penalty = _product(part, values)
        ctx.save_for_backward(values, product)
        ctx.part = part
        return penalty

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        values, product = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            product, _ = _product(ctx.part, values)
        return product * (2 * upstream), None
