"""The groups that a group-aware head knows, and how it finds them in new rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .groups import Attribute, Grouping
from .inputs import MISSING, Label, encode_labels, label_order, list_labels, match_columns


@dataclass(frozen=True)
class GroupCoding:
    """Each group is a tuple of `(column, label)` conditions, all of which its rows meet."""

    columns: tuple[str, ...]
    conditions: tuple[tuple[tuple[int, Label], ...], ...]
    grouping: Grouping | None
    allow_missing: bool

    @classmethod
    def of(
        cls, columns: Sequence[str], attributes: Sequence[Attribute], grouping: Grouping | None, allow_missing: bool
    ) -> GroupCoding:
        conditions: list[tuple[tuple[int, Label], ...]] = []
        for index, attribute in enumerate(attributes):
            for label in attribute.labels:
                if grouping == "membership":
                    conditions.append(((list(columns).index(str(label)), 1),))
                elif grouping == "intersect" and len(columns) > 1 and isinstance(label, tuple):
                    conditions.append(tuple(enumerate(label)))
                else:
                    conditions.append(((index, label),))
        return cls(tuple(columns), tuple(conditions), grouping, allow_missing)

    @property
    def names(self) -> tuple[str, ...]:
        def name(column: int, label: Label) -> str:
            if self.grouping == "membership":
                return self.columns[column]
            return f"{self.columns[column]}={label}" if self.grouping == "separate" else str(label)

        return tuple(" & ".join(name(*condition) for condition in group) for group in self.conditions)

    def indicators(self, groups: Any) -> Tensor:
        """`(n, groups)`. An unknown label is an error, or NaN in a compiled or exported graph."""
        columns = list(match_columns(groups, "groups", self.columns).values())
        matches, missing, known = [], [], []
        for index, column in enumerate(columns):
            labels = self._labels(index)
            match, absent = _match(column, labels)
            matches.append(dict(zip(labels, match.unbind(), strict=True)))
            missing.append(absent)
            known.append(match.any(0) | absent if self.allow_missing else match.any(0))
        table = torch.stack([_all([matches[column][label] for column, label in group]) for group in self.conditions]).T
        usable = _all(known)
        if self.grouping == "intersect":
            usable = usable & (table.any(1) | torch.stack(missing).any(0))
        if torch.compiler.is_compiling():
            return torch.where(usable[:, None], table.float(), math.nan)
        if not usable.all():
            row = int((~usable).nonzero()[0])
            found = [column[row : row + 1].tolist()[0] for column in columns]
            expected = [0, 1] if self.grouping == "membership" else self._labels(0) if len(columns) == 1 else self.names
            raise ValueError(
                f"`groups` has the unknown or missing label {list_labels(found)} at position {row} "
                f"({int((~usable).sum())} such rows). The head knows {list_labels(expected, 30)}. "
                "Use those, or fit again with the new group."
            )
        return table

    def _labels(self, column: int) -> list[Label]:
        if self.grouping == "membership":
            return [0, 1]
        labels = [label for group in self.conditions for index, label in group if index == column]
        return list(dict.fromkeys(labels)) if torch.compiler.is_compiling() else sorted(set(labels), key=label_order)


def _all(flags: list[Tensor]) -> Tensor:
    return flags[0] if len(flags) == 1 else torch.stack([flag.to(flags[0].device) for flag in flags]).all(0)


def _match(column: Any, labels: Sequence[Label]) -> tuple[Tensor, Tensor]:
    """`(labels, n)`: which of them each row has; and whether it has none at all."""
    if isinstance(column, Tensor) and all(isinstance(label, int) for label in labels):
        numbers = column if column.is_floating_point() else column.long()
        return numbers == torch.tensor(labels, device=column.device)[:, None], numbers != numbers
    if isinstance(column, Tensor) and torch.compiler.is_compiling():
        raise ValueError(
            "A compiled or exported head takes `groups` as integers, but this one was fitted on "
            f"{list_labels(labels)}. Fit it on integer codes."
        )
    codes, found = encode_labels(column, "groups", allow_missing=True)
    table = torch.tensor([[label == known for known in labels] for label in (*found, None)], device=codes.device)
    return table[codes].T, codes == MISSING
