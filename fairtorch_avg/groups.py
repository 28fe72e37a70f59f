"""Who is compared with whom: group columns read as attributes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from .inputs import MISSING, Label, as_vector, describe_rows, encode_labels, label_order

Grouping = Literal["intersect", "separate", "membership"]
GROUPINGS = ("intersect", "separate", "membership")
MAX_GROUPS = 200


@dataclass(frozen=True)
class Attribute:
    """One set of groups to be compared with each other.

    `codes` is `(n, k)`: the positions in `labels` of each row's groups, padded with `MISSING`.
    `k` exceeds one only for membership columns. `complete` says that there is no padding.
    """

    name: str
    labels: tuple[Label, ...]
    codes: Tensor
    complete: bool

    def indicators(self) -> Tensor:
        """`(n, groups)` booleans."""
        return (self.codes[..., None] == torch.arange(len(self.labels), device=self.codes.device)).any(1)

    def to(self, device: torch.device) -> Attribute:
        return self if self.codes.device == device else replace(self, codes=self.codes.to(device))

    def including(self, labels: Sequence[Label]) -> Attribute:
        """The same rows, with `labels` listed even where they have no rows."""
        if set(labels) <= set(self.labels):
            return self
        merged = tuple(sorted({*self.labels, *labels}, key=label_order))
        positions = self.codes.new_tensor([*map(merged.index, self.labels), MISSING])
        return replace(self, labels=merged, codes=positions[self.codes])


def read_attributes(
    columns: Mapping[str, Any], grouping: Grouping | None, *, allow_missing: bool = False
) -> tuple[Attribute, ...]:
    """One attribute, or one per column for `grouping="separate"`."""
    if grouping == "membership":
        return (_membership(columns, allow_missing),)
    if grouping is None and len(columns) > 1:
        raise ValueError(
            f"`groups` has {len(columns)} columns. Say how to read them, on the criterion: "
            'grouping="intersect" (every combination), "separate" (each column by itself) '
            'or "membership" (0/1 columns).'
        )
    attributes = []
    for name, column in columns.items():
        argument = "groups" if len(columns) == 1 else f"groups[{name!r}]"
        codes, labels = encode_labels(column, argument, allow_missing=allow_missing, limit=MAX_GROUPS)
        complete = not allow_missing or not (codes == MISSING).any()
        attributes.append(Attribute(name, labels, codes.unsqueeze(1), complete))
    return (_intersection(attributes),) if grouping == "intersect" and len(columns) > 1 else tuple(attributes)


def _intersection(attributes: list[Attribute]) -> Attribute:
    device = attributes[0].codes.device
    table = torch.cat([attribute.codes.to(device) for attribute in attributes], 1)
    known = (table != MISSING).all(1)
    joint = table.new_zeros(int(known.sum()))
    labels: list[tuple[Label, ...]] = [()]
    for attribute, codes in zip(attributes, table[known].T, strict=True):
        size = len(attribute.labels)
        joint, present = encode_labels(joint * size + codes, "groups, intersected", limit=MAX_GROUPS)
        pairs = [divmod(code, size) for code in present if isinstance(code, int)]
        labels = [(*labels[earlier], attribute.labels[latest]) for earlier, latest in pairs]
    codes = table.new_full(known.shape, MISSING).masked_scatter(known, joint)
    return Attribute("groups", tuple(labels), codes[:, None], bool(known.all()))


def _membership(columns: Mapping[str, Any], allow_missing: bool) -> Attribute:
    if len(columns) > MAX_GROUPS:
        raise ValueError(f"`groups` has {len(columns)} membership columns; the limit is {MAX_GROUPS}.")
    labels = tuple(sorted(columns))
    table = torch.stack([as_vector(columns[name], "groups").float() for name in labels], 1)
    inside = table == 1
    invalid = ~(inside | (table == 0) | (table.isnan() & allow_missing))
    if invalid.any():
        raise ValueError(
            f'With grouping="membership", `groups` must hold 0 or 1, but is missing or has other values in '
            f'{describe_rows(invalid)}. Threshold the columns, or fit with `missing_groups="ignore"`.'
        )
    width = max(int(inside.sum(1).max()), 1) if len(inside) else 1
    codes = torch.where(inside, torch.arange(len(labels), device=table.device), MISSING)
    return Attribute("groups", labels, codes.topk(width, 1).values, complete=False)
