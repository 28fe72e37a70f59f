"""Hash what a model has learned, alike in every process."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Estimator attributes that differ between machines or calls and never change a prediction.
_NOT_LEARNED = frozenset({"_sklearn_version", "_stop_words_id", "n_jobs", "verbose"})


def digest(value: Any) -> str:
    """SHA-256 of the numbers and text in a tensor, an array, an estimator or a container of them."""
    hasher = hashlib.sha256()
    for content in _contents(value, {}):
        hasher.update(content)
    return hasher.hexdigest()


def _contents(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, Tensor):
        plain = value.dequantize() if value.is_quantized else value.detach().to_dense()
        yield plain.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray) and value.dtype.names:
        # Field by field, since the padding between fields is arbitrary.
        yield from _contents([value[name] for name in value.dtype.names], seen)
    elif isinstance(value, np.ndarray | np.generic):
        yield from _contents(value.tolist(), seen) if value.dtype.hasobject else [value.tobytes()]
    elif isinstance(value, bytes | bytearray):
        yield value
    elif isinstance(value, str | int | float):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _contents([value[key] for key in sorted(value, key=str) if key not in _NOT_LEARNED], seen)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _contents(item, seen)
    elif type(value).__name__ in ("KDTree", "BallTree"):
        yield from _contents(np.asarray(value.data), seen)  # the rest of its state counts the queries
    elif value is not None and not callable(value) and id(value) not in seen:
        seen[id(value)] = value  # kept alive, so that its id is not reused
        yield from _contents(value.__getstate__(), seen)
