"""Measure binary decisions by counting. Any statistic of a decision and a label follows from four counts per cell."""

from __future__ import annotations

from collections.abc import Sequence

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
        self._errors = row_errors(decision, label, head, "squared")
        self._terms = [statistic_terms(part, decision, label) for part in parts]

    def histograms(self, codes: Tensor, width: int) -> list[Tensor]:
        """The weight of each `(n,)` code below `width`: over all rows, and then in each part's cells."""
        first, tables = self.parts[0], [part.cells.histogram(codes, width) for part in self.parts]
        partitions = first.attribute.complete and not first.cells.placement.is_kernel
        return [tables[0].sum((0, 1, 2)) if partitions else tally(codes, self.sample.weight, width), *tables]

    def evaluate(self, overall: Tensor, *tables: Tensor) -> Evaluation:
        """From `(heads, ..., cases)` counts, laid out as by `histograms`."""
        comparisons = []
        for part, table, terms in zip(self.parts, tables, self._terms, strict=True):
            assert isinstance(part.notion, Parity)
            comparisons.append(part.notion.compare_sums(part, *(table @ term for term in terms)))
        return Evaluation(overall @ self._errors / self.sample.total, self.parts, comparisons)


def statistic_terms(part: Part, preds: Tensor, target: Tensor) -> list[Tensor]:
    """The numerator of the part's statistic, and its denominator if it has one."""
    assert isinstance(part.notion, Parity)
    return [term for term in part.notion.terms_of(preds, target) if term is not None]
