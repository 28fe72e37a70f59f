"""What a module's checkpoint holds."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem

from ..fitting.front import ParetoFront
from ..head import FairAveragingHead
from .plan import Plan

Source = str | Path | IO[bytes]


def read_checkpoint(source: Source, weights_only: bool) -> dict[str, Any]:
    if not isinstance(source, str | Path):
        return torch.load(source, "cpu", weights_only=weights_only)
    with get_filesystem(source).open(source, "rb") as file:
        return read_checkpoint(file, weights_only)


def write_state(
    head: FairAveragingHead, plan: Plan, finished: bool, front: ParetoFront | None, validation: ParetoFront | None
) -> dict[str, Any]:
    """All but the head's weights, which it saves by itself."""
    return {
        "head": asdict(head.options),
        "plan": plan.to_dict(),
        "finished": finished,
        "front": None if front is None else front.to_dict(),
        "validation_front": None if validation is None else validation.to_dict(),
    }


def module_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What `write_state` returned."""
    state = checkpoint.get("state_dict", {}).get("_extra_state")
    if not isinstance(state, dict) or "plan" not in state:
        raise ValueError("This is not a checkpoint of a FairAveragingModule. Pass one that its Trainer wrote.")
    return state


def read_fronts(state: dict[str, Any], head: FairAveragingHead) -> tuple[ParetoFront | None, ParetoFront | None]:
    """The calibration and validation fronts, if they are those of this head."""
    front, validation = (state[name] and ParetoFront.from_dict(state[name]) for name in ("front", "validation_front"))
    if front is not None and head.models is not None:
        # A head without weights cannot check its own models and options, and `select` would trust them.
        if front.recipe.layout.options != head.options:
            raise ValueError(f"The checkpoint's head has other options: {state['head']}. Build this one alike.")
        head.models.match(front.recipe.layout, head.verify)
    return front, validation


def has_finished(state: dict[str, Any], plan: Plan) -> bool:
    """Whether the saved fit did all that `plan` asks."""
    return state["finished"] and state["front"] is not None and state["plan"] == plan.to_dict()
