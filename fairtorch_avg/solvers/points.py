"""Heads that have been measured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..criteria.contrast import Bound, Distances
from ..criteria.part import Part

Array = NDArray[Any]


def to_array(values: Tensor) -> Array:
    return values.numpy(force=True)


@dataclass(frozen=True)
class Evaluation:
    """The errors of some heads, and each part's comparison of the groups. Both carry gradients."""

    error: Tensor
    parts: Sequence[Part]
    comparisons: Sequence[Distances]

    def unfairness(self) -> Tensor:
        return torch.stack(
            [p.coefficient * c.penalty() for p, c in zip(self.parts, self.comparisons, strict=True)]
        ).sum(0)

    def residuals(self) -> Tensor:
        """`(heads, terms)`, whose squares sum to the unfairness if every exponent is 2."""
        pairs = zip(self.parts, self.comparisons, strict=True)
        return torch.cat([math.sqrt(p.coefficient) * c.residuals() for p, c in pairs], -1)

    def excess(self, bound: Bound) -> Tensor:
        return torch.cat([comparison.excess(bound) for comparison in self.comparisons], -1)

    def columns(self, bound: Bound | None = None) -> dict[str, Array]:
        """With a `bound`, also `excess`: by how much it is missed, summed over its constraints."""
        gaps = [to_array(comparison.gap()) for comparison in self.comparisons]
        ratios = np.min([to_array(comparison.ratio()) for comparison in self.comparisons], 0)
        columns = {
            "error": to_array(self.error),
            "gap": np.max(gaps, 0),
            "ratio": ratios if all(part.notion.has_ratio for part in self.parts) else ratios * math.nan,
            "unfairness": to_array(self.unfairness()),
        }
        if bound is not None:
            columns["excess"] = to_array(self.excess(bound).clamp(min=0).sum(-1)) + 0 * columns["gap"]
        return columns | {f"gap[{p.name}]": gap for p, gap in zip(self.parts, gaps, strict=True) if len(gaps) > 1}


@dataclass(frozen=True)
class Points:
    """`(points, members)` weights, with one value per point in each column."""

    weights: Array
    columns: dict[str, Any]

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def take(self, index: Any) -> Points:
        index = np.atleast_1d(index)
        return Points(self.weights[index], {name: values[index] for name, values in self.columns.items()})

    def having(self, columns: dict[str, Any]) -> Points:
        return Points(self.weights, self.columns | {name: np.full(len(self), value) for name, value in columns.items()})

    @staticmethod
    def join(*pieces: Points) -> Points:
        names = [name for name in pieces[0].columns if all(name in piece.columns for piece in pieces)]
        return Points(
            np.concatenate([piece.weights for piece in pieces]),
            {name: np.concatenate([piece[name] for piece in pieces]) for name in names},
        )

    def shortfall(self, bound: Bound) -> Array:
        """By how much each point misses the bound: at most zero if it meets it, infinite if undefined."""
        missed = bound.value - self["ratio"] if bound.on_ratio else self["gap"] - bound.value
        return np.where(np.isnan(missed), math.inf, missed)

    def best(self, bound: Bound) -> Points:
        """The most accurate point that meets the bound, or else the nearest to meeting it."""
        # Rounding makes equal errors tie, whatever the order of the rows that were summed.
        return self.take(np.lexsort((self.shortfall(bound), _rounded(self["error"]), self.shortfall(bound).clip(0)))[0])

    def meets(self, bound: Bound) -> bool:
        return bool((self.shortfall(bound) <= 0).any())

    def undominated(self) -> Points:
        """From fair to accurate, the points that no other beats on both gap and error."""
        defined = np.flatnonzero(~np.isnan(self["gap"]))
        error = _rounded(self["error"])
        order = defined[np.lexsort((error[defined], _rounded(self["gap"][defined])))]
        record = np.minimum.accumulate(error[order])
        return self.take(order[np.diff(record, prepend=math.inf) < 0])


def _rounded(values: Array) -> Array:
    largest = np.abs(values).max(initial=0)
    return np.round(values / largest, 12) if largest > 0 else values
