"""The common training loss, with its gradient in closed form.

For a plain mean over unweighted rows that each lie in one cell, the squared penalty is a quadratic form v'Qv in the
rows' values. One product Qv then gives both the loss and its gradient, in a fraction of the time that autograd takes
to retrace the general route.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .part import Part


def applies(part: Part) -> bool:
    placement = part.cells.placement
    return placement.share is None and placement.weight is None and not placement.is_kernel


def squared_penalty(part: Part, values: Tensor) -> Tensor:
    """The loss for `(n, K)` values, debiased if the notion says so. It is summed in float64 and has their type."""
    if torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling():
        # Both can differentiate the product by themselves, and neither has values for NumPy to read.
        return _product(part, values.double())[1].type_as(values)
    return _QuadraticForm.apply(values, part)


def _product(part: Part, values: Any) -> tuple[Any, Any]:
    """Qv and v'Qv, for a tensor or for one column in NumPy, whose calls cost a fraction of torch's."""
    placement, unbiased, in_numpy = part.cells.placement, part.notion.unbiased, isinstance(values, np.ndarray)
    tables: list[Any] = [placement.index, part.cells.mass, part.included]
    index, rows, included = [table.numpy() for table in tables] if in_numpy else tables
    where: Any = np.where if in_numpy else torch.where
    cell, centred = index[:, 0], values - values[0]  # Q ignores a shift, and rounding does not
    sums = np.bincount(cell, centred[:, 0], rows.size).reshape(rows.shape) if in_numpy else placement.add(centred)

    def by_row(table: Any) -> Any:
        table = table.reshape(-1, table.shape[-1])
        return table.take(cell, 0) if in_numpy else table.index_select(0, cell)

    usable = (rows > (1.0 if unbiased else 0.0)) & included[:, None, :, None]
    groups = usable.sum(2, keepdims=True)
    compared = groups > 1
    share = rows.sum(2, keepdims=True) * compared
    rows, groups, total = where(usable, rows, 2.0), where(compared, groups, 2), share.sum()
    # A cell is in 2 / groups of its stratum's pairs; each of its rows carries an equal part of that weight.
    weight = usable * share / ((total + (total == 0)) / 2 * groups * rows)
    means = sums / rows
    product = by_row(weight * (means * groups - (means * usable).sum(2, keepdims=True)) / (groups - 1))
    if unbiased:
        product = product + by_row(weight / (rows - 1)) * (by_row(means) - centred)
    return product, (product * centred).sum()


class _QuadraticForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, part: Part) -> Tensor:
        if values.is_cpu and values.shape[1] == 1:
            column = values.numpy(force=True)
            product, penalty = _product(part, np.asarray(column, np.float64))
            gradient, penalty = (torch.from_numpy(np.asarray(found, column.dtype)) for found in (2 * product, penalty))
        else:
            product, penalty = _product(part, values.double())
            gradient, penalty = (found.type_as(values) for found in (2 * product, penalty))
        ctx.save_for_backward(values, gradient)
        ctx.part = part
        return penalty

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        values, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            gradient = 2 * _product(ctx.part, values.double())[0]
        return gradient * upstream, None
