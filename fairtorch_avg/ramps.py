"""Members with which each group can bend one score in its own way."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ramps:
    """Piecewise-linear functions of a base score, which is the head with the weights `base` on the other members.

    `knots` has rising scores for each group, or none. A group with knots has a line, which is 0 at its first knot
    and 1 at its last, and then a ramp from each knot to the next, which stays at 0 below and at 1 above.
    """

    base: tuple[float, ...]
    knots: tuple[tuple[float, ...], ...]

    def __post_init__(self) -> None:
        rising = all(len(knots) != 1 and all(a < b for a, b in pairwise(knots)) for knots in self.knots)
        if not rising or not all(math.isfinite(value) for values in (self.base, *self.knots) for value in values):
            raise ValueError("Ramps need finite weights, and none or at least two rising knots for each group.")

    def names(self, groups: tuple[str, ...]) -> list[str]:
        return [
            f"group {name} ramp {index}" if index else f"group {name} line"
            for name, knots in zip(groups, self.knots, strict=True)
            for index in range(len(knots))
        ]

    def table(self) -> Tensor:
        """`(2, groups, slots)`: where each line and ramp is 0, and its slope. Unused slots have no slope."""
        table = torch.zeros(2, len(self.knots), max(map(len, self.knots)), dtype=torch.float64)
        for group, knots in enumerate(self.knots):
            if knots:
                starts, stops = table.new_tensor([(knots[0], knots[-1]), *pairwise(knots)]).T
                table[:, group, : len(knots)] = torch.stack([starts, 1 / (stops - starts)])
        return table


def own_ramps(base: Tensor, indicators: Tensor, table: Tensor) -> Tensor:
    """`(n, slots)`: each row's values in its own group, from `(n, 1)` base scores. Zero for a row with no group."""
    lines = (base - indicators @ table[0]) * (indicators @ table[1])
    return torch.cat([lines[:, :1], lines[:, 1:].clamp(0, 1)], 1)
