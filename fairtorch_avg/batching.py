"""Cut a model's inputs into batches, whatever holds them."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any

from torch import Tensor

from .sample import Rows, take


def _has_rows(values: Any) -> bool:
    """An option such as `True` or `"mean"` may stand among the inputs, and goes to every batch."""
    if hasattr(values, "shape"):
        return len(values.shape) > 0
    return isinstance(values, Sized) and not isinstance(values, str | bytes)


def require_length(name: str, values: Any, size: int) -> None:
    """Require as many rows as the target has, in each part of a tuple or mapping."""
    if isinstance(values, Mapping | tuple):
        for part in values.values() if isinstance(values, Mapping) else values:
            require_length(name, part, size)
    elif _has_rows(values) and (found := values.shape[0] if hasattr(values, "shape") else len(values)) != size:
        hint = "; several inputs go in a tuple or a mapping" if name == "inputs" else ""
        raise ValueError(f"`{name}` has {found} rows but `target` has {size}. Pass one entry per row{hint}.")


def take_rows(values: Any, rows: Rows) -> Any:
    """`rows` is a slice, or positions on the CPU."""
    if isinstance(values, Mapping):
        return {key: take_rows(part, rows) for key, part in values.items()}
    if isinstance(values, tuple):
        return tuple(take_rows(part, rows) for part in values)
    if not _has_rows(values):
        return values
    if isinstance(rows, slice):
        return getattr(values, "iloc", values)[rows]
    if isinstance(values, Tensor):
        return take(values, rows.to(values.device))
    if isinstance(values, list):
        return [values[row] for row in rows.tolist()]
    return getattr(values, "iloc", values)[rows.numpy()]
