"""Gaussian smoothing in linear time, by sharing each row among the nearest nodes of a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

NODES_PER_BANDWIDTH = {1: 16, 2: 6}
_RADIUS = 7  # bandwidths; the kernel is 2e-11 there
_BLOCK = 512


@dataclass(frozen=True)
class Grid:
    """The product of one sorted list of nodes per axis. Only nodes near a row are kept, so outliers cost two."""

    axes: tuple[Tensor, ...]
    spacing: float

    @classmethod
    def over(cls, positions: Sequence[Tensor], reaches: Sequence[float | None]) -> tuple[Grid, Tensor, Tensor]:
        """The grid, each row's `(n, corners)` nodes, and its share in each. Positions are in bandwidths."""
        density = NODES_PER_BANDWIDTH[len(positions)]
        axes: list[Tensor] = []
        for position, reach in zip(positions, reaches, strict=True):
            scaled = position * density
            below = scaled.floor()
            upper = scaled - below
            axis, lower = _nodes(below.long(), None if reach is None else math.ceil(reach * density) + 1)
            pair, split = torch.stack([lower, lower + 1]), torch.stack([1 - upper, upper])
            if not axes:
                nodes, shares = pair, split
            else:
                nodes = (nodes[:, None] * len(axis) + pair).flatten(0, 1)
                shares = (shares[:, None] * split).flatten(0, 1)
            axes.append(axis.double() / density)
        return cls(tuple(axes), 1 / density), nodes.T, shares.T

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes))

    def smooth(self, sums: Tensor, dim: int, power: int = 1) -> Tensor:
        """Weigh sums at the nodes (axis `dim`) by the kernel, with K(0) = 1, raised to `power`."""
        # Sharing rows among nodes adds spacing**2 / 6 to the kernel's variance, so take that off first.
        variance = 1 / power - self.spacing**2 / 6
        height = math.sqrt(1 / power / variance)
        dim %= sums.ndim
        table = sums.unflatten(dim, [len(axis) for axis in self.axes])
        for offset, axis in enumerate(self.axes):
            moved = table.movedim(dim + offset, 0)
            flat = moved.reshape(len(axis), -1)
            blocks = []
            for block in axis.split(_BLOCK):
                start, stop = torch.searchsorted(axis, torch.stack([block[0] - _RADIUS, block[-1] + _RADIUS])).tolist()
                exponent = (block[:, None] - axis[start:stop]).square_().mul_(-0.5 / variance).clamp_(min=-60)
                blocks.append(exponent.exp_().mul_(height).to(flat.dtype) @ flat[start:stop])
            table = torch.cat(blocks).reshape(moved.shape).movedim(0, dim + offset)
        return table.reshape(sums.shape)


def _nodes(below: Tensor, reach: int | None) -> tuple[Tensor, Tensor]:
    """The nodes in use, and where among them each row's lower node is."""
    if reach is not None:
        return torch.arange(-reach, reach + 1, device=below.device), below + reach
    low, high = (int(end) for end in below.aminmax())
    if high - low > 16 * len(below):
        used = below.unique()
        used = torch.cat([used, used + 1]).unique()
        return used, torch.searchsorted(used, below)
    offsets = below - low
    occupied = offsets.bincount(minlength=high - low + 2) > 0
    occupied = occupied | occupied.roll(1)
    return occupied.nonzero()[:, 0] + low, (occupied.cumsum(0) - 1)[offsets]
