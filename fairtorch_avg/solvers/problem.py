"""Measure any weights on given rows, through the same arithmetic as the deployed head."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from ..criteria import Criterion, Parity
from ..criteria.cells import Cells
from ..criteria.contrast import Bound, Means
from ..criteria.part import Part
from ..criteria.products import BLOCK
from ..head_state import Layout
from ..members import MemberInputs
from ..options import FitOptions
from ..sample import Rows, Sample
from .confusion import Confusion, statistic_terms
from .errors import constant_error, row_errors, summed_errors
from .moments import Moments, add_up, chunks, compares_squared_error, feature_columns, finish_features, squared_errors
from .points import Array, Evaluation, Points, to_array
from .scoring import Scoring, finish_in_place

TRIVIAL_MARGIN = 1e-6  # of the best constant's error: a smaller gain is rounding
_BATCH_VALUES = 1 << 20


class Problem(Scoring):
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
        self.options, self.criterion, self.parts, self._moments = options, criterion, parts, moments
        self.adds_over_rows = all(isinstance(part.notion, Parity) for part in parts)
        self.is_summable = (layout.options.output, options.loss) == ("score", "squared") and all(
            part.notion.is_prediction or compares_squared_error(part) for part in parts
        )
        super().__init__(layout, sample, inputs, rereads=not self.is_summable)

    @property
    def moments(self) -> Moments:
        if self._moments is None:
            parts = self.parts if self.is_summable else ()
            self._moments = Moments.of(self.members, self.features, self.sample, parts, prefer_grams=True)
        return self._moments

    @cached_property
    def feature_means(self) -> Tensor:
        """`(features + 1, width)`: the mean of each feature and, last, of the target, less the origin."""
        return self.moments.gram[:, self.intercept] / self.sample.total

    @cached_property
    def feature_covariance(self) -> Tensor:
        """`(features, features)`, summed over classes."""
        means = self.feature_means[:-1]
        return self.moments.gram[:-1, :-1] / self.sample.total - means @ means.T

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

    @cached_property
    def outcomes(self) -> Tensor:
        return self.sample.outcomes()

    def row_errors(self, outputs: Tensor) -> Tensor:
        return row_errors(outputs, self.outcomes, self.head, self.options.loss)

    def evaluate_outputs(self, outputs: Tensor) -> Evaluation:
        error = summed_errors(outputs, self.outcomes, self.sample.weight, self.head, self.options.loss)
        return Evaluation(error / self.sample.total, self.parts, [part.compare(outputs) for part in self.parts])

    def statistic_sums(self, outputs: Tensor, outcomes: Tensor, rows: Rows) -> list[Tensor]:
        """Each part's additive sums of its statistic's terms, which lie along the first axis."""
        terms = [(part.cells, statistic_terms(part, outputs, outcomes)) for part in self.parts]
        return [torch.stack([cells.accumulate(term, rows) for term in own]) for cells, own in terms]

    def evaluate_totals(self, error: Tensor, *tables: Tensor) -> Evaluation:
        """From the error and the `statistic_sums`, added up over all the rows."""
        comparisons = [self.compare_sums(p, *p.cells.finish(t)) for p, t in zip(self.parts, tables, strict=True)]
        return Evaluation(error / self.sample.total, self.parts, comparisons)

    def _evaluate_in_chunks(self, weights: Array, cutoffs: Tensor) -> Evaluation:
        def sums(rows: slice, scores: Tensor) -> list[Tensor]:
            outputs, outcomes = finish_in_place(scores, self.head.output, cutoffs), self.sample.outcomes(rows)
            error = summed_errors(outputs, outcomes, self.sample.weights(rows), self.head, self.options.loss)
            return [error, *self.statistic_sums(outputs, outcomes, rows)]

        return self.evaluate_totals(*add_up(starmap(sums, self.scores_in_chunks(weights))))

    @cached_property
    def _linear_sums(self) -> dict[int, Tensor]:
        if not self.is_summable:
            every = [part.cells for part in self.parts if part.notion.is_prediction]
            pieces = chunks(self.sample.size, self.members.values_per_row)
            found = add_up([feature_columns(cells, self.features(rows), rows) for cells in every] for rows in pieces)
            return {id(cells): finish_features(cells, s, self.members) for cells, s in zip(every, found, strict=True)}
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
        if cutoffs is None and self.head.positive_rate is None:
            cutoffs = np.full(len(weights), self.head.threshold)
        by_chunks = cutoffs is not None and self.adds_over_rows

        def columns(batch: slice) -> dict[str, Array]:
            if self.is_summable:
                return self.evaluate_sums(weights[batch]).columns(bound)
            used = None if cutoffs is None else self.loading.new_tensor(cutoffs[batch])
            if used is not None and by_chunks:
                evaluation = self._evaluate_in_chunks(weights[batch], used[:, None, None])
            else:
                outputs, used = self.outputs(weights[batch], used)
                evaluation = self.evaluate_outputs(outputs)
            # A head that cannot hold the positive rate is no candidate, however fair.
            found, unheld = evaluation.columns(bound), 0 * to_array(used)
            return {name: values if name == "error" else values + unheld for name, values in found.items()} | {
                "cutoff": to_array(used)
            }

        return self.points(weights, self.in_batches(columns, len(weights), on_rows=False if by_chunks else None))

    def points(self, weights: Array, columns: dict[str, Array]) -> Points:
        defaults = {"lambda": math.nan, "converged": True, "cutoff": self.head.threshold}
        return Points(weights, {name: np.full(len(weights), value) for name, value in defaults.items()} | columns)

    @cached_property
    def backbones(self) -> Points:
        """Each backbone alone."""
        return self.measure(np.eye(len(self.members.backbones), len(self.members.names)))
