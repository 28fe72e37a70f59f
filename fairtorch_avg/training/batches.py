"""Read what a loader yields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..inputs import as_columns, as_vector, list_labels, require_aligned, require_rows

Column = Tensor | np.ndarray
Table = dict[tuple[str, str], Column]  # by argument and column name
PREDS, CORRECTORS = ("preds", ""), ("correctors", "")

_FORMS = (
    "A batch must be (inputs, target, groups), (inputs, target, groups, covariates), or a mapping with those keys "
    "and optionally `sample_weight`"
)
_REMEDY = "Change the loader, or override `unpack_batch`."


class Batch(NamedTuple):
    inputs: Any
    target: Any
    groups: Any
    covariates: Any = None
    sample_weight: Any = None

    @classmethod
    def read(cls, batch: Any) -> Batch:
        if isinstance(batch, cls):
            return batch
        batch = batch._asdict() if set(getattr(batch, "_fields", ())) >= set(cls._fields[:3]) else batch
        if isinstance(batch, tuple | list):
            if 3 <= len(batch) <= len(cls._fields):
                return cls(*batch)
            raise ValueError(f"{_FORMS}; got {len(batch)} item(s). {_REMEDY}")
        if not isinstance(batch, Mapping):
            raise TypeError(f"{_FORMS}; got a {type(batch).__name__}. {_REMEDY}")
        # An unknown key is refused, since a misspelt `sample_weight` would otherwise change the result in silence.
        if not set(cls._fields[:3]) <= set(batch) <= set(cls._fields):
            raise ValueError(f"{_FORMS}; got the keys {list_labels(list(batch))}. {_REMEDY}")
        return cls(**batch)

    def table(self, preds: Tensor) -> Table:
        """The predictions, and a copy of every other column. Shapes are checked and values are not read."""
        if not isinstance(self.target, Tensor):
            require_aligned(**self._asdict())
        rows = preds.shape[0]
        table: Table = {PREDS: preds}
        for argument, values in zip(self._fields[1:], self[1:], strict=True):
            if values is None:
                if argument in ("target", "groups"):
                    raise ValueError(f"A batch's `{argument}` is None. Pass one entry per row.")
                continue
            for name, column in _columns(argument, values).items():
                require_rows(argument, column.shape[0], rows)
                # A loader may reuse its buffers, and a view would keep the whole batch alive.
                table[argument, name] = column.detach().clone() if isinstance(column, Tensor) else column.copy()
        return table


def _columns(argument: str, values: Any) -> Mapping[str, Column]:
    if isinstance(values, Tensor) and values.ndim == 1 and not values.is_mps:
        return {argument: values}
    if argument in ("target", "sample_weight"):
        return {argument: as_vector(values, argument)}
    return as_columns(collated_columns(values), argument)


def collated_columns(values: Any) -> Any:
    """A DataLoader turns each row's tuple, such as `(sex, race)`, into a list of columns."""
    if isinstance(values, list | tuple) and values and all(map(_is_sequence, values)):
        return values[0] if len(values) == 1 else {str(index): column for index, column in enumerate(values)}
    return values


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def inputs_and_groups(batch: Any) -> tuple[Any, Any]:
    """For prediction, where a batch may also be the inputs alone. `groups` is `None` if there are none."""
    if isinstance(batch, Mapping) and "inputs" in batch:
        return batch["inputs"], batch.get("groups")
    if isinstance(batch, tuple | list) and batch and not isinstance(batch[0], str):
        return batch[0], batch[2] if len(batch) > 2 else None
    return batch, None
