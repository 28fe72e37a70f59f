"""Test heads in an order that was fixed beforehand, with one risk for all of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ..solvers.points import Array

# Where along the allowed gap a test may start, and its share of the risk. With one start alone, a fairest point
# that is noisy, or that overshoots parity, would bar every head behind it.
STARTS = ((0.0, 0.8), (0.25, 0.1), (0.5, 0.1))


def passing(used: Array, shows: Callable[[float], NDArray[np.bool_]], risk: float) -> list[int]:
    """The heads that pass. With a chance of at least `1 - risk`, all of them meet the goal.

    This is Wiens's fallback procedure: a head that passes hands its risk on to the next, and one that fails
    loses it. `used` rises, and is the share of the allowed gap that each head took up on the calibration rows.
    `shows(risk)` tests every head.
    """
    shares = np.zeros(len(used))
    for position, share in STARTS:
        shares[min(int(np.searchsorted(used, position)), len(used) - 1)] += share
    shows, held, passed = cache(shows), 0.0, []
    for index, share in enumerate(shares):
        held += share
        if held and shows(held * risk)[index]:
            passed.append(index)
        else:
            held = 0.0
    return passed
