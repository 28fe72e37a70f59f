"""Check predictions, correctors and groups against what a head was fitted on."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .head_state import Layout
from .inputs import require_rows
from .members import MemberInputs
from .predictions import raw_outputs, read_corrector, read_preds, require_usable


def read_member_inputs(layout: Layout, preds: Any, correctors: Any, groups: Any) -> MemberInputs:
    """Checked member inputs from raw predictions in hand. `groups` is read only for a group-aware layout."""
    names = layout.members.backbones if layout.named else None
    values = read_preds(raw_outputs(preds, names), layout.options, layout.logits)
    proxies = None if correctors is None else read_corrector(correctors, names=layout.columns.correctors)
    return check_member_inputs(layout, values, proxies, groups)


def check_member_inputs(layout: Layout, preds: Tensor, correctors: Tensor | None, groups: Any) -> MemberInputs:
    preds = require_usable(preds, "preds", layout.options.task != "regression")
    expected, found = len(layout.members.correctors), 0 if correctors is None else correctors.shape[1]
    if found != expected:
        raise ValueError(
            f"The head was fitted with {expected} columns of `correctors`, but got {found}. Pass the same ones."
        )
    if correctors is not None:
        require_rows("correctors", correctors.shape[0], preds.shape[0])
        correctors = require_usable(correctors, "correctors", True).to(preds.device)
    if layout.coding is None:
        return MemberInputs(preds, correctors)
    if groups is None:
        raise ValueError("`groups` is required, since the head is group-aware. Call `head(inputs, groups)`.")
    indicators = layout.coding.indicators(groups).to(preds.device)
    require_rows("groups", indicators.shape[0], preds.shape[0])
    return MemberInputs(preds, correctors, indicators)
