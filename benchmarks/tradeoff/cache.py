"""Files that make reruns fast. Nothing expires: delete a subfolder after changing what produced it."""

from __future__ import annotations

import os
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

FOLDER = Path(__file__).resolve().parents[2] / ".cache" / "tradeoff"


def write(path: Path, content: bytes) -> None:
    """Write all or nothing, so that a report can be read while another run is under way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def cached_array(name: str, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    path = FOLDER / f"{name}.npy"
    if not path.exists():
        buffer = BytesIO()
        np.save(buffer, compute())
        write(path, buffer.getvalue())
    return np.asarray(np.load(path))
