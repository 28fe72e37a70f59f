"""Read a module's checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import IO, Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem

Source = str | Path | IO[bytes]


def read_checkpoint(source: Source, weights_only: bool) -> dict[str, Any]:
    if not isinstance(source, str | Path):
        return torch.load(source, "cpu", weights_only=weights_only)
    with get_filesystem(source).open(source, "rb") as file:
        return read_checkpoint(file, weights_only)


def module_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What `FairAveragingModule.get_extra_state` returned."""
    state = checkpoint.get("state_dict", {}).get("_extra_state")
    if not isinstance(state, dict) or "plan" not in state:
        raise ValueError("This is not a checkpoint of a FairAveragingModule. Pass one that its Trainer wrote.")
    return state
