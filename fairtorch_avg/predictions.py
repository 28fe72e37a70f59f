"""Read the raw outputs of backbones and correctors as member inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .inputs import (
    as_columns,
    as_tensor,
    at_least_float32,
    describe_rows,
    detached,
    list_labels,
    match_columns,
    require_finite,
)
from .options import HeadOptions

_SUM_TOLERANCE = 0.02  # half-precision probabilities sum to one only this well


def column_names(preds: Any) -> tuple[str, ...] | None:
    """The names that a DataFrame or mapping gives its models."""
    return (
        tuple(map(str, getattr(preds, "columns", preds)))
        if isinstance(preds, Mapping) or hasattr(preds, "columns")
        else None
    )


def raw_outputs(preds: Any, names: Sequence[str] | None = None) -> Tensor | list[Tensor]:
    """Predictions in hand: a matrix, or one output per backbone. Named columns are put in the order of `names`."""
    if isinstance(preds, Tensor):
        return preds[:, None] if preds.ndim == 1 else preds
    found = column_names(preds)
    if found is not None:
        if len(set(found)) < len(found) or (names is not None and set(found) != set(names)):
            raise ValueError(
                f"`preds` has the columns {list_labels(found)}, but needs "
                f"{'distinct names' if names is None else list_labels(names)}. Rename them, or pass an array."
            )
        columns = (
            dict(zip(found, preds.values(), strict=True)) if isinstance(preds, Mapping) else as_columns(preds, "preds")
        )
        return [as_tensor(columns[name], "preds") for name in names or found]
    if isinstance(preds, list | tuple) and preds and all(hasattr(output, "shape") for output in preds):
        return [as_tensor(output, "preds") for output in preds]
    return raw_outputs(as_tensor(preds, "preds"))


def read_preds(raw: Tensor | Sequence[Tensor], options: HeadOptions, logits: Sequence[bool]) -> Tensor:
    """`(n, backbones, width)` probabilities or regression outputs. Values are checked by `require_usable`."""
    if isinstance(raw, Tensor) and raw.ndim not in (2, 3):
        raise ValueError(f"`preds` must have shape (n, backbones) or (n, backbones, classes); got {tuple(raw.shape)}.")
    count = raw.shape[1] if isinstance(raw, Tensor) else len(raw)
    if count != len(logits) or not count:
        raise ValueError(f"`preds` has {count} backbones on its second axis; expected {len(logits) or 'one or more'}.")
    alike = all(logits) or not any(logits)
    if isinstance(raw, Tensor):
        if alike:
            return _read_alike(raw, options, logits[0])
        raw = raw.unbind(1)
    if alike and _can_stack(raw):
        return _read_alike(torch.stack(tuple(raw), 1), options, logits[0])
    outputs = [torch.atleast_1d(output) for output in raw]  # `squeeze()` drops the row axis of a single row
    # `len` would fix the batch size of an exported graph.
    if any(output.shape[0] != outputs[0].shape[0] for output in outputs):
        raise ValueError(
            f"The backbones' outputs have shapes {[tuple(o.shape) for o in raw]}. Each needs one row per input."
        )
    columns = [_read_alike(output[:, None], options, flag) for output, flag in zip(outputs, logits, strict=True)]
    return torch.cat([column.to(columns[0].device) for column in columns], 1)


def _can_stack(outputs: Sequence[Tensor]) -> bool:
    shape, device = outputs[0].shape, outputs[0].device
    for output in outputs[1:]:
        if output.shape != shape or output.device != device:
            return False
    return len(shape) > 0


def _read_alike(raw: Tensor, options: HeadOptions, logits: bool) -> Tensor:
    values = at_least_float32(raw.cpu() if raw.is_mps else raw)
    values = values.unsqueeze(2) if values.ndim == 2 else values
    shape, allowed = values.shape, (1, 2) if options.task == "binary" else (options.width,)
    if len(shape) != 3 or shape[2] not in allowed:
        raise ValueError(
            f"A backbone's `preds` have {tuple(shape[2:])} values per row, but task={options.task!r} needs "
            f"{' or '.join(map(str, allowed))}. Check `task` and `num_classes`, "
            "and that `preds` is (n, backbones, ...)."
        )
    if shape[2] == 1:
        return values.sigmoid() if logits else values
    if logits:
        values = values.softmax(-1)
    else:
        # Rows that do not sum to one are no probabilities: send them out of range, for one check to find.
        values = torch.where((values.sum(-1, keepdim=True) - 1).abs() > _SUM_TOLERANCE, -1, values)
    return values[..., 1:] if options.task == "binary" else values


def read_corrector(raw: Any, logits: bool = False, names: Sequence[str] = ()) -> Tensor:
    """`(n, J)` probabilities. Named columns are put in the order of `names`."""
    if not isinstance(raw, Tensor) and (found := column_names(raw)):
        columns = [
            as_tensor(column, "correctors") for column in match_columns(raw, "correctors", names or found).values()
        ]
        if len({len(column) for column in columns}) > 1:
            raise ValueError("The columns of `correctors` differ in length. Pass one entry per row in each.")
        raw = torch.stack(columns, 1)
    values = at_least_float32(as_tensor(raw, "correctors"))
    if values.ndim not in (1, 2):
        raise ValueError(f"`correctors` must have shape (n,) or (n, J); got {tuple(values.shape)}.")
    values = values[:, None] if values.ndim == 1 else values
    return values if not logits else values.sigmoid() if values.shape[1] == 1 else values.softmax(1)


def require_usable(values: Tensor, name: str, probabilities: bool) -> Tensor:
    """Refuse NaN, and values that should be probabilities but are not.

    A compiled or exported graph cannot raise on a value, so there such entries become NaN.
    """
    slack = 1e-6
    if torch.compiler.is_compiling():
        usable = (values >= -slack) & (values <= 1 + slack) if probabilities else values.abs() < math.inf
        return torch.where(usable, values, math.nan)
    if not values.numel():
        return values
    ends = detached(values).aminmax()
    low, high = ends.min.item(), ends.max.item()
    if not math.isfinite(high - low):
        require_finite(name, values)
    if probabilities and (low < -slack or high > 1 + slack):
        remedy = "pass `from_logits=True`" if name == "preds" else "wrap the model in `Backbone(..., from_logits=True)`"
        outside = (values < -slack) | (values > 1 + slack)
        raise ValueError(
            f"`{name}` must be probabilities, but column {int(outside.nonzero()[0, 1])} leaves [0, 1] or its classes "
            f"do not sum to one, in {describe_rows(outside)}. If they are logits, {remedy}."
        )
    return values
