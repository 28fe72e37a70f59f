"""Everything that is known about some rows, other than the predictions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .groups import Attribute, Grouping, read_attributes
from .inputs import (
    as_columns,
    as_tensor,
    at_least_float32,
    for_autograd,
    on_device,
    read_sample_weight,
    read_target,
    require_finite,
    require_rows,
)

Rows = slice | Tensor
ALL = slice(None)


def take(values: Tensor, rows: Rows) -> Tensor:
    """`values[rows]`, which is several times slower for a tensor of positions."""
    return values.index_select(0, rows) if isinstance(rows, Tensor) else values if rows is ALL else values[rows]


def rows_where(mask: Tensor) -> Tensor:
    """The positions at which a vector is true. On a CPU, NumPy finds them five times as fast."""
    return torch.from_numpy(mask.numpy().nonzero()[0]) if mask.is_cpu else mask.nonzero()[:, 0]


def blank(*shape: int, device: torch.device) -> Tensor:
    """An unfilled float64 tensor. On a CPU, NumPy asks for huge pages, which are first written four times as fast."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape))
    return torch.empty(shape, dtype=torch.float64, device=device)


@dataclass(frozen=True)
class Sample:
    """Checked rows. `width` is the number of classes for a multiclass task, and otherwise one."""

    size: int
    width: int
    device: torch.device
    target: Tensor | None
    groups: dict[str, Any]
    covariates: dict[str, Any]
    weight: Tensor | None
    allow_missing: bool = False
    pilot: Callable[[], Tensor] | None = None  # what a cross-validated bandwidth should smooth well
    _attributes: dict[Grouping | None, tuple[Attribute, ...]] = field(default_factory=dict, repr=False)

    @classmethod
    def read(
        cls,
        outputs: Tensor,
        target: Any,
        groups: Any,
        covariates: Any = None,
        sample_weight: Any = None,
        *,
        task: str | None,
        allow_missing: bool = False,
    ) -> Sample:
        """Check the arguments against `outputs`, whose first axis is rows and last axis classes."""
        shape, device = outputs.shape, outputs.device
        size, width = shape[0], shape[-1]

        def checked(name: str, column: Any) -> Any:
            require_rows(name, column.shape[0], size)
            return for_autograd(column)

        def table(name: str, values: Any) -> dict[str, Any]:
            return {key: checked(name, column) for key, column in as_columns(values, name).items()}

        def pilot() -> Tensor:
            return outputs.detach().double().reshape(size, -1, width).mean(1)

        if target is not None:
            target = checked("target", on_device(read_target(target, task, max(width, 2)), device))
        if sample_weight is not None:
            sample_weight = checked("sample_weight", on_device(read_sample_weight(sample_weight), device))
        groups, covariates = table("groups", groups), {} if covariates is None else table("covariates", covariates)
        return cls(size, width, device, target, groups, covariates, sample_weight, allow_missing, pilot)

    def attributes(self, grouping: Grouping | None) -> tuple[Attribute, ...]:
        if grouping not in self._attributes:
            found = read_attributes(self.groups, grouping, allow_missing=self.allow_missing)
            self._attributes[grouping] = tuple([attribute.to(self.device) for attribute in found])
        return self._attributes[grouping]

    def require_target(self) -> Tensor:
        if self.target is None:
            raise ValueError("`target` is None, but this computation needs the true outcomes. Pass them.")
        return self.target

    def outcomes(self, rows: Rows = ALL, dtype: torch.dtype = torch.float64) -> Tensor:
        """The target shaped like outputs, `(n, width)`: one-hot for a multiclass task."""
        target = take(self.require_target(), rows)[:, None]
        return (target if self.width == 1 else target == torch.arange(self.width, device=self.device)).to(dtype)

    def weights(self, rows: Rows) -> Tensor | None:
        return None if self.weight is None else take(self.weight, rows)

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean over the last axis, which is rows."""
        return values.mean(-1) if self.weight is None else values @ self.weight / self.total

    @property
    def lowest_target(self) -> float:
        return float(self.require_target().min())

    @property
    def total(self) -> float:
        return self.size if self.weight is None else self.weight_sums[0]

    @property
    def effective_rows(self) -> float:
        return self.total * self.rows_per_weight

    @property
    def rows_per_weight(self) -> float:
        """How many rows a unit of weight stands for."""
        return 1.0 if self.weight is None else rows_per_weight(*self.weight_sums)

    @cached_property
    def weight_sums(self) -> tuple[float, float, bool]:
        """The sum of the weights and of their squares, and whether all are whole."""
        if self.weight is None:
            return self.size, self.size, True
        return float(self.weight.sum()), float(self.weight.square().sum()), not self.weight.frac().any()


def rows_per_weight(total: float, squares: float, whole: bool) -> float:
    """Whole weights count repeated rows. Others have no scale, so together they count Kish's effective size."""
    return 1.0 if whole else total / squares


def read_outputs(preds: Any, task: str | None) -> Tensor:
    """One model's predictions as finite floats of shape `(n, width)`, taken as given."""
    outputs = shape_outputs(preds, task)
    require_finite("preds", outputs)
    return outputs


def shape_outputs(preds: Any, task: str | None) -> Tensor:
    """As `read_outputs`, without a look at the values."""
    outputs = at_least_float32(as_tensor(preds, "preds"))
    outputs = outputs.unsqueeze(1) if outputs.ndim == 1 else outputs
    if task == "multiclass" and (outputs.ndim != 2 or outputs.shape[1] < 2):
        raise ValueError(
            f"`preds` must have shape (n, classes) for a multiclass task; got {tuple(outputs.shape)}. "
            "Pass decisions through `torch.nn.functional.one_hot`."
        )
    if outputs.ndim != 2 or (task in ("binary", "regression") and outputs.shape[1] != 1):
        raise ValueError(f"`preds` must have shape (n,) or (n, 1) for task={task!r}; got {tuple(outputs.shape)}.")
    return outputs
