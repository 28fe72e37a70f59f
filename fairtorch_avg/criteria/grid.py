"""Gaussian smoothing in linear time, by sharing each row among the nearest nodes of a grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

NODES_PER_BANDWIDTH = {1: 16, 2: 8}
MAX_CELLS = 2_000_000
GRID_TOO_LARGE = (
    f"`Kernel(grid=...)` allows two kernel columns and {MAX_CELLS:,} cells at most. "
    "Use a wider bandwidth, a narrower grid or `Buckets`."
)
_RADIUS = 7  # bandwidths; the kernel is 2e-11 there
_BLOCK = 64
_MOST_KEPT_NODES = 4096


@dataclass(frozen=True)
class Grid:
    """The product of one sorted list of nodes per axis. Only nodes near a row are kept, so outliers cost two."""

    axes: tuple[Tensor, ...]
    spacings: tuple[float, ...]
    _kept_bands: dict[tuple[int, int], list[tuple[Tensor, slice]]] = field(default_factory=dict, repr=False)

    @classmethod
    def over(
        cls, positions: Sequence[Tensor], reaches: Sequence[float | None], spreads: Sequence[float]
    ) -> tuple[Grid, Tensor, Tensor]:
        """The grid, each row's `(n, corners)` nodes, and its share in each. Positions are in bandwidths."""
        # A column that spans few bandwidths would get few nodes, so it gets them closer.
        densities = [NODES_PER_BANDWIDTH[len(positions)] * (4 if s < 0.7 else 2 if s < 1.5 else 1) for s in spreads]
        axes: list[Tensor] = []
        for position, reach, density in zip(positions, reaches, densities, strict=True):
            if reach is not None and reach * density > MAX_CELLS:
                raise ValueError(GRID_TOO_LARGE)
            # Built in place: a temporary per row outweighs two float32 backbones.
            split = position.expand(2, -1).mul(density).contiguous()
            axis, pair = _nodes(split[0].floor_().long(), None if reach is None else math.ceil(reach * density) + 1)
            pair = pair + torch.arange(2, device=pair.device)[:, None]
            split[0].copy_(split[1].sub_(split[0])).neg_().add_(1)
            if not axes:
                nodes, shares = pair, split
            else:
                nodes = (nodes[:, None] * len(axis) + pair).flatten(0, 1)
                shares = (shares[:, None] * split).flatten(0, 1)
            axes.append(axis.double() / density)
        return cls(tuple(axes), tuple(1 / density for density in densities)), nodes.T, shares.T

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes))

    def smooth(self, sums: Tensor, dim: int, power: int = 1) -> Tensor:
        """Weigh sums at the nodes (axis `dim`) by the kernel, with K(0) = 1, raised to `power`."""
        dim %= sums.ndim
        table = sums.unflatten(dim, [len(axis) for axis in self.axes])
        for offset, (axis, spacing) in enumerate(zip(self.axes, self.spacings, strict=True)):
            bands = self._kept_bands.get((offset, power)) or _bands(axis, spacing, power)
            if len(axis) <= _MOST_KEPT_NODES:
                bands = self._kept_bands[offset, power] = list(bands)
            moved = table.movedim(dim + offset, -1)
            flat = moved.reshape(-1, len(axis)).contiguous()  # with the nodes last, few columns go thrice as fast
            blocks = [flat[:, near] @ band.to(flat.dtype).T for band, near in bands]
            table = torch.cat(blocks, 1).reshape(moved.shape).movedim(-1, dim + offset)
        return table.reshape(sums.shape)


def _bands(axis: Tensor, spacing: float, power: int) -> Iterator[tuple[Tensor, slice]]:
    """The kernel matrix, a block of rows at a time, with the columns outside which it vanishes."""
    # Sharing rows among nodes adds spacing**2 / 6 to the kernel's variance, so take that off first.
    variance = 1 / power - spacing**2 / 6
    height = math.sqrt(1 / power / variance)
    blocks, radius = axis.split(_BLOCK), _RADIUS / math.sqrt(power)
    starts = torch.searchsorted(axis, axis[::_BLOCK] - radius).tolist()
    stops = torch.searchsorted(axis, torch.stack([block[-1] for block in blocks]) + radius).tolist()
    for block, start, stop in zip(blocks, starts, stops, strict=True):
        exponent = (block[:, None] - axis[start:stop]).square_().mul_(-0.5 / variance).clamp_(min=-60)
        yield exponent.exp_().mul_(height), slice(start, stop)


def _nodes(below: Tensor, reach: int | None) -> tuple[Tensor, Tensor]:
    """The nodes in use, and where among them each row's lower node is. `below` is used up."""
    if reach is not None:
        return torch.arange(-reach, reach + 1, device=below.device), below + reach
    low, high = (int(end) for end in below.aminmax())
    if high - low > 16 * len(below):
        used = below.unique()
        used = torch.cat([used, used + 1]).unique()
        return used, torch.searchsorted(used, below)
    offsets = below.sub_(low)
    occupied = offsets.bincount(minlength=high - low + 2) > 0
    occupied = occupied | occupied.roll(1)
    return occupied.nonzero()[:, 0] + low, (occupied.cumsum(0) - 1)[offsets]
