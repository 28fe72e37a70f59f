"""One process's part of a loader, and the exchange with the other processes."""

from __future__ import annotations

import io
import itertools
import zlib
from collections.abc import Sized
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from torch import Tensor, distributed
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, WeightedRandomSampler

from ..inputs import encode_labels
from .batches import PREDS, Table

Value = TypeVar("Value")


def _samplers_of(loader: Any) -> list[Any]:
    """The loader's sampler of batches or items, and each one that it draws from."""
    found: list[Any] = []
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler
    while sampler is not None and not any(sampler is outer for outer in found):
        found.append(sampler)
        is_wrapper = isinstance(sampler, DistributedSamplerWrapper)
        sampler = getattr(sampler.dataset, "_sampler", None) if is_wrapper else getattr(sampler, "sampler", None)
    return found


def _drops_items(sampler: Any) -> bool:
    if isinstance(sampler, DistributedSampler):
        return sampler.total_size < len(sampler.dataset)  # type: ignore[arg-type]
    if not isinstance(sampler, BatchSampler) or not sampler.drop_last:
        return False
    return not isinstance(sampler.sampler, Sized) or len(sampler.sampler) % sampler.batch_size > 0


def _resamples(sampler: Any) -> bool:
    goes_round_again = isinstance(sampler, RandomSampler) and sampler.num_samples > len(sampler.data_source)
    return goes_round_again or isinstance(sampler, WeightedRandomSampler) or getattr(sampler, "replacement", False)


class Shard:
    """Sees to it that, over all processes, each row counts once."""

    def __init__(self, trainer: Trainer, loader: Any) -> None:
        self.processes, self._root = trainer.world_size, trainer.strategy.root_device
        self._loader, self._samplers = loader, _samplers_of(loader)
        samplers = (getattr(owner, "sampler", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
        self._sampler = next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)
        # Otherwise the user splits the rows, evenly or not, or has forgotten to.
        self.is_managed = self.processes == 1 or self._sampler is not None or hasattr(loader, "splits_itself")
        self._padded_batch = self._find_padding()
        self._checksum: Tensor | int = 0
        self._first_preds: Tensor | None = None

    def _find_padding(self) -> int | None:
        """The batch that ends in a repeated item. A `DistributedSampler` gives each process one at most, last."""
        sampler, loader = self._sampler, self._loader
        if sampler is None or sampler.total_size <= (items := len(sampler.dataset)):  # type: ignore[arg-type]
            return None
        batches = loader.batch_sampler
        if (batches is not None and type(batches) is not BatchSampler) or not getattr(loader, "in_order", True):
            raise ValueError(
                f"The loader's {items} items are padded with repeats to divide among {sampler.num_replicas} processes, "
                "and its `batch_sampler` or `in_order=False` hides which those are. Use a plain `batch_size`."
            )
        real = len(range(sampler.rank, items, sampler.num_replicas))
        return None if real == sampler.num_samples else real // (1 if batches is None else batches.batch_size)

    def without_padding(self, table: Table, batch_index: int) -> Table:
        if batch_index != self._padded_batch:
            return table
        # With `batch_size=None` an item is a whole batch.
        kept = slice(0 if self._loader.batch_sampler is None else -1)
        return {key: column[kept] for key, column in table.items()}

    @property
    def dropped_items(self) -> bool:
        """Whether `drop_last` leaves something out."""
        return any(map(_drops_items, self._samplers))

    @property
    def resamples(self) -> bool:
        """Whether the rows are a draw from the data set, as in a training loader that balances classes."""
        return any(map(_resamples, self._samplers))

    def require_split_among_workers(self, preds: Tensor, batch_index: int) -> None:
        """Workers take turns, so if each reads all of an iterable data set, the first two batches are the same."""
        if batch_index > 1 or getattr(self._loader, "num_workers", 0) < 2:
            return
        first, self._first_preds = self._first_preds, preds
        comparable = isinstance(self._loader.dataset, IterableDataset) and len(preds) >= 8
        if comparable and first is not None and torch.equal(first, preds) and (preds != preds[0]).any():
            raise ValueError(
                "Each of the loader's `num_workers` yields the same rows, which would count several times. Split the "
                "iterable data set by `torch.utils.data.get_worker_info()`, or use one worker."
            )

    def note(self, chunk: Table) -> None:
        """Add rows to sums that do not depend on their order, by which `require_distinct` knows them again."""
        if self.is_managed:
            return
        preds = torch.as_tensor(chunk[PREDS])[:, :, 0].double().mean(1).cpu()
        columns = [torch.ones_like(preds), torch.as_tensor(chunk["target", "target"]).cpu().double()]
        for (argument, _), column in chunk.items():
            if argument == "groups":
                codes, labels = encode_labels(column, "groups", allow_missing=True)
                columns.append(preds.new_tensor([*(zlib.crc32(str(x).encode()) for x in labels), 0])[codes.cpu()])
        self._checksum = self._checksum + torch.stack(columns) @ torch.stack([columns[0], preds, preds.square()], 1)

    def require_distinct(self) -> None:
        """Refuse rows that more than one process has seen: they would pass for more evidence than there is."""
        if isinstance(sampler := self._sampler, DistributedSamplerWrapper):
            drawn: Any = sampler.dataset
            orders = self.gather([drawn[index] for index in range(min(len(drawn), 1000))])
            if any(order != orders[0] for order in orders):
                raise ValueError(
                    "The loader's `sampler` drew another order in each process, so they repeat some rows and miss "
                    "others. Use a `Subset` of the data set instead, or give the sampler a seeded `generator`."
                )
        if self.is_managed:
            return
        sums = [found for found in self.gather(self._checksum) if isinstance(found, Tensor)]
        for first, second in itertools.combinations(sums, 2):
            if first[0, 0] == second[0, 0] and torch.allclose(first, second, rtol=1e-6, atol=0):
                raise ValueError(
                    f"Several processes read the same {int(first[0, 0]):,} rows, since the loader is not split among "
                    "them. Let an iterable data set yield only the part for `torch.distributed.get_rank()`, leave "
                    "`use_distributed_sampler=True` for any other, or pass `devices=1`."
                )

    def any(self, flag: bool) -> bool:
        if self.processes == 1:
            return flag
        count = torch.tensor(int(flag), device=self._root)
        distributed.all_reduce(count)
        return bool(count)

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, of any shape, with tensors from other GPUs on this one's."""
        if self.processes == 1:
            return [value]
        buffer = io.BytesIO()
        torch.save(value, buffer)
        sent: list[Any] = [None] * self.processes
        distributed.all_gather_object(sent, buffer.getvalue())

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self._root)

        return [torch.load(io.BytesIO(content), place, weights_only=False) for content in sent]
