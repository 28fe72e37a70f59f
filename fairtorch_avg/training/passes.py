"""One pass over a loader."""

from __future__ import annotations

import warnings
from typing import Any, Generic, Protocol, TypeVar

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch import Tensor

from ..fitting.record import FairnessWarning
from .batches import CORRECTORS, PREDS, Batch, Table
from .rows import join_tables
from .shards import Shard

_CHUNK_ROWS = 1 << 16
_CHUNK_VALUES = 1 << 21
_CHUNK_BATCHES = 1024
_RESAMPLED = "loader's `sampler` draws rows unevenly or with replacement. Use a loader without it."
UNCERTIFIED = (
    "`confidence` needs one whole pass over validation rows, but {}, so nothing was certified. Pass a validation "
    "loader without `drop_last`, and leave `limit_val_batches` and `check_val_every_n_epoch` at their defaults."
)


class Takes(Protocol):
    def add(self, chunk: Table) -> None: ...


Store = TypeVar("Store", bound=Takes)


class Pass(Generic[Store]):
    """Hands batches to a store in large chunks, so that a batch costs little and a GPU need not wait."""

    def __init__(self, trainer: Trainer, loader: Any, store: Store) -> None:
        self.shard, self.store, self.loader = Shard(trainer, loader), store, loader
        self.batches = self.rows = 0
        self.corrector_widths: list[int] = []
        self._waiting: list[Table] = []
        self._waiting_rows = 0

    def add(self, batch: Batch, preds: Tensor, correctors: list[Tensor]) -> None:
        table = batch.table(preds)
        if correctors:
            self.corrector_widths = [columns.shape[1] for columns in correctors]
            table[CORRECTORS] = torch.cat([columns.to(preds.device) for columns in correctors], 1)
        self.shard.require_split_among_workers(preds, self.batches)
        table = self.shard.without_padding(table, self.batches)
        self.batches += 1
        if rows := table[PREDS].shape[0]:
            self._waiting.append(table)
            self._waiting_rows += rows
            most = min(_CHUNK_ROWS, _CHUNK_VALUES // (preds.shape[1] * preds.shape[2]))
            if self._waiting_rows >= most or len(self._waiting) >= _CHUNK_BATCHES:
                self._hand_over()

    def _hand_over(self) -> None:
        if self._waiting:
            chunk = join_tables(self._waiting)
            self.rows += self._waiting_rows
            self._waiting, self._waiting_rows = [], 0
            self.store.add(chunk)
            self.shard.note(chunk)

    def finish(self) -> None:
        """Every process must call this. From here on `rows` counts those of all."""
        self._hand_over()
        self.shard.require_distinct()
        counts, widths = zip(*self.shard.gather((self.rows, self.corrector_widths)), strict=True)
        self.rows, self.corrector_widths = sum(counts), max(widths)
        if not self.rows:
            raise ValueError("The loader gave no rows. Check its length, `drop_last` and the Trainer's limits.")

    def _was_cut_short(self, reached_end: bool) -> bool:
        """Whether some process left rows out. `reached_end` answers for a loader that has no length."""
        if (length := sized_len(self.loader)) is not None:
            reached_end = self.batches >= length
        return self.shard.any(not reached_end or self.shard.dropped_items)

    def warn_unless_whole(self, reached_end: bool) -> None:
        """For calibration, where a fit on other rows than the user meant is still a fit."""
        if self._was_cut_short(reached_end):
            message = (
                f"The fit used {self.rows:,} rows: `limit_train_batches`, `max_steps`, `drop_last` or an early "
                "stop may have left others out. The goal is met on the rows used."
            )
            warnings.warn(message, FairnessWarning, stacklevel=1)
        if self.shard.resamples:
            message = f"The calibration {_RESAMPLED} The goal is met on that draw, and may not be on the data set."
            warnings.warn(message, FairnessWarning, stacklevel=1)

    def require_whole(self, reached_end: bool) -> None:
        """For a certificate."""
        if self._was_cut_short(reached_end):
            raise ValueError(UNCERTIFIED.format(f"the pass was cut short at {self.rows:,} rows"))
        if self.shard.resamples:
            raise ValueError(f"`confidence` needs each validation row once, but that {_RESAMPLED}")
