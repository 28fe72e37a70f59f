"""Additive sums from which the squared error and linear criteria follow, for any weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..criteria import DisparateMistreatment
from ..criteria.cells import Cells
from ..criteria.part import Part
from ..criteria.products import BLOCK, own_products, products
from ..members import Features, Members
from ..sample import ALL, Rows, Sample, rows_where

_CHUNK_VALUES = 1 << 20
_FEW_CELLS = 4


def chunks(rows: int, values_per_row: int) -> list[slice]:
    """Slices that fit in the cache."""
    size = max(_CHUNK_VALUES // values_per_row // BLOCK, 1) * BLOCK
    return [ALL] if 0 < rows <= size else [slice(start, start + size) for start in range(0, rows, size)]


def add_up(pieces: Iterable[list[Tensor]]) -> list[Tensor]:
    """The totals of each chunk's sums, which are overwritten."""
    totals: list[Tensor] = []
    for sums in pieces:
        totals = [earlier.add_(later) for earlier, later in zip(totals, sums, strict=True)] if totals else sums
    return totals


def gram_of(features: Features, outcomes: Tensor, weight: Tensor | None) -> Tensor:
    """Weighted sums of products of the features and, last, the target less the origin."""
    vector, scalar, target = features.vector, features.with_one(), outcomes - features.origin
    if weight is not None:
        root = weight.sqrt()[:, None]
        vector, scalar, target = vector * root[..., None], scalar * root, target * root
    _, count, width = vector.shape
    stacked = vector.transpose(1, 2).reshape(-1, count)
    rest = torch.cat([scalar.T, target.T]).T
    cross = products(rest, vector.flatten(1)).unflatten(1, (count, width)).transpose(1, 2)
    small, split = own_products(rest), scalar.shape[1]
    lower = torch.cat([cross[:split].flatten(0, 1), cross[split:].diagonal().sum(-1)[None]])
    on_scalar = torch.kron(small[:split, :split].contiguous(), torch.eye(width, dtype=small.dtype, device=small.device))
    on_target = small[:split, split:].reshape(-1, 1)
    corner = torch.cat(
        [torch.cat([on_scalar, on_target], 1), torch.cat([on_target.T, small[split:, split:].trace()[None, None]], 1)]
    )
    return torch.cat([torch.cat([own_products(stacked), lower.T], 1), torch.cat([lower, corner], 1)])


def compares_squared_error(part: Part) -> bool:
    notion = part.notion
    return type(notion) is DisparateMistreatment and notion.a == 2 and not part.is_conditional


@dataclass(frozen=True)
class PartSums:
    """What one part needs; `None` where it does not.

    `local` and `marginal` are unfinished sums of `feature_columns` in the part's cells and marginal cells.
    `grams` has a Gram matrix for each marginal cell.
    """

    local: Tensor | None = None
    marginal: Tensor | None = None
    grams: Tensor | None = None


def feature_columns(cells: Cells, features: Features, rows: Rows) -> Tensor:
    """`(..., 1 + kernel columns, K)`: the cells' sums of the vector features and then the scalar ones."""
    blocks = [features.vector.flatten(1), *([] if features.scalar is None else [features.scalar])]
    return torch.cat([cells.accumulate(block, rows).unflatten(-1, (-1, block.shape[1])) for block in blocks], -1)


def finish_features(cells: Cells, sums: Tensor, members: Members) -> Tensor:
    """`(features, labels, strata, groups, width)`: each feature's local sums as if it were the score."""
    local, width = cells.finish(sums.flatten(-2)), members.width
    vector, scalar = local.tensor_split([(len(members.backbones) + len(members.groups)) * width], -1)
    by_class = torch.cat([cells.mass, scalar], -1)[..., None, None] * torch.eye(width, device=local.device)
    return torch.cat([vector.unflatten(-1, (-1, width)), by_class.flatten(-3, -2)], -2).movedim(-2, 0).contiguous()


@dataclass(frozen=True)
class Moments:
    """Every field adds over batches and processes that share the same members and cells."""

    gram: Tensor
    parts: tuple[PartSums, ...]

    @classmethod
    def of(
        cls,
        members: Members,
        features_of: Callable[[Rows], Features],
        sample: Sample,
        parts: Sequence[Part],
        *,
        all_grams: bool = False,
        prefer_grams: bool = False,
    ) -> Moments:
        linear = {id(c): c for p in parts if p.notion.is_prediction for c in (p.cells, p.marginal_cells)}
        values_per_row = members.values_per_row + 3

        def gram(features: Features, rows: Rows) -> Tensor:
            return gram_of(features, sample.outcomes(rows), sample.weights(rows))

        def cell_grams(part: Part) -> Tensor:
            placement = part.marginal_cells.placement
            size = members.loading.shape[1] + 1
            grams = placement.index.new_zeros(math.prod(placement.shape), size, size, dtype=torch.float64)
            for cell, into in enumerate(grams):
                inside = placement.index == cell
                inside = inside if placement.share is None else inside & (placement.share > 0)
                inside = rows_where(inside[:, 0] if inside.shape[1] == 1 else inside.any(1))
                for chunk in chunks(len(inside), values_per_row):
                    into += gram(features_of(inside[chunk]), inside[chunk])
            return grams.unflatten(0, placement.shape)

        if prefer_grams and len(parts) == 1 and _splits_in_few(first := parts[0]):
            # One pass then gives every sum, and each group's error needs no other.
            grams = cell_grams(first)
            own = _columns_in(grams, members) if first.notion.is_prediction else None
            return cls(grams.sum((0, 1, 2)), (PartSums(own, own, grams),))

        def sums_of(rows: Rows) -> list[Tensor]:
            features = features_of(rows)
            return [gram(features, rows), *(feature_columns(cells, features, rows) for cells in linear.values())]

        total = add_up(map(sums_of, chunks(sample.size, values_per_row)))
        sums = dict(zip(linear, total[1:], strict=True))
        return cls(
            total[0],
            tuple(
                PartSums(
                    sums.get(id(part.cells)),
                    sums.get(id(part.marginal_cells)) if part.notion.is_prediction else None,
                    cell_grams(part) if all_grams or compares_squared_error(part) else None,
                )
                for part in parts
            ),
        )


def _splits_in_few(part: Part) -> bool:
    return part.attribute.complete and not part.is_conditional and part.cells.mass.numel() <= _FEW_CELLS


def _columns_in(grams: Tensor, members: Members) -> Tensor:
    """`feature_columns`, read off the cells' products with the features that are always one."""
    vectors, width = len(members.backbones) + len(members.groups), members.width
    with_one = grams[..., :-1, vectors : vectors + width]
    return torch.cat([with_one[..., :vectors, :].flatten(-2), with_one[..., vectors + width :: width, 0]], -1)[
        ..., None, :
    ]


def squared_errors(grams: Tensor, coefficients: Tensor) -> Tensor:
    """`(heads, ...)`: the summed squared errors of `(heads, features)` coefficients, for `(..., F + 1, F + 1)`."""
    residual = torch.nn.functional.pad(coefficients, (0, 1), value=-1.0)
    return ((residual @ grams) * residual).sum(-1).movedim(-1, 0).clamp(min=0)
