"""What heads of any weights would return on given rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..head_state import Layout
from ..members import Features, MemberInputs, finish_scores
from ..sample import ALL, Rows, Sample, blank
from .moments import chunks
from .points import Array

_CACHED_VALUES = 1 << 24
_RATE_TOLERANCE = 0.01


def finish_in_place(scores: Tensor, output: str | None, cutoff: Tensor | float) -> Tensor:
    """`finish_scores` as floats. Binary decisions overwrite the scores, which is five times as fast."""
    if output == "decision" and scores.shape[-1] == 1:
        return scores.gt_(cutoff)
    return finish_scores(scores, output, cutoff).double()


class Scoring:
    """`rereads` says whether the rows will be scored many times, so that keeping their features pays."""

    def __init__(self, layout: Layout, sample: Sample, inputs: MemberInputs | None, *, rereads: bool) -> None:
        self.layout, self.sample, self.inputs, self._rereads = layout, sample, inputs, rereads
        self.head, self.members = layout.options, layout.members
        self.loading = self.members.loading.to(sample.device)

    @cached_property
    def intercept(self) -> slice:
        start = len(self.members.backbones) + len(self.members.groups)
        return slice(start, start + self.members.width)

    def _rows(self) -> MemberInputs:
        if self.inputs is None:
            raise RuntimeError("This needs the rows, but the fit had `keep_rows=False`. Fit again with the default.")
        return self.inputs

    @cached_property
    def _cached_features(self) -> Features | None:
        size, width, vectors = self.sample.size, self.members.width, self.intercept.start
        values = self.members.values_per_row
        if size * values > _CACHED_VALUES or not self._rereads:
            return None
        # With each feature's values side by side, scoring copies nothing and is three times as fast.
        vector = blank(vectors, size, width, device=self.sample.device).transpose(0, 1)
        scalar = blank(values - vectors * width - 1, size, device=self.sample.device).T
        for rows in chunks(size, 4 * values):
            features = self.members.features(self._rows(), rows)
            vector[rows] = features.vector
            if features.scalar is not None:
                scalar[rows] = features.scalar
        return Features(vector, scalar if scalar.numel() else None, self.members.origin)

    def features(self, rows: Rows = ALL) -> Features:
        cached = self._cached_features
        return self.members.features(self._rows(), rows) if cached is None else cached if rows is ALL else cached[rows]

    def coefficients(self, weights: Array | Tensor) -> Tensor:
        return torch.as_tensor(weights, device=self.sample.device) @ self.loading

    def scores(self, weights: Array | Tensor) -> Tensor:
        """`(heads, n, width)`. Pass no more than `batch_size` heads."""
        if isinstance(weights, Tensor) and weights.requires_grad:
            return self.scores_with_gradients(self.coefficients(weights))
        scores = blank(len(weights), self.sample.size, self.members.width, device=self.sample.device)
        for rows, values in self.scores_in_chunks(weights):
            if rows is ALL:
                return values
            scores[:, rows] = values
        return scores

    def scores_with_gradients(self, coefficients: Tensor) -> Tensor:
        if self._cached_features is not None:
            return self._cached_features.scores(coefficients)
        # Recomputing each chunk's features in the backward pass saves a float64 copy of all rows.
        from torch.utils.checkpoint import checkpoint

        def piece(coefficients: Tensor, rows: slice) -> Tensor:
            return self.features(rows).scores(coefficients)

        pieces = chunks(self.sample.size, self.members.values_per_row)
        return torch.cat([checkpoint(piece, coefficients, rows, use_reentrant=False) for rows in pieces], 1)

    def scores_in_chunks(self, weights: Array | Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Any number of heads' scores, a few rows at a time. The caller may overwrite them."""
        pieces = chunks(self.sample.size, self.members.values_per_row + 2 * len(weights) * self.members.width)
        if (alone := self._backbones_alone(weights)) is not None:
            return ((rows, self._rows().preds[rows].transpose(0, 1)[alone].double()) for rows in pieces)
        coefficients = self.coefficients(weights)
        return ((rows, self.features(rows).scores(coefficients)) for rows in pieces)

    def _backbones_alone(self, weights: Array | Tensor) -> list[int] | None:
        if isinstance(weights, Tensor) or not np.count_nonzero(weights) == len(weights) == (weights == 1).sum():
            return None
        alone = weights.argmax(1).tolist()
        return alone if max(alone) < len(self.members.backbones) else None

    def cutoffs(self, scores: Tensor) -> Tensor:
        """Each head's cut-off. With `positive_rate` it lies between two scores, or is NaN if ties forbid the rate."""
        rate = self.head.positive_rate
        if rate is None:
            return scores.new_full((len(scores),), self.head.threshold)
        weight, total = self.sample.weight, self.sample.total
        cutoffs = []
        for values in scores[..., 0]:
            if weight is None:
                pivot = values.kthvalue(min(max(round((1 - rate) * total), 1), len(values))).values
            else:
                ordered, order = values.sort()
                pivot = ordered[
                    torch.searchsorted(weight[order].cumsum(0), (1 - rate) * total).clamp(max=len(values) - 1)
                ]
            # Scores that differ by rounding alone are tied.
            above, below = values > pivot + 1e-9, values < pivot - 1e-9
            misses = [abs(float(self.sample.mean(side.double())) - rate) for side in (above, ~below)]
            neighbour = values[above].min() if misses[0] <= misses[1] and above.any() else None
            if neighbour is None and misses[0] > misses[1] and below.any():
                neighbour = values[below].max()
            held = min(misses) <= max(_RATE_TOLERANCE, 1 / len(values))
            cutoffs.append(float(pivot + neighbour) / 2 if neighbour is not None and held else math.nan)
        return scores.new_tensor(cutoffs)

    def outputs(self, weights: Array | Tensor, cutoffs: Array | Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What the heads return, as `(heads, n, width)` floats, and their cut-offs (chosen here unless given)."""
        scores = self.scores(weights)
        cutoffs = self.cutoffs(scores) if cutoffs is None else torch.as_tensor(cutoffs, device=scores.device)
        return finish_in_place(scores, self.head.output, cutoffs[:, None, None]), cutoffs
