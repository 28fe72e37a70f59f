"""Measure binary decisions by counting. Any statistic of a decision and a label follows from four counts per cell."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..criteria import Parity
from ..criteria.part import Part
from ..criteria.placement import tally
from ..options import HeadOptions
from ..sample import Sample
from .errors import row_errors
from .points import Evaluation


class Confusion:
    """The four cases are numbered `2 * decision + label`."""

    def __init__(self, sample: Sample, parts: Sequence[Part], head: HeadOptions) -> None:
        self.sample, self.parts = sample, parts
        self.labels = sample.require_target().long()
        decision, label = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]], device=sample.device).double()[..., None]
        self._errors = row_errors(decision, label, head, "squared") / sample.total
        self._terms = [statistic_terms(part, decision, label) for part in parts]

    def of_decisions(self, decisions: Tensor) -> Evaluation:
        """For `(heads, n)` booleans."""
        return self.evaluate((self.labels.add(row, alpha=2) for row in decisions), 4, lambda counts: counts[None])

    def evaluate(self, codes: Iterable[Tensor], width: int, by_head: Callable[[Tensor], Tensor]) -> Evaluation:
        """Count each `(n,)` code below `width`. `by_head` turns `(..., width)` counts into `(heads, ..., cases)`."""
        sample, first = self.sample, self.parts[0]
        partitions = first.attribute.complete and not first.cells.placement.is_kernel
        counted = []
        for code in codes:
            tables = [part.cells.histogram(code, width) for part in self.parts]
            overall = tables[0].sum((0, 1, 2)) if partitions else tally(code, sample.weight, width)
            counted.append([by_head(table) for table in (overall, *tables)])
        overall, *tables = (torch.cat(pieces) for pieces in zip(*counted, strict=True))
        comparisons = []
        for part, table, terms in zip(self.parts, tables, self._terms, strict=True):
            assert isinstance(part.notion, Parity)
            comparisons.append(part.notion.compare_sums(part, *(table @ term for term in terms)))
        return Evaluation(overall @ self._errors, self.parts, comparisons)


def statistic_terms(part: Part, preds: Tensor, target: Tensor) -> list[Tensor]:
    """The numerator of the part's statistic, and its denominator if it has one."""
    assert isinstance(part.notion, Parity)
    return [term for term in part.notion.terms_of(preds, target) if term is not None]
