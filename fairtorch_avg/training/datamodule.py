"""Split rows in memory into loaders."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from ..batching import require_length, take_rows
from ..groups import MAX_GROUPS
from ..inputs import (
    as_columns,
    as_tensor,
    as_vector,
    encode_labels,
    list_labels,
    require_aligned,
    require_number,
    seeded,
)

if TYPE_CHECKING:
    import pandas as pd

Names = str | Sequence[str]


def _table(values: Any, name: str) -> Any:
    columns = as_columns(values, name)
    return columns[name] if list(columns) == [name] else columns


@dataclass(frozen=True)
class Slices:
    """A loader that takes each batch in one indexing step, and deals the rows among processes without repeats."""

    columns: dict[str, Any]
    rows: Tensor
    batch_size: int
    rank: int = 0
    processes: int = 1

    splits_itself = True

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / (self.batch_size * self.processes))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for rows in self.rows.tensor_split(len(self) * self.processes)[self.rank :: self.processes]:
            yield take_rows(self.columns, rows)


class CalibrationDataModule(LightningDataModule):
    """Splits rows into calibration, validation and test parts, each with the same mix of groups.

    Batches are mappings. Use rows that the backbones were not trained on.

    Args:
        inputs: What the backbones take: a tensor, array, DataFrame or list, or a tuple or mapping of them.
        target, groups, covariates, sample_weight: As for `fit_front`.
        validation_size, test_size: Shares of the rows. The rest calibrate.
        batch_size: The most rows in a batch.
        seed: Decides the split.

    Attributes:
        rows: The positions of the `"calibration"`, `"validation"` and `"test"` rows.
    """

    def __init__(
        self,
        inputs: Any,
        target: Any,
        groups: Any,
        *,
        covariates: Any = None,
        sample_weight: Any = None,
        validation_size: float = 0.25,
        test_size: float = 0.0,
        batch_size: int = 1024,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_number("validation_size", validation_size, 0, 1, closed=True)
        require_number("test_size", test_size, 0, 1, closed=True)
        require_number("batch_size", batch_size, 1, 2**63, closed=True)
        if validation_size + test_size >= 1:
            raise ValueError("`validation_size` and `test_size` leave no calibration rows. Keep their sum below 1.")
        require_aligned(inputs=inputs, target=target, groups=groups, covariates=covariates, sample_weight=sample_weight)
        if isinstance(inputs, list) and inputs and isinstance(inputs[0], Tensor):
            raise TypeError("`inputs` is a list of tensors. Stack them if they are rows, or pass a tuple of arguments.")
        self.columns = {"inputs": inputs, "target": as_vector(target, "target"), "groups": _table(groups, "groups")}
        if covariates is not None:
            self.columns["covariates"] = _table(covariates, "covariates")
        if sample_weight is not None:
            self.columns["sample_weight"] = as_vector(sample_weight, "sample_weight")
        size = len(self.columns["target"])
        for name, values in self.columns.items():
            require_length(name, values, size)
        self.batch_size = int(batch_size)
        self.rows = _split(self.columns["groups"], size, validation_size, test_size, seed)
        if not len(self.rows["validation"]):
            vars(self)["val_dataloader"] = None  # how Lightning is told that there is none

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        inputs: Sequence[str],
        target: str,
        groups: Names,
        covariates: Names | None = None,
        sample_weight: str | None = None,
        **options: Any,
    ) -> Self:
        """From column names. The `inputs` columns, which must be numbers, become one tensor."""

        def columns(argument: str, names: Names | None) -> Any:
            if names is None:
                return None
            if absent := [name for name in ([names] if isinstance(names, str) else names) if name not in frame]:
                raise ValueError(f"`{argument}` names {list_labels(absent)}, which `frame` lacks. Check the spelling.")
            return frame[names if isinstance(names, str) else list(names)]

        return cls(
            as_tensor(columns("inputs", [inputs] if isinstance(inputs, str) else inputs), "inputs"),
            columns("target", target),
            columns("groups", groups),
            covariates=columns("covariates", covariates),
            sample_weight=columns("sample_weight", sample_weight),
            **options,
        )

    def setup(self, stage: str) -> None:
        # Checked here because an error inside a loader hook leaves Lightning's patch on `DataLoader` in place.
        part = "validation" if stage == "validate" else "test"
        if stage != "fit" and not len(self.rows[part]):
            raise ValueError(f"There are no {part} rows. Raise `{part}_size`, or pass a loader to the Trainer.")

    def _loader(self, part: str) -> Slices:
        place = (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)
        return Slices(self.columns, self.rows[part], self.batch_size, *place)

    def train_dataloader(self) -> Slices:
        return self._loader("calibration")

    def val_dataloader(self) -> Slices:
        return self._loader("validation")

    def test_dataloader(self) -> Slices:
        return self._loader("test")

    def predict_dataloader(self) -> Slices:
        return self._loader("test")


def _split(groups: Any, size: int, validation_size: float, test_size: float, seed: int) -> dict[str, Tensor]:
    order = torch.randperm(size, generator=seeded(seed))
    for column in as_columns(groups, "groups").values():
        codes = encode_labels(column, "groups", allow_missing=True, limit=MAX_GROUPS)[0].cpu()
        order = order[codes[order].argsort(stable=True)]
    # Taking rows at even intervals of an order sorted by group gives each group its share, to within a row.
    held_out = _evenly(size, validation_size + test_size)
    tested = _evenly(int(held_out.sum()), test_size / (validation_size + test_size or 1))
    parts = {"calibration": order[~held_out], "validation": order[held_out][~tested], "test": order[held_out][tested]}
    return {name: rows.sort().values for name, rows in parts.items()}


def _evenly(size: int, share: float) -> Tensor:
    return torch.from_numpy(np.diff(np.floor(np.arange(size + 1) * share + 0.5)) > 0)
