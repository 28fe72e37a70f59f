"""Sums of products over many rows."""

from __future__ import annotations

from torch import Tensor

BLOCK = 512
_PANEL = 16
_FEW_PRODUCTS = 1 << 18


def products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`. BLAS spreads thin matrices over threads only when they come as a batch of blocks."""
    whole, entries = len(left) // BLOCK * BLOCK, left.shape[1] * right.shape[1]
    if whole < 8 * BLOCK or whole * entries < _FEW_PRODUCTS or entries > 128**2:
        return left.T @ right
    blocks = left[:whole].unflatten(0, (-1, BLOCK)).mT @ right[:whole].unflatten(0, (-1, BLOCK))
    return blocks.sum(0) if whole == len(left) else blocks.sum(0).addmm(left[whole:].T, right[whole:])


def own_products(values: Tensor) -> Tensor:
    """`values.T @ values`. Torch has no symmetric product, so a wide one is taken in panels above the diagonal."""
    width = values.shape[1]
    if width < 2 * _PANEL:
        return products(values, values)
    upper, step = values.new_zeros(width, width), _PANEL * max(width // (8 * _PANEL), 1)
    for start in range(0, width, step):
        upper[start : start + step, start:] = products(values[:, start : start + step], values[:, start:])
    return upper.triu() + upper.triu(1).T
