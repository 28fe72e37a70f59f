"""Groups that are declared in advance and numbered from 0, so that reading them needs no look at the values."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..criteria import Criterion
from ..groups import MAX_GROUPS, Attribute, Grouping
from ..inputs import MISSING, as_columns, as_vector, require_rows

NumGroups = int | Sequence[int]


def clamp_codes(values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Values forced into 0 to `size` - 1, and how many of them that changed."""
    codes = values.long().clamp(0, size - 1)
    return codes, (codes != values).count_nonzero()


@dataclass(frozen=True)
class Roster:
    """The number of values that each column of `groups` takes."""

    sizes: tuple[int, ...]

    @classmethod
    def declare(cls, num_groups: NumGroups, criterion: Criterion) -> Roster:
        groupings = {notion.grouping for _, notion in criterion.terms}
        given = tuple(num_groups) if isinstance(num_groups, Sequence) else (num_groups,)
        if not given or not all(isinstance(size, numbers.Integral) and 2 <= size <= MAX_GROUPS for size in given):
            raise ValueError(
                f"`num_groups` must be a whole number from 2 to {MAX_GROUPS}, or one for each column of `groups`; "
                f"got {num_groups!r}."
            )
        sizes = tuple(map(int, given))
        if "membership" in groupings:
            if len(sizes) > 1:
                raise ValueError(f'With grouping="membership", `num_groups` is the number of columns; got {sizes}.')
            sizes = (2,) * sizes[0]
        if len(sizes) > 1 and None in groupings:
            raise ValueError(
                f"`num_groups` declares {len(sizes)} columns. Say how to read them, on the criterion: "
                'grouping="intersect" or "separate".'
            )
        if "intersect" in groupings and math.prod(sizes) > MAX_GROUPS:
            raise ValueError(
                f"`num_groups` {sizes} makes {math.prod(sizes)} combinations; the limit is {MAX_GROUPS}. "
                'Merge some groups, or use grouping="separate".'
            )
        return cls(sizes)

    def columns(self, groups: object, rows: int) -> list[Tensor]:
        columns = [as_vector(column, "groups") for column in as_columns(groups, "groups").values()]
        if len(columns) != len(self.sizes):
            raise ValueError(
                f"`groups` has {len(columns)} column(s) but `num_groups` declares {len(self.sizes)}. "
                "Give `num_groups` one entry per column, and the criterion a `grouping`."
            )
        for column in columns:
            require_rows("groups", column.shape[0], rows)
        return columns

    def encode(self, columns: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The columns as codes, and the number of values that are not declared."""
        codes, strays = zip(*map(clamp_codes, columns, self.sizes), strict=True)
        return list(codes), sum(strays[1:], strays[0])

    def describe_strays(self, count: int) -> str:
        return (
            f"`groups` has {count} value(s) that are missing or not among the integers declared by `num_groups` "
            f"(0 to {', 0 to '.join(str(size - 1) for size in self.sizes)}). Number the groups from 0, "
            "drop those rows, or raise `num_groups`."
        )

    def attributes(self, codes: Sequence[Tensor], grouping: Grouping | None) -> tuple[Attribute, ...]:
        if grouping == "membership":
            slots = [torch.where(column == 1, position, MISSING) for position, column in enumerate(codes)]
            return (Attribute("groups", tuple(range(len(codes))), torch.stack(slots, 1), False),)
        if grouping == "intersect" and len(codes) > 1:
            joint = codes[0]
            for column, size in zip(codes[1:], self.sizes[1:], strict=True):
                joint = column.add(joint, alpha=size)
            return (Attribute("groups", tuple(itertools.product(*map(range, self.sizes))), joint[:, None], True),)
        return tuple(
            Attribute(str(position), tuple(range(size)), column.unsqueeze(1), True)
            for position, (column, size) in enumerate(zip(codes, self.sizes, strict=True))
        )

    def required(self, present: Tensor) -> Tensor:
        """The combinations that must be comparable: those `present`, and all if a column lacks a declared value."""
        table = present.reshape(self.sizes)
        seen = [table.movedim(axis, 0).reshape(size, -1).any(1).all() for axis, size in enumerate(self.sizes)]
        return present | ~torch.stack(seen).all()
