"""Measure any weights on given rows, through the same arithmetic as the deployed head."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..criteria import Criterion, Parity
from ..criteria.cells import Cells
from ..criteria.contrast import Bound, Means
from ..criteria.part import Part
from ..criteria.products import BLOCK
from ..head_state import Layout
from ..members import Features, MemberInputs, finish_scores
from ..options import FitOptions
from ..sample import ALL, Rows, Sample
from .confusion import Confusion
from .errors import constant_error, row_errors
from .moments import Moments, chunks, compares_squared_error, finish_features, squared_errors
from .points import Array, Evaluation, Points, to_array

TRIVIAL_MARGIN = 1e-6  # of the best constant's error: a smaller gain is rounding
_BATCH_VALUES = 1 << 20
_CACHED_VALUES = 1 << 24
_RATE_TOLERANCE = 0.01


def finish_in_place(scores: Tensor, output: str | None, cutoff: Tensor | float) -> Tensor:
    """`finish_scores` as floats. Binary decisions overwrite the scores, which is five times as fast."""
    if output == "decision" and scores.shape[-1] == 1:
        return scores.gt_(cutoff)
    return finish_scores(scores, output, cutoff).double()


class Problem:
    """Rows, members and a criterion. With `inputs=None` and given `moments`, it works from sums alone."""

    def __init__(
        self,
        layout: Layout,
        options: FitOptions,
        criterion: Criterion,
        sample: Sample,
        parts: Sequence[Part],
        inputs: MemberInputs | None,
        moments: Moments | None = None,
    ) -> None:
        self.layout, self.options, self.criterion = layout, options, criterion
        self.sample, self.parts, self.inputs, self._moments = sample, parts, inputs, moments
        self.head, self.members = layout.options, layout.members
        self.loading = self.members.loading.to(sample.device)
        self.is_summable = (self.head.output, options.loss) == ("score", "squared") and all(
            part.notion.is_prediction or compares_squared_error(part) for part in parts
        )

    @property
    def moments(self) -> Moments:
        if self._moments is None:
            self._moments = Moments.of(
                self.members, self._rows(), self.sample, self.parts, prefer_grams=self.is_summable
            )
        return self._moments

    @cached_property
    def _intercept(self) -> slice:
        start = len(self.members.backbones) + len(self.members.groups)
        return slice(start, start + self.members.width)

    @cached_property
    def feature_means(self) -> Tensor:
        """`(features + 1, width)`: the mean of each feature and, last, of the target, less the origin."""
        return self.moments.gram[:, self._intercept] / self.sample.total

    @cached_property
    def target_variance(self) -> float:
        return max(float(self.moments.gram[-1, -1] / self.sample.total - self.feature_means[-1].square().sum()), 0)

    @cached_property
    def constant_error(self) -> float:
        mean = self.feature_means[-1] + self.members.origin
        return constant_error(self.sample, self.head, self.options.loss, mean, self.target_variance)

    @property
    def mean_backbone(self) -> Array:
        """The weights of the backbones' plain mean."""
        count = len(self.members.backbones)
        return (np.arange(len(self.members.names)) < count) / count

    def beats_constant(self, points: Points) -> Array:
        return points["error"] < self.constant_error * (1 - TRIVIAL_MARGIN)

    def error_form(self, gram: Tensor) -> Array:
        """The matrix `S` of members' residuals for which `w'Sw` is the summed squared error."""
        residuals = torch.nn.functional.pad(self.loading, (0, 1), value=-1.0)
        return to_array(residuals @ gram @ residuals.T)

    def _rows(self) -> MemberInputs:
        if self.inputs is None:
            raise RuntimeError("This needs the rows, but the fit had `keep_rows=False`. Fit again with the default.")
        return self.inputs

    @cached_property
    def values_per_row(self) -> int:
        """The size of one row's `Features`."""
        vectors = self._intercept.start
        return vectors * self.members.width + (self.loading.shape[1] - vectors) // self.members.width

    @cached_property
    def _cached_features(self) -> Features | None:
        size, width, vectors = self.sample.size, self.members.width, self._intercept.start
        if size * self.values_per_row > _CACHED_VALUES or self.is_summable:
            return None
        # With each feature's values side by side, scoring copies nothing and is three times as fast.
        vector = self.loading.new_empty(vectors, size, width).transpose(0, 1)
        scalar = self.loading.new_empty(self.values_per_row - vectors * width - 1, size).T
        for rows in chunks(size, 8 * self.values_per_row):
            features = self.members.features(self._rows(), rows)
            vector[rows] = features.vector
            if features.scalar is not None:
                scalar[rows] = features.scalar
        return Features(vector, scalar if scalar.numel() else None, self.members.origin)

    def features(self, rows: Rows = ALL) -> Features:
        cached = self._cached_features
        return self.members.features(self._rows(), rows) if cached is None else cached if rows is ALL else cached[rows]

    @cached_property
    def outcomes(self) -> Tensor:
        return self.sample.outcomes()

    def coefficients(self, weights: Array | Tensor) -> Tensor:
        return torch.as_tensor(weights, device=self.sample.device) @ self.loading

    def scores(self, weights: Array | Tensor) -> Tensor:
        """`(heads, n, width)`. Pass no more than `batch_size` heads."""
        if isinstance(weights, np.ndarray) and np.count_nonzero(weights) == len(weights) == np.count_nonzero(
            weights == 1
        ):
            alone = weights.argmax(1).tolist()
            if max(alone) < len(self.members.backbones):
                return torch.stack([self._rows().preds[:, index] for index in alone]).double()
        coefficients = self.coefficients(weights)
        if self._cached_features is not None:
            return self._cached_features.scores(coefficients)
        if coefficients.requires_grad:
            # Recomputing each chunk's features in the backward pass saves a float64 copy of all rows.
            from torch.utils.checkpoint import checkpoint

            def piece(coefficients: Tensor, rows: slice) -> Tensor:
                return self.features(rows).scores(coefficients)

            pieces = chunks(self.sample.size, self.values_per_row)
            return torch.cat([checkpoint(piece, coefficients, rows, use_reentrant=False) for rows in pieces], 1)
        scores = coefficients.new_empty(len(coefficients), self.sample.size, self.members.width)
        for rows, values in self.scores_in_chunks(coefficients):
            scores[:, rows] = values
        return scores

    def scores_in_chunks(self, coefficients: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Any number of heads' scores, a few rows at a time."""
        pieces = chunks(self.sample.size, self.values_per_row + 2 * len(coefficients) * self.members.width)
        for rows in pieces if len(pieces) > 1 else [ALL]:
            yield rows, self.features(rows).scores(coefficients)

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

    def row_errors(self, outputs: Tensor) -> Tensor:
        return row_errors(outputs, self.outcomes, self.head, self.options.loss)

    @cached_property
    def _cost_of_ones(self) -> tuple[Tensor, Tensor]:
        """What a binary decision of 1 adds to the summed error in each row, and that sum with none."""
        errors = self.row_errors(self.loading.new_tensor([0, 1])[:, None, None])
        for_zero, for_one = errors if self.sample.weight is None else errors * self.sample.weight
        return for_one - for_zero, for_zero.sum()

    def evaluate_outputs(self, outputs: Tensor) -> Evaluation:
        if self.head.output == "decision" and self.members.width == 1:
            costs, base = self._cost_of_ones
            error = (outputs[..., 0] @ costs + base).clamp(min=0) / self.sample.total
        else:
            error = self.sample.mean(self.row_errors(outputs))
        return Evaluation(error, self.parts, [part.compare(outputs) for part in self.parts])

    @cached_property
    def _linear_sums(self) -> dict[int, Tensor]:
        return {
            id(cells): finish_features(cells, sums, self.members)
            for part, held in zip(self.parts, self.moments.parts, strict=True)
            for cells, sums in ((part.cells, held.local), (part.marginal_cells, held.marginal))
            if sums is not None
        }

    def score_sums(self, cells: Cells, coefficients: Tensor, origin: float = 0.0) -> Tensor:
        """The cells' local sums of linear scores, measured from `origin`."""
        sums = self._linear_sums[id(cells)]
        return (coefficients @ sums.flatten(1)).unflatten(1, sums.shape[1:]) + origin * cells.mass

    def summed_statistic(self, index: int, coefficients: Tensor, cells: Cells) -> Tensor:
        """A part's statistic for linear scores, from the moments."""
        if self.parts[index].notion.is_prediction:
            return self.score_sums(cells, coefficients, self.members.origin)
        grams = self.moments.parts[index].grams
        assert grams is not None
        return squared_errors(grams, coefficients)[..., None] / min(self.members.width, 2)

    def compare_sums(self, part: Part, numerator: Tensor, denominator: Tensor | None = None) -> Means:
        assert isinstance(part.notion, Parity)
        return part.notion.compare_sums(part, numerator, denominator)

    def evaluate_sums(self, weights: Array | Tensor) -> Evaluation:
        """For a summable problem, without a pass over the rows."""
        coefficients = self.coefficients(weights)
        comparisons = [
            self.compare_sums(part, self.summed_statistic(index, coefficients, part.cells))
            for index, part in enumerate(self.parts)
        ]
        return Evaluation(squared_errors(self.moments.gram, coefficients) / self.sample.total, self.parts, comparisons)

    @cached_property
    def table_size(self) -> int:
        """The number of values in one head's comparisons."""
        return sum(part.cells.mass.numel() * len(part.attribute.labels) for part in self.parts) * self.members.width

    @cached_property
    def batch_size(self) -> int:
        """How many heads to measure at once, so that no step holds rows times lambdas."""
        return self.heads_at_once(on_rows=not self.is_summable)

    def heads_at_once(self, on_rows: bool) -> int:
        rows = self.sample.size if on_rows else min(self.sample.size, BLOCK)  # the smallest chunk
        return max(_BATCH_VALUES // (rows * self.members.width + self.table_size), 1)

    def in_batches(
        self, columns: Callable[[slice], dict[str, Array]], count: int, *, on_rows: bool | None = None
    ) -> dict[str, Array]:
        """Join the columns of each batch of heads. `on_rows` overrides whether they hold all the rows."""
        size = self.batch_size if on_rows is None else self.heads_at_once(on_rows)
        pieces = [columns(slice(start, start + size)) for start in range(0, count, size)]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    @cached_property
    def confusion(self) -> Confusion:
        return Confusion(self.sample, self.parts, self.head)

    def measure(self, weights: Array, cutoffs: Array | None = None, *, bound: Bound | None = None) -> Points:
        """The real error and gap of `(heads, members)` weights."""

        def columns(batch: slice) -> dict[str, Array]:
            if self.is_summable:
                return self.evaluate_sums(weights[batch]).columns(bound)
            outputs, used = self.outputs(weights[batch], None if cutoffs is None else cutoffs[batch])
            found = self.evaluate_outputs(outputs).columns(bound)
            # A head that cannot hold the positive rate is no candidate, however fair.
            unheld = 0 * to_array(used)
            return {name: values if name == "error" else values + unheld for name, values in found.items()} | {
                "cutoff": to_array(used)
            }

        return self.points(weights, self.in_batches(columns, len(weights)))

    def points(self, weights: Array, columns: dict[str, Array]) -> Points:
        defaults = {"lambda": math.nan, "converged": True, "cutoff": self.head.threshold}
        return Points(weights, {name: np.full(len(weights), value) for name, value in defaults.items()} | columns)

    @cached_property
    def backbones(self) -> Points:
        """Each backbone alone."""
        return self.measure(np.eye(len(self.members.backbones), len(self.members.names)))
