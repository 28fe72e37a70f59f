"""Trust-region Newton steps on `error + price * |residuals|^2`, for many prices at once.

An expansion does not depend on the price, so each price steps from the best point that any of them has found. The
derivatives are blurred over about the length of a step, so early steps pass over kinks and small dips, and late ones
follow them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from .expansion import Expansions
from .points import Array

MAX_ROUNDS = 60
_STEP_BITS = 12
_DAMPINGS = np.append(1e-9, np.geomspace(1e-4, 1e8, 80))
# A price far above the usual one is approached in stages, each solved to a rough tolerance.
_FIRST_CEILING, _CEILING_RISE, _STAGE_TOLERANCE = 10, 30, 3e-3
# In units of the target's spread. Beyond the last, most scores have saturated and local optima abound.
FIRST_BLUR, _FINEST_BLUR, _FIRST_RADIUS, _FARTHEST = 0.2, 1e-7, 0.3, 3
_BLUR_COST = 1 / 400  # what a blur costs the objective, as a share of `curvature * blur^2`


class Scales(NamedTuple):
    """The spread of the target, the error's usual second derivative, about the price that halves the gap, and the
    highest objective to accept.
    """

    score: float
    curvature: float
    price: float
    worst: float


class Solutions(NamedTuple):
    """For each price a point, and the expansion that it came from."""

    z: Array
    at: Expansions


class Steps(NamedTuple):
    """`gains` are predicted, `curvatures` are the error's, and `cut_short` says whether the radius binds."""

    moves: Array
    lengths: Array
    gains: Array
    curvatures: Array
    cut_short: Array


def minimise(
    expand: Callable[[Array, Array], Expansions], scales: Scales, known: Expansions, prices: Array, tolerance: float
) -> Solutions | None:
    """Points at which no price can gain more than `tolerance` of its objective, by a step or by a finer blur.

    `None` if that takes too long for any price, or leads too far, or to an objective that is too high.
    """
    ceiling, finest = _FIRST_CEILING * scales.price, _FINEST_BLUR * scales.score
    radii, before = np.full(len(prices), _FIRST_RADIUS * scales.score), known.z[:1] + np.nan
    failed, faithful = np.zeros((2, len(prices)), bool)
    for _ in range(MAX_ROUNDS):
        capped, held = np.minimum(prices, ceiling), prices > ceiling
        at, values = _best_for(capped, known)
        if not np.isfinite(values).all() or np.linalg.norm(at.z, axis=1).max() > _FARTHEST * scales.score:
            return None
        steps = _propose(at, capped, radii, scales.curvature)
        nearly = steps.gains <= _STAGE_TOLERANCE * values
        if (nearly & (values > scales.worst * (1 + 10 * _STAGE_TOLERANCE))).any():
            return None  # too high for the remaining steps to bring down
        if held.any() and nearly[held].all():
            ceiling *= _CEILING_RISE
            continue

        enough = tolerance * values
        blurred = (_BLUR_COST * steps.curvatures * at.blur**2 > enough) & (at.blur > finest)
        # A radius that has shrunk below the blur shows that the blur misleads, not that the point is optimal.
        misled = steps.cut_short & (at.blur > np.maximum(2 * steps.lengths, finest))
        active = held | blurred | misled | (steps.gains > enough)
        if not active.any():
            # The last step is not measured, so it must stay among the scores that the expansion saw.
            z = at.z + steps.moves * (steps.lengths <= at.blur)[:, None]
            return Solutions(z, at) if values.max() <= scales.worst else None

        stays = (steps.gains <= enough) | (failed & misled)  # to be expanded again, more finely
        blur = np.maximum(0.3 * steps.lengths, at.blur * np.where(stays | faithful, 0.1, 0.5))
        blur = np.where(stays, np.minimum(blur, at.blur / 3), blur).clip(finest)
        trials = at.z + steps.moves * ~stays[:, None]
        # A price whose point has just improved shares any trial within half a step of its own.
        distances, reach = cdist(trials, trials), steps.lengths / 2 * (~stays & (at.z != before).any(1))
        chosen = _cover(distances <= reach[:, None], active, np.argsort(-capped, kind="stable"))
        found = expand(trials[chosen], blur[chosen])
        known, before = at.join(found), at.z

        own = distances[:, chosen] == 0
        gained = values - found.objectives(capped)[np.arange(len(prices)), own.argmax(1)]
        # The share of the predicted gain that came true, or NaN where no step of its own was tried.
        share = gained / np.where(own.any(1) & active & ~stays, steps.gains, np.nan)
        failed, faithful = share <= 0, np.abs(share - 1) < 0.1
        wider = np.select([stays & active, share > 0.6], [at.blur, 2 * steps.lengths])
        radii = np.where(share < 0.2, 0.35 * steps.lengths, np.maximum(radii, wider))
    return None


def _best_for(prices: Array, known: Expansions) -> tuple[Expansions, Array]:
    """Each price's best point and its objective. Of equal ones the latest, which has the finest blur."""
    objectives = known.objectives(prices)
    least = objectives.min(1)
    return known.take(-1 - (objectives[:, ::-1] <= least[:, None] * (1 + 1e-10)).argmax(1)), least


def _cover(near: Array, wanted: Array, order: Array) -> list[int]:
    """Some of the `wanted` positions, taken in `order`, such that each of the others is `near` one of them."""
    chosen = []
    for index in order:
        if wanted[index]:
            chosen.append(index)
            wanted = wanted & ~near[:, index]
    return chosen


def _propose(at: Expansions, prices: Array, radii: Array, least_curvature: float) -> Steps:
    """For each price, the step that its expansion favours within its radius."""
    size, doubled = at.z.shape[1], 2 * prices[:, None, None]
    residuals, jacobian, bends = at.values[:, 1:, None], at.slopes[:, 1:], at.curvatures[:, 1:]
    level = np.maximum(np.linalg.norm(at.curvatures[:, 0], axis=(1, 2)) / np.sqrt(size or 1), least_curvature)
    pull = doubled * jacobian.mT
    stiffness, gradient = pull @ jacobian, at.slopes[:, 0, :, None] + pull @ residuals
    # A residual's curvature counts by what is left of it after the step. At a high price that is far less than now.
    left = residuals - jacobian @ np.linalg.solve(stiffness + level[:, None, None] * np.eye(size), gradient)
    values, vectors = np.linalg.eigh(at.curvatures[:, 0] + stiffness + doubled * (left[..., None] * bends).sum(1))
    values, slopes = np.abs(values), (gradient.mT @ vectors)[:, 0]
    damped = values[:, None] + level[:, None, None] * _DAMPINGS[:, None]
    too_long = ((slopes[:, None] / damped[:, :-1]) ** 2).sum(-1) > radii[:, None] ** 2
    damped = damped[np.arange(len(prices)), too_long.sum(1)]
    along = -slopes / damped
    moves = vectors @ along[..., None]
    # Fair heads lie along a curved valley, which a straight step would leave.
    drift = (bends @ moves[:, None])[..., 0] @ moves / 2
    back = vectors @ (vectors.mT @ (pull @ drift) / damped[..., None])
    lengths, back_lengths = (np.linalg.norm(v, axis=1, keepdims=True) for v in (moves, back))
    moves = (moves - back * lengths / np.maximum(lengths, 2 * back_lengths).clip(1e-300))[..., 0]
    # Steps among kinks amplify rounding errors. Keeping few digits makes them the same for any order of the rows.
    grid = np.ldexp(1.0, np.frexp(lengths[:, 0])[1] - _STEP_BITS)
    moves = np.round(moves / grid) * grid
    gains = -(along * (slopes + values * along / 2)).sum(1)
    return Steps(moves, np.linalg.norm(moves, axis=1), gains, level, too_long[:, 0])
