"""Measure heads on given rows, with the sampling error of every figure."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..criteria import Parity
from ..criteria.part import Part
from ..criteria.placement import Placement
from ..inputs import require_number
from ..solvers.errors import row_errors
from ..solvers.points import Array, Points
from ..solvers.problem import Problem
from .bounds import Comparison, Limits, obstacle
from .estimates import Estimates, estimate

_BATCH_VALUES = 1 << 18


def read_confidence(confidence: float) -> float:
    require_number("confidence", confidence, 0.5, 1)
    return float(confidence)


class Trial:
    """Some heads on the rows of a problem. `outputs(heads)` gives `(heads, n, width)` for a slice of them."""

    def __init__(self, problem: Problem, count: int, outputs: Callable[[slice], Tensor]) -> None:
        if problem.inputs is None:
            raise ValueError("Confidence limits need the rows, but `keep_rows=False` keeps only sums. Keep the rows.")
        self.problem, self._outputs = problem, outputs
        step = max(_BATCH_VALUES // (problem.sample.size * problem.members.width), 1)
        self._batches = [slice(start, start + step) for start in range(0, count, step)]

    @classmethod
    def of(cls, problem: Problem, points: Points) -> Trial:
        return cls(
            problem, len(points), lambda heads: problem.outputs(points.weights[heads], points["cutoff"][heads])[0]
        )

    @cached_property
    def _corners(self) -> tuple[Tensor, Tensor] | None:
        """Outputs and outcomes of rows that are wholly right or wholly wrong, if outputs are bounded."""
        width = self.problem.members.width
        if self.problem.head.output == "score":
            return None
        labels = torch.eye(max(width, 2), dtype=torch.float64, device=self.problem.sample.device)[:, -width:]
        return torch.cat([labels, labels]), torch.cat([labels, labels.roll(1, 0)])

    def _rates(self, part: Part, placement: Placement, outputs: Tensor) -> Estimates:
        notion, corners = part.notion, self._corners
        if isinstance(notion, Parity) and not notion.pools_columns:
            return estimate(placement, notion.row_terms(part, outputs), corners and notion.terms_of(*corners))
        return estimate(placement, (outputs, None), corners and (corners[0], None))

    def _errors(self, placement: Placement, outputs: Tensor) -> Estimates:
        problem, corners = self.problem, None
        if self._corners is not None and problem.options.loss != "log":
            corners = row_errors(*self._corners, problem.head, problem.options.loss)[:, None], None
        return estimate(placement, (problem.row_errors(outputs)[..., None], None), corners)

    def _gather(self, measure: Callable[[Tensor], Sequence[Estimates]]) -> list[Estimates]:
        with torch.no_grad():
            pieces = [measure(self._outputs(batch)) for batch in self._batches]
        return [Estimates.join(found) for found in zip(*pieces, strict=True)]

    @cached_property
    def rates(self) -> list[Estimates]:
        """Per part, each group's rate over all strata."""
        parts = self.problem.parts
        return self._gather(lambda outputs: [self._rates(p, p.marginal_cells.placement, outputs) for p in parts])

    @cached_property
    def errors(self) -> list[Estimates]:
        """Per part, each group's error; and last, the error over all rows."""
        sample = self.problem.sample
        everyone = Placement(
            (1, 1, 1), torch.zeros(sample.size, 1, dtype=torch.int64, device=sample.device), None, sample.weight
        )
        placements = [*(part.marginal_cells.placement for part in self.problem.parts), everyone]
        return self._gather(lambda outputs: [self._errors(placement, outputs) for placement in placements])

    def _comparison(self, index: int) -> Comparison:
        part = self.problem.parts[index]
        if part.is_conditional:
            estimates = self._gather(lambda outputs: [self._rates(part, part.cells.placement, outputs)])[0]
        else:
            estimates = self.rates[index]
        # Shared rows can only correlate two rates of 0s and 1s positively, which narrows their difference.
        overlapping = part.attribute.codes.shape[1] > 1 and self.problem.head.output != "decision"
        return Comparison(part, estimates, overlapping)

    @cached_property
    def limits(self) -> Limits | None:
        """`None` if some part has no valid limits."""
        if any(obstacle(part.notion) for part in self.problem.parts):
            return None
        return Limits(tuple(map(self._comparison, range(len(self.problem.parts)))))

    def overall(self, confidence: float) -> dict[str, tuple[Array, Array]]:
        """Intervals of each head's `error`, `gap` and `ratio`. Those that have none are NaN."""
        low, high = (end.ravel() for end in self.errors[-1].interval(confidence))
        unknown = np.full_like(low, math.nan)
        return {"error": (low, high)} | {
            name: (unknown, unknown) if self.limits is None else self.limits.interval(name == "ratio", confidence)
            for name in ("gap", "ratio")
        }

    def cell(self, figure: str, part: int, label: int, group: int, column: int) -> Estimates:
        """One cell's `"rate"` or `"error"`, with a value per head."""
        found, column = (self.rates[part], column) if figure == "rate" else (self.errors[part], 0)
        return found.map(lambda values: values[:, label, 0, group, column])

    @property
    def counts_rows(self) -> bool:
        """Whether the limits rest on exact binomial ones, and so do not need many rows."""
        problem = self.problem
        plain = problem.head.output == "decision" and problem.sample.weight is None
        return (
            plain
            and not any(part.is_conditional for part in problem.parts)
            and all(
                np.allclose(found.variance, found.share * (1 - found.share), rtol=0, atol=1e-9, equal_nan=True)
                for found in self.rates
            )
        )
