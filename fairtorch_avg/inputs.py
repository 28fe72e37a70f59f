"""Turn what users pass into checked tensors."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

Task = Literal["binary", "multiclass", "regression"]
Label = str | int | float | bool | tuple[Any, ...]
TASKS = ("binary", "multiclass", "regression")
MISSING = -1
_COUNTABLE_RANGE = 1 << 16


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def require_number(name: str, value: object, low: float, high: float, *, closed: bool = False) -> None:
    """Require a number between `low` and `high`, ends included if `closed`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (closed and number in (low, high)):
            return
    interval = f"[{low:g}, {high:g}]" if closed else f"({low:g}, {high:g})"
    raise ValueError(f"`{name}` must be a number in {interval}; got {value!r}.")


def seeded(seed: int) -> torch.Generator:
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"`seed` must be a whole number; got {seed!r}.")
    return torch.Generator().manual_seed(int(seed))


def require_rows(name: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"`{name}` has {found} rows but `preds` has {expected}. Pass one entry per row.")


def _pandas_indexes(name: str, value: Any) -> list[tuple[str, Any]]:
    """The index of a pandas object, or those of the pandas columns in a mapping or list."""
    if hasattr(value, "iloc"):
        return [(name, value.index)]
    if isinstance(value, Mapping):
        return [(f"{name}[{key!r}]", column.index) for key, column in value.items() if hasattr(column, "iloc")]
    # A list may also hold one entry per row, which is too long to search.
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape") and value[0].shape:
        return _pandas_indexes(name, dict(enumerate(value)))
    return []


def require_aligned(**named: Any) -> None:
    """Refuse pandas objects that hold the same rows in different orders: rows are matched by position."""
    indexes: list[tuple[str, Any]] = []
    for argument, value in named.items():
        if value is not None and not isinstance(value, Tensor):
            indexes += _pandas_indexes(argument, value)
    distinct: list[tuple[str, Any]] = []
    for name, index in indexes:
        if any(index.equals(other) for _, other in distinct):
            continue
        for other_name, other in distinct:
            if len(index) == len(other) and index.isin(other).all():
                raise ValueError(
                    f"`{name}` and `{other_name}` have the same pandas index in different orders. Align them "
                    "with `.loc`, or pass `.to_numpy()` if their rows already match by position."
                )
        distinct.append((name, index))


def describe_rows(flagged: Tensor) -> str:
    """Say how many rows are flagged and which is the first."""
    rows = flagged.reshape(len(flagged), -1).any(1).nonzero()[:, 0]
    return f"{len(rows)} of {len(flagged)} rows (first at position {int(rows[0])})"


def list_labels(labels: Sequence[object], most: int = 10) -> str:
    return ", ".join(map(repr, labels[:most])) + (", ..." if len(labels) > most else "")


def require_finite(name: str, values: Tensor) -> None:
    # A sum finds NaN and infinity in one pass, without a mask as large as the data.
    if values.is_floating_point() and not math.isfinite(detached(values).sum()):
        bad = ~values.isfinite()
        if bad.any():
            raise ValueError(
                f"`{name}` has NaN, missing or infinite values in {describe_rows(bad)}. Drop or fill those rows."
            )


def _is_missing(value: object) -> bool:
    same = value == value  # False for NaN and NaT, and not a boolean for pandas.NA
    return value is None or not isinstance(same, bool | np.bool_) or not same


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, np.ndarray) and np.any(getattr(values, "mask", False)):
        return np.array(values.tolist(), dtype=object)  # with None for masked entries, which `asarray` would unmask
    if not isinstance(values, list | tuple):
        return np.asarray(values)
    array = np.asarray(values)
    # NumPy would turn NaN or 0 beside strings into "nan" or "0".
    return np.asarray(values, dtype=object) if array.dtype.kind in "US" else array


def as_tensor(values: Any, name: str) -> Tensor:
    """Numbers as a tensor on a device that has float64, without a copy where possible."""
    if isinstance(values, Tensor):
        return values.cpu() if values.is_mps else values
    try:
        array = _as_array(values)
    except ValueError as error:
        raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        entries = [np.nan if _is_missing(entry) else entry for entry in array.ravel().tolist()]
        others = list(dict.fromkeys(str(e) for e in entries if not isinstance(e, numbers.Number | np.bool_)))
        if others:
            raise ValueError(
                f"`{name}` must hold numbers; got {list_labels(others)}. Encode labels as 0, 1, ... first, "
                f"for example `{name} == {others[0]!r}`."
            )
        array = np.array(entries, dtype=np.float64).reshape(array.shape)
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    is_plain = array.dtype.isnative and not any(step < 0 or step % array.itemsize for step in array.strides)
    if not (is_plain and array.flags.writeable):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def on_device(values: Tensor, device: torch.device) -> Tensor:
    """`values.to(device)`, which is slow even when it has nothing to do."""
    return values if values.device == device else values.to(device)


def detached(values: Tensor) -> Tensor:
    return values.detach() if values.requires_grad else values


def for_autograd(values: Any) -> Any:
    """A tensor that was made under `torch.inference_mode()` is copied, since no backward pass could keep it."""
    stuck = isinstance(values, Tensor) and not torch.compiler.is_compiling() and values.is_inference()
    return values.clone() if stuck and not torch.is_inference_mode_enabled() else values


def as_vector(values: Any, name: str) -> Tensor:
    vector = as_tensor(values, name)
    if vector.ndim == 2 and vector.shape[1] == 1:
        return vector[:, 0]
    if vector.ndim != 1:
        raise ValueError(f"`{name}` must have shape (n,) or (n, 1); got {tuple(vector.shape)}.")
    return vector


def as_columns(values: Any, name: str) -> dict[str, Tensor | np.ndarray]:
    """Split a vector, matrix, DataFrame or mapping into named columns of any kind of label."""
    if isinstance(values, Tensor) and values.ndim == 1:
        return {name: as_tensor(values, name)}
    if values is None:
        raise ValueError(f"`{name}` is None. Pass one entry per row.")
    if isinstance(values, Mapping) or hasattr(values, "columns"):
        named = [(str(key), values[key]) for key in getattr(values, "columns", values)]
    else:
        table = values if isinstance(values, Tensor) else _as_array(values)
        if table.ndim not in (1, 2):
            raise ValueError(f"`{name}` must have shape (n,) or (n, columns); got {tuple(table.shape)}.")
        single = table.ndim == 1 or table.shape[1] == 1
        named = [(name, table)] if single else [(str(i), table[:, i]) for i in range(table.shape[1])]
    if not named:
        raise ValueError(f"`{name}` has no columns.")
    return {key: _as_column(column, name) for key, column in named}


def _are_names(columns: Sequence[str], name: str) -> bool:
    """Whether the user named these columns, and not `as_columns`."""
    return tuple(columns) not in ((name,), tuple(map(str, range(len(columns)))))


def match_columns(
    values: Any, name: str, fitted: Sequence[str], remedy: str = "Pass those."
) -> dict[str, Tensor | np.ndarray]:
    """The columns under the names, and in the order, of a fit: by name if both have names, or else by position."""
    columns = as_columns(values, name)
    keyed = isinstance(values, Mapping) or hasattr(values, "columns")
    if keyed and set(columns) == set(fitted):
        return {key: columns[key] for key in fitted}
    if len(columns) != len(fitted) or (_are_names(list(columns), name) and _are_names(fitted, name)):
        raise ValueError(
            f"`{name}` has the columns {list_labels(list(columns))}, but the head was fitted on "
            f"{list_labels(fitted)}. {remedy}"
        )
    return dict(zip(fitted, columns.values(), strict=True))


def in_column_order(inputs: Any, fitted: Sequence[str] | None) -> Any:
    """A DataFrame with its columns in the `fitted` order, for a model that reads them by position."""
    if fitted is None or not hasattr(inputs, "columns") or not _are_names(fitted, "inputs"):
        return inputs
    found = {str(column): column for column in inputs.columns}
    if tuple(map(str, inputs.columns)) == tuple(fitted) or not _are_names(list(found), "inputs"):
        return inputs
    if set(found) != set(fitted):
        raise ValueError(
            f"`inputs` and the rows that the model was trained on differ in the columns "
            f"{list_labels(sorted(set(found) ^ set(fitted)))}. Pass the same ones."
        )
    return inputs[[found[name] for name in fitted]]


def _as_column(values: Any, name: str) -> Tensor | np.ndarray:
    column = values if isinstance(values, Tensor) else _as_array(values)
    if isinstance(column, Tensor) or column.dtype.kind in "biuf":
        return as_vector(column, name)
    if column.ndim == 0 or column.size != len(column):
        raise ValueError(f"Each column of `{name}` must hold one label per row; got shape {column.shape}.")
    return column.reshape(-1)


def plain_label(value: Any) -> Label:
    """A label as JSON can hold it. 1.0 is 1, since a column with a gap is read as floats."""
    if type(value) in (bool, int, str):
        return value
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list):
        return tuple(map(plain_label, value))
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    return value if type(value) in (bool, int, str) else str(value)


def label_order(label: Label) -> tuple[Any, ...]:
    """A sort key for labels of mixed types."""
    if isinstance(label, tuple):
        return (2, *map(label_order, label))
    return (isinstance(label, str), label)


def encode_labels(
    values: Any, name: str, *, allow_missing: bool = False, limit: int | None = None
) -> tuple[Tensor, tuple[Label, ...]]:
    """Each row's position among the sorted distinct labels (`MISSING` for NaN or None), and those labels."""
    column = _as_column(values, name)
    codes, labels = _encode_numbers(column) if isinstance(column, Tensor) else _encode_objects(column)
    if limit is not None and len(labels) > limit:
        raise ValueError(
            f"`{name}` has {len(labels)} distinct values; the limit is {limit}. If it is an id or a "
            "measurement, pass another column or bin it."
        )
    may_have_gaps = not isinstance(column, Tensor) or column.is_floating_point()
    if may_have_gaps and not allow_missing and (codes == MISSING).any():
        remedy = ', or fit with `missing_groups="ignore"`' if name.startswith("groups") else ""
        raise ValueError(f"`{name}` is missing in {describe_rows(codes == MISSING)}. Drop or fill those rows{remedy}.")
    return codes, tuple(map(plain_label, labels))


def _encode_numbers(column: Tensor) -> tuple[Tensor, list[Any]]:
    if column.numel() and not column.is_floating_point():
        integers = column.long()
        low, high = map(int, integers.aminmax())
        if high - low < _COUNTABLE_RANGE:
            offsets = integers - low if low else integers
            present: Sequence[int] = range(high - low + 1)
            if high - low > 1 and not (counts := offsets.bincount()).all():
                present, offsets = counts.nonzero()[:, 0].tolist(), ((counts > 0).cumsum(0) - 1)[offsets]
            kind = bool if column.dtype == torch.bool else int
            return offsets, [kind(low + offset) for offset in present]
    known = ~column.isnan()
    labels, inverse = column.detach()[known].unique(return_inverse=True)
    return inverse.new_full(column.shape, MISSING).masked_scatter(known, inverse), labels.tolist()


def _encode_objects(column: np.ndarray) -> tuple[Tensor, list[Any]]:
    entries = column.tolist()
    plain = {entry: None if _is_missing(entry) else plain_label(entry) for entry in dict.fromkeys(entries)}
    labels = sorted({label for label in plain.values() if label is not None}, key=label_order)
    position: dict[Label | None, int] = {label: index for index, label in enumerate(labels)}
    code = {entry: position.get(label, MISSING) for entry, label in plain.items()}
    return torch.from_numpy(np.fromiter(map(code.__getitem__, entries), np.int64, len(entries))), labels


def read_target(target: Any, task: str | None, num_classes: int) -> Tensor:
    """The target as a vector: finite numbers, or class labels from 0 to `num_classes` - 1."""
    vector = as_vector(target, "target")
    require_finite("target", vector)
    if task in ("binary", "multiclass") and vector.numel() and vector.dtype != torch.bool:
        low, high = map(float, detached(vector).aminmax())
        if low < 0 or high >= num_classes or (vector.is_floating_point() and vector.frac().any()):
            found = [plain_label(label) for label in vector.unique()[:11].tolist()]
            example = f"target == {found[-1]!r}" if task == "binary" else "pandas.Categorical(target).codes"
            raise ValueError(
                f"`target` must hold the labels 0 to {num_classes - 1} for task={task!r}; got "
                f"{list_labels(found)}. Encode them in the backbones' order, for example `{example}`."
            )
    return vector


def read_sample_weight(sample_weight: Any) -> Tensor:
    weight = as_vector(sample_weight, "sample_weight").double()
    require_finite("sample_weight", weight)
    if (weight < 0).any():
        raise ValueError(f"`sample_weight` is negative in {describe_rows(weight < 0)}. Use weights >= 0.")
    return weight
