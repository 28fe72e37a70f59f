"""Tell fresh rows from those that a head was fitted on."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..members import Members
from ..solvers.problem import Problem

_HARMLESS_OVERLAP = 0.05
_REMEDY = "A head looks fairer on the rows that shaped it than it is. Pass rows that were held out from the fit."


def same_rows(first: Sequence[float], second: Sequence[float], members: Members) -> bool:
    """Whether two signatures, which are means over rows, differ by rounding alone."""
    return np.allclose(first, second, rtol=1e-14, atol=1e-7 * (members.high - members.low))


def require_unseen(signature: Sequence[float], seen: Sequence[Sequence[float]], members: Members) -> None:
    if any(same_rows(signature, other, members) for other in seen):
        raise ValueError(f"These are the calibration rows, or those that the head was chosen on. {_REMEDY}")


def _row_keys(problem: Problem) -> NDArray[np.uint64]:
    assert problem.inputs is not None
    table = torch.cat([problem.inputs.preds.flatten(1).float(), problem.sample.require_target()[:, None].float()], 1)
    bits = table.cpu().numpy().view(np.uint32).astype(np.uint64)
    return bits @ (np.random.default_rng(0).integers(2**64, size=bits.shape[1], dtype=np.uint64) | np.uint64(1))


def require_little_overlap(fresh: Problem, fitted: Problem) -> None:
    """Refuse rows of which many more equal a calibration row than ties would explain."""
    if fresh.inputs is None or fitted.inputs is None:
        return
    keys, counts = np.unique(_row_keys(fitted), return_counts=True)
    matches = int(np.isin(_row_keys(fresh), keys[counts == 1]).sum())
    # Good and Turing: an independent row equals one that was seen once with a chance of 2 * (seen twice) / n.
    growth, twice = fresh.sample.size / fitted.sample.size, int((counts == 2).sum())
    excess = matches - 2 * twice * growth
    noise = math.sqrt(2 * (twice + 1) * growth * (1 + 5 * growth))
    if excess > max(_HARMLESS_OVERLAP * fresh.sample.size, 5 * noise):
        raise ValueError(
            f"At least {excess / fresh.sample.size:.0%} of these rows are calibration rows: their `preds` and `target` "
            f"are equal far more often than ties explain. {_REMEDY}"
        )
