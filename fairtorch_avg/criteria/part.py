"""One notion, for one attribute, on given rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..groups import Attribute
from ..inputs import MISSING
from ..sample import Sample
from .cells import Cells
from .conditioning import Levels
from .contrast import Distances, Scope
from .placement import place

if TYPE_CHECKING:
    from .base import Notion


@dataclass(frozen=True)
class Part:
    """`included` is `(labels, groups)`: the cells that the goal covers."""

    name: str
    coefficient: float
    notion: Notion
    sample: Sample
    attribute: Attribute
    label: Levels | None
    cells: Cells
    included: Tensor
    favorable_label: int | None = None

    @property
    def has_pairs(self) -> bool:
        return len(self.attribute.labels) > 1

    @property
    def is_conditional(self) -> bool:
        return self.notion.given is not None or self.notion.target_conditioning is not None

    @cached_property
    def scope(self) -> Scope:
        return Scope(self.cells.support(self.cells.mass), self.cells.share[..., None], self.included)

    @cached_property
    def marginal_cells(self) -> Cells:
        """Cells by label and group alone, in which each group's overall rate is read."""
        return Cells(place(self.sample, self.attribute, self.label)) if self.is_conditional else self.cells

    def row_counts(self) -> Tensor:
        """`(labels, groups)`: the number of rows that have weight."""
        cells = self.marginal_cells
        if self.sample.weight is not None:
            cells = Cells(replace(cells.placement, weight=(self.sample.weight > 0).double()))
        return cells.mass[:, 0, :, 0].round().to(torch.int64)

    def grouped_share(self) -> float:
        """The share of the rows, by weight, that have a group."""
        if self.attribute.complete:
            return 1.0
        return float(self.sample.mean((self.attribute.codes != MISSING).any(1).double()))

    def cell_name(self, label: int, group: int) -> str:
        """Such as `sex=F` or `b, target=1`."""
        value = self.attribute.labels[group]
        text = " & ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        if self.notion.grouping == "separate":
            text = f"{self.attribute.name}={text}"
        return text if self.label is None else f"{text}, target={label}"

    def compare(self, outputs: Tensor) -> Distances:
        return self.notion.compare(self, outputs)
