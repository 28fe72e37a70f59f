"""Mean embeddings for the Gaussian kernel, in linear time.

The kernel exp(-(x - y)**2 / 2) is the integral over t of f(x - t) f(y - t), for a narrower Gaussian f. A sum over
a lattice of t gives that integral to 1e-8, and each value touches only the nodes near it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .ranks import Entries

_SPACING = 0.5
_NODES_PER_VALUE = 18
_CHUNK = 1 << 15
MAX_TABLE = 30_000_000


def embed(entries: Entries, values: Tensor) -> Tensor:
    """`(labels, strata, groups, nodes)`, for values in bandwidths. Distances between groups are the MMD."""
    labels, strata, groups = entries.shape
    steps = values[entries.row] / _SPACING
    offsets = torch.arange(_NODES_PER_VALUE, device=values.device)
    nearest, slot = steps.detach().floor().unique(return_inverse=True)
    # Windows that do not overlap are packed side by side, so that an outlier costs one window.
    advance = nearest.diff(prepend=nearest[:1]).clamp(max=_NODES_PER_VALUE).long()
    nodes = int(advance.sum()) + _NODES_PER_VALUE
    if labels * strata * max(groups, math.comb(groups, 2)) * nodes > MAX_TABLE:
        raise ValueError(
            f"The MMD would compare {groups} groups in {labels * strata:,} strata at {nodes:,} points: over the "
            f"limit of {MAX_TABLE:,}. Use a wider `bandwidth`, fewer groups or coarser `Buckets`."
        )
    first = entries.cell * nodes + advance.cumsum(0)[slot]
    position = steps - nearest[slot] + (_NODES_PER_VALUE // 2 - 1)
    height = entries.share * math.sqrt(_SPACING * math.sqrt(2 / math.pi))
    table = values.new_zeros(entries.size * nodes)
    for start in range(0, len(first), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        bumps = (position[chunk, None] - offsets).square().mul(-(_SPACING**2)).exp() * height[chunk, None]
        table = table.scatter_add(0, (first[chunk, None] + offsets).flatten(), bumps.flatten())
    return table.reshape(*entries.shape, nodes)
