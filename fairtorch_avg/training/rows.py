"""Keep a pass's rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..fitting.recipe import Data, Recipe
from ..solvers.problem import Problem
from .batches import CORRECTORS, PREDS, Column, Table
from .shards import Shard

_BLOCK_BYTES = 1 << 25  # an allocation this large goes back to the system when it is freed


def join(pieces: list[Column]) -> Column:
    """One column from its pieces. It empties `pieces` as it goes, so that the rows are never held twice."""
    tensors = [piece for piece in pieces if isinstance(piece, Tensor)]
    if len(tensors) < len(pieces):
        labels = np.concatenate([np.array(piece.tolist(), dtype=object) for piece in pieces])
        pieces.clear()
        return labels
    pieces.clear()
    first = tensors[0]
    if len(tensors) == 1:
        return first
    dtype = first.dtype if all(piece.dtype == first.dtype for piece in tensors) else torch.float64
    if sum(piece.nbytes for piece in tensors) < 2 * _BLOCK_BYTES:
        return torch.cat([piece if piece.dtype == dtype else piece.to(dtype) for piece in tensors])
    stop = sum(map(len, tensors))
    joined = first.new_empty(stop, *first.shape[1:], dtype=dtype)
    while tensors:
        piece = tensors.pop()
        joined[stop - len(piece) : stop] = piece
        stop -= len(piece)
    return joined


def require_same_columns(tables: Sequence[Iterable[tuple[str, str]]]) -> None:
    first = set(tables[0])
    for table in tables:
        if changed := first ^ set(table):
            raise ValueError(
                f"`{min(changed)[0]}` has other columns in some batches than in others. Pass the same ones."
            )


def join_tables(tables: list[Table]) -> Table:
    """As `join`, for every column."""
    require_same_columns(tables)
    return {key: join([table.pop(key) for table in tables]) for key in list(tables[0])}


def as_data(table: Table) -> Data:
    def columns(wanted: str) -> dict[str, Any] | None:
        return {name: column for (argument, name), column in table.items() if argument == wanted} or None

    whole: dict[tuple[str, str], Any] = table
    return Data(
        whole[PREDS],
        whole["target", "target"],
        columns("groups"),
        columns("covariates"),
        whole.get(("sample_weight", "sample_weight")),
        whole.get(CORRECTORS),
    )


class RowStore:
    """Every row, so that any solver can use them."""

    def __init__(self) -> None:
        self._blocks: list[Table] = []
        self._chunks: list[Table] = []

    def add(self, chunk: Table) -> None:
        self._chunks.append(chunk)
        if sum(waiting[PREDS].nbytes for waiting in self._chunks) >= _BLOCK_BYTES:
            self._blocks.append(join_tables(self._chunks))
            self._chunks.clear()

    def gather(self, shard: Shard) -> Data:
        """The rows of all processes."""
        own = self._blocks + self._chunks
        self._blocks, self._chunks = [], []
        tables: list[Table] = []
        # Block by block, since what is sent is copied on the way.
        for index in range(max(shard.gather(len(own)))):
            tables += filter(None, shard.gather(own[index] if index < len(own) else None))
        return as_data(join_tables(tables))

    def calibrate(self, recipe: Recipe, shard: Shard) -> tuple[Recipe, Problem]:
        return recipe.calibrate(self.gather(shard))

    def on_fresh(self, recipe: Recipe, shard: Shard) -> Problem:
        return recipe.on_fresh(self.gather(shard))
