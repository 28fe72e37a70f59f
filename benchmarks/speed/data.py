"""Generated predictions of any size."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

Array = NDArray[Any]


class Rows(NamedTuple):
    preds: Array
    target: Array
    groups: Array


def generate(rows: int, backbones: int = 5, groups: int = 2, *, regression: bool = False, seed: int = 0) -> Rows:
    rng = np.random.default_rng(seed)
    group = rng.integers(groups, size=rows)
    signal = 1.5 * rng.normal(size=rows) + 1.2 * group / (groups - 1) - 1
    preds = rng.normal(scale=0.6, size=(rows, backbones))
    preds += signal[:, None]
    preds[:, ::2] += 0.3 * (group[:, None] == 0)
    if regression:
        return Rows(preds, signal + rng.normal(size=rows), group)
    return Rows(expit(preds, out=preds), (rng.random(rows) < expit(signal)).astype(np.int64), group)
