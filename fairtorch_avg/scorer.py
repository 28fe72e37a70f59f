"""Scores for weights that do not change, in as few tensor operations as possible."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .members import MemberInputs, Members, RampTables
from .ramps import own_ramps


class Scorer:
    """`members.features(inputs).scores(...)` for one head. When one row is served, the operations are the cost."""

    tables: RampTables | None = None

    def __init__(self, members: Members, weights: Sequence[float], device: torch.device) -> None:
        self.members = members
        self.is_affine = members.width == 1 and not members.groups
        count = len(members.backbones)
        with torch.inference_mode(False):  # or no gradient could pass through a head that was fitted in that mode
            self.coefficients = (torch.tensor([weights], dtype=torch.float64) @ members.loading).to(device)
            self.on_preds = self.coefficients[:, :count].clone()
            self.offset = self.coefficients[0, count : count + 1] + members.origin
            self.on_correctors = self.coefficients[:, count + 1 :].T.clone()
            if members.ramps is not None:
                self.tables = tables = members.ramp_tables.to(device)
                on_plain, on_ramps = self.coefficients.tensor_split([tables.base.shape[1]], 1)
                self.on_plain = torch.cat([on_plain, tables.base])
                self.on_ramps = torch.zeros_like(tables.shapes[0]).index_put_((tables.group, tables.slot), on_ramps[0])

    def __call__(self, inputs: MemberInputs) -> Tensor:
        """`(n, width)` in float64."""
        preds, origin = inputs.preds, self.members.origin
        if self.tables is not None and inputs.indicators is not None and preds.device == self.offset.device:
            # A row needs only its own group's ramps.
            scores, indicators = self.members.plain_features(inputs).scores(self.on_plain), inputs.indicators.double()
            ramps = own_ramps(scores[1], indicators, self.tables.shapes)
            return scores[0] + (ramps * (indicators @ self.on_ramps)).sum(1, keepdim=True)
        if not self.is_affine or preds.device != self.offset.device:
            return self.members.features(inputs).scores(self.coefficients.to(preds.device))[0]
        columns = preds.squeeze(-1).double()
        scores = functional.linear(columns - origin if origin else columns, self.on_preds, self.offset)
        return scores if inputs.correctors is None else scores.addmm(inputs.correctors.double(), self.on_correctors)
