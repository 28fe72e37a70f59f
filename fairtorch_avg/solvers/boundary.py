"""How decisions change when the weights do: exactly along a line, and to first order near the cut-off."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..criteria import Parity
from ..criteria.cells import divide
from ..criteria.contrast import Means
from ..criteria.part import Part
from ..members import finish_scores
from ..sample import rows_where, take
from .confusion import statistic_terms
from .cuts import LinearMeans
from .moments import chunks
from .points import Array, Points, to_array
from .problem import Problem

_BAND = 0.5  # of the margins' standard deviation
_BAND_ROWS = 100
_SWEEP_VALUES = 200_000
_PLAIN_STEPS = 6


class Lines:
    """Measures the heads `start + t / (1 - |t|) * step` at even values of `t`; 1/2 is `start + step`."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.is_exact = problem.members.width == 1 and problem.head.positive_rate is None

    def measure(self, start: Array, step: Array, span: tuple[float, float] = (0, 0.5), steps: int = 64) -> Points:
        problem, (low, high) = self.problem, span
        steps = min(steps, max(_SWEEP_VALUES // problem.table_size // 2 * 2, 8))
        steps = steps if self.is_exact else _PLAIN_STEPS
        t = np.linspace(low, high, steps + 1)
        weights = start + (t / (1 - np.abs(t)))[:, None] * step
        weights = weights.clip(0) if problem.head.nonnegative else weights
        weights /= weights.sum(1, keepdims=True)
        if not self.is_exact:
            return problem.measure(weights)
        # Each row flips once along the whole line, so a histogram of where gives every head in one pass.
        labels = problem.confusion.labels
        codes = torch.empty_like(labels)
        for rows, scores in problem.scores_in_chunks(np.stack([start, step])):
            margin, change = scores[..., 0]
            margin -= problem.head.threshold + 1e-13  # a score on the cut-off is a decision of 0
            flip = margin.div_(margin.abs().copysign_(change).add_(change))
            codes[rows] = flip.add_(low).mul_(-steps / (high - low)).add_(1).clamp_(0, steps + 1)
            codes[rows].mul_(4).add_(labels[rows]).add_(change.signbit(), alpha=2)

        def by_head(histogram: Tensor) -> Tensor:
            flipped = histogram.unflatten(-1, (steps + 2, 4)).movedim(-2, 0).cumsum(0)
            return flipped[-1] - flipped[:-1] + flipped[:-1].roll(2, -1)

        tables = map(by_head, problem.confusion.histograms(codes, 4 * (steps + 2)))
        return problem.points(weights, problem.confusion.evaluate(*tables).columns())


@dataclass(frozen=True)
class Boundary:
    """The rows near one head's decision boundary. Each is about to move from `loser` to `winner` or back.

    `slopes`, `(rows, k)`, is how their margins move along the search directions. `density` stands in for the
    derivative of the step at the boundary.
    """

    problem: Problem
    decisions: Tensor
    rows: Tensor
    winner: Tensor
    loser: Tensor
    density: Tensor
    slopes: Tensor
    width: float

    @classmethod
    def of(cls, problem: Problem, weights: Array, directions: Array, everywhere: bool = False) -> Boundary:
        """`directions` is `(k, members)`. `everywhere` counts all rows alike."""
        scores = problem.scores(weights[None])
        cutoff = problem.cutoffs(scores).nan_to_num(problem.head.threshold)
        scores, classes = scores[0], scores.shape[-1]
        decisions = finish_scores(scores, "decision", cutoff)
        if classes == 1:
            margin = scores[:, 0].sub_(cutoff)
        else:
            top = scores.topk(2, 1)
            margin = top.values[:, 0] - top.values[:, 1]
        mean, weight = problem.sample.mean, problem.sample.weight
        width = _BAND * float(mean((margin - mean(margin)).square_())) ** 0.5 + 1e-9
        if everywhere:
            rows, density = torch.arange(len(margin), device=margin.device), margin.fill_(1)
        else:
            distance = margin.abs_()
            wanted = min(_BAND_ROWS / problem.sample.effective_rows, 0.5)
            while float(mean((near := distance < width).double())) < wanted:
                width *= 2
            rows = rows_where(near if weight is None else near & (weight > 0))
            density = (1 - take(distance, rows) / width) / width
        if classes == 1:
            winner, loser = (density.new_full((), side).expand(len(rows), 1) for side in (1, 0))
        else:
            winner, loser = torch.eye(classes, dtype=scores.dtype, device=scores.device)[top.indices[rows]].unbind(1)
        coefficients = problem.coefficients(directions)
        slopes = coefficients.new_empty(len(coefficients), len(rows)).T
        for chunk in chunks(len(rows), coefficients.shape[1] + problem.members.values_per_row):
            features = problem.features(rows[chunk])
            if classes == 1:
                slopes[chunk] = features.scores(coefficients)[..., 0].T
            else:
                slopes[chunk] = features.along(winner[chunk] - loser[chunk]) @ coefficients.T
        if problem.head.positive_rate is not None:
            # The cut-off follows the scores at the boundary.
            mass = density if weight is None else density * weight[rows]
            slopes = slopes - mass @ slopes / mass.sum()
        return cls(problem, decisions, rows, winner, loser, density, slopes, width)

    def curvature(self) -> Array:
        """The Hessian of the expected error, if the least-squares scores are the true probabilities."""
        weight = self.problem.sample.weight
        mass = self.density if weight is None else self.density * weight[self.rows]
        return to_array(self.slopes.T @ (self.slopes * mass[:, None])) / self.problem.sample.total

    def linearise(self, part: Part) -> LinearMeans:
        """The part's real means, with their smoothed derivatives along the directions."""
        assert isinstance(part.notion, Parity)
        cells, outcomes = part.cells, self.problem.sample.outcomes(self.rows)
        sums = [cells.sums(term) for term in part.notion.row_terms(part, self.decisions.double()) if term is not None]
        flows = (self.slopes * self.density[:, None]).T
        # Filled in place: small results kept between large temporaries would fragment the heap.
        changes = [total.new_empty(len(flows), *total.shape) for total in sums]
        terms = (statistic_terms(part, side, outcomes) for side in (self.winner, self.loser))
        for change, won, lost in zip(changes, *terms, strict=True):
            size, flip = max((1 << 20) // max(won.numel(), 1), 1), won - lost
            for batch, into in zip(flows.split(size), change.split(size), strict=True):
                into.copy_(cells.sums(batch[..., None] * flip, self.rows))
        at = self.problem.compare_sums(part, *sums)
        if len(sums) == 1:
            return LinearMeans(at, divide(changes[0], cells.mass))
        slopes = divide(changes[0] - divide(*sums) * changes[1], sums[1])
        return LinearMeans(at, slopes)

    def contrast_slopes(self, part: Part) -> Array:
        """`(terms, k)`: how the differences between groups move."""
        model = self.linearise(part)
        return to_array(Means(model.slopes, model.at.scope).residuals()).T
