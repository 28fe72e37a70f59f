"""The shortest step that brings linear group means within a bound."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from ..criteria.contrast import Bound, Means
from ..sample import ALL, Rows
from .points import Array, to_array

_MAX_ROUNDS = 400
_CUTS_PER_ROUND = 600
_BATCH_VALUES = 1 << 18


def least_norm(rows: Array, limits: Array) -> Array:
    """The shortest `x` with `rows @ x <= limits`, by Lawson and Hanson's reduction to nonnegative least squares."""
    lengths = np.linalg.norm(rows, axis=1)
    rows, limits = rows[lengths > 0] / lengths[lengths > 0, None], limits[lengths > 0] / lengths[lengths > 0]
    scale = -limits.min(initial=0)
    if scale <= 0:
        return np.zeros(rows.shape[1])
    system = np.vstack([-rows.T, -limits / scale])
    wanted = np.eye(len(system))[-1]
    multipliers = nnls(system, wanted, maxiter=50 * sum(system.shape))[0]
    # Solving on the active rows avoids the reduction's division by a residual that may be tiny.
    active = multipliers > 0
    return np.linalg.lstsq(rows[active], limits[active], rcond=1e-13)[0]


@dataclass(frozen=True)
class LinearMeans:
    """A part's means as a function of `x`: those `at` zero, plus `x` times the `(k, ...)` slopes."""

    at: Means
    slopes: Tensor

    def moved(self, x: Array) -> Means:
        means = self.at.means + torch.tensordot(self.slopes.new_tensor(x), self.slopes, 1)
        return Means(means, self.at.scope, self.at.exponent, self.at.favorable)

    def cuts(self, bound: Bound, x: Array) -> tuple[Array, Array]:
        """`(A, b)`: the pieces `A @ x <= b` of the bound that are active at `x`."""
        stacked, moved = torch.cat([self.at.means[None], self.at.means + self.slopes]), self.moved(x)
        batches = stacked.split(max(_BATCH_VALUES // moved.differences.numel(), 1))
        kept: Rows = ALL
        if len(batches) > 1 and len(excess := moved.excess(bound)) > _CUTS_PER_ROUND:
            # Many groups make many pairs, of which a round takes only the worst. One more shows that some are left.
            kept = excess.topk(_CUTS_PER_ROUND + 1).indices.sort().values
        values = np.concatenate([to_array(moved.excess(bound, batch)[:, kept]) for batch in batches])
        return (values[1:] - values[0]).T, -values[0]


def shortest_within(
    models: Sequence[LinearMeans], bound: Bound, limits: tuple[Array, Array] | None, give: float, tolerance: float
) -> tuple[Array, bool]:
    """Minimise `|x|^2 + s^2` while the bound is exceeded by at most `give * s`, and whether that was achieved.

    So a bound that cannot be met gives the nearest point. A mean of absolute differences has too many linear
    pieces to list, so the violated ones are added until none is left.
    """
    size = len(models[0].slopes)
    rows, ends = (np.zeros((0, size)), np.zeros(0)) if limits is None else limits
    rows = np.hstack([rows, np.zeros((len(rows), 1))])
    solution = least_norm(rows, ends)
    for _ in range(_MAX_ROUNDS):
        pieces = [model.cuts(bound, solution[:-1]) for model in models]
        slopes, allowed = (np.concatenate(piece) for piece in zip(*pieces, strict=True))
        found = np.hstack([slopes, np.full((len(slopes), 1), -give)])
        violation = found @ solution - allowed
        if violation.max() <= tolerance:
            return solution[:-1], True
        worst = np.argsort(-violation)[:_CUTS_PER_ROUND]
        rows, ends = np.vstack([rows, found[worst]]), np.concatenate([ends, allowed[worst]])
        solution = least_norm(rows, ends)
        if len(worst) == len(found) and all(model.slopes.shape[-3] == 1 for model in models):
            return solution[:-1], True
    return solution[:-1], False
