"""What the examples share: a Trainer that keeps quiet, and a table of figures on test rows."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import lightning as L
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from fairtorch_avg import DemographicParity
from fairtorch_avg.metrics.functional import fairness_gap


def quiet_trainer(**options: Any) -> L.Trainer:
    """One pass on one device, with no progress bar or banners. It writes nothing unless `options` ask."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(max_epochs=1, devices=1, enable_model_summary=False, **quiet | options)


def compare(outputs: Mapping[str, Tensor], target: Any, groups: Any, num_classes: int | None = None) -> pd.DataFrame:
    """Each model's error and demographic-parity gap. The error of 0/1 or class decisions is the share that is wrong."""
    target, rows = torch.as_tensor(target), {}
    for name, values in outputs.items():
        errors = (values - target).square() if values.is_floating_point() else values != target
        shares = functional.one_hot(values, num_classes) if num_classes else values
        gap = fairness_gap(shares, None, groups, criterion=DemographicParity())
        rows[name] = {"error": float(errors.double().mean()), "gap": float(gap)}
    return pd.DataFrame(rows).T.round(4)
