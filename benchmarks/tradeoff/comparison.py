"""Paired comparisons of prices, on the splits that both sides have."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, stdev

Prices = Mapping[int, float]  # by split


@dataclass(frozen=True)
class Comparison:
    ours: float
    theirs: float
    standard_error: float
    num_splits: int

    @property
    def difference(self) -> float:
        return self.ours - self.theirs

    @property
    def lost(self) -> bool:
        """Worse by more than the standard error; never with one split, where that is NaN."""
        return self.difference > self.standard_error

    @property
    def won(self) -> bool:
        return -self.difference > self.standard_error


def compare(ours: Prices, theirs: Prices) -> Comparison | None:
    splits = sorted(ours.keys() & theirs.keys())
    if not splits:
        return None
    differences = [ours[split] - theirs[split] for split in splits]
    return Comparison(
        ours=fmean(ours[split] for split in splits),
        theirs=fmean(theirs[split] for split in splits),
        standard_error=stdev(differences) / math.sqrt(len(splits)) if len(splits) > 1 else math.nan,
        num_splits=len(splits),
    )
