"""Quasi-Newton descent on many problems at once, so that each pass over the rows serves them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np

from .cuts import least_norm
from .points import Array

MAX_STEPS = 500
_TOLERANCE = 1e-9
_KINK_TOLERANCE = 1e-5
_STALL_STEPS, _STALL_TOLERANCE = 15, 1e-6
_LINE_STEPS = 25

Limits = tuple[Array, Array] | None
Objective = Callable[[Array, list[int]], tuple[Array, Array]]


@dataclass(frozen=True)
class Iterate:
    """A point, and an estimate of the inverse Hessian there."""

    z: Array
    inverse: Array
    converged: bool = False


def minimise(objective: Objective, starts: Sequence[Iterate], limits: Limits) -> list[Iterate]:
    """`objective(points, which)` gives the values and gradients of the problems `which`, each at its point."""
    runs = [_descend(start, limits) for start in starts]
    trials = {index: next(run) for index, run in enumerate(runs)}
    results = list(starts)
    while trials:
        which = list(trials)
        values, gradients = objective(np.array(list(trials.values())), which)
        for index, value, gradient in zip(which, values, gradients, strict=True):
            try:
                trials[index] = runs[index].send((value, gradient))
            except StopIteration as finished:
                results[index] = finished.value
                del trials[index]
    return results


def _direction(z: Array, gradient: Array, inverse: Array, limits: Limits) -> Array:
    free = -inverse @ gradient
    if limits is None:
        return free
    values, vectors = np.linalg.eigh(inverse)
    root = vectors * np.sqrt(values.clip(1e-14 * values.max(initial=0)))
    rows, ends = limits
    return free + root @ least_norm(rows @ root, (ends - rows @ z).clip(0) - rows @ free)


def _descend(start: Iterate, limits: Limits) -> Generator[Array, tuple[float, Array], Iterate]:
    """BFGS with a weak Wolfe search, which also copes with kinks. It yields the points that it wants evaluated."""
    z, inverse = start.z, start.inverse
    value, gradient = yield z
    calm, values = 0, [value]
    for _ in range(MAX_STEPS):
        if not np.isfinite(gradient).all():
            break
        step = _direction(z, gradient, inverse, limits)
        slope = gradient @ step
        # One small predicted gain may come from a poor Hessian; the search between two would expose that.
        calm = calm + 1 if -slope <= _TOLERANCE * abs(value) else 0
        if calm > 1 or -slope <= 1e-15 * abs(value):
            return Iterate(z, inverse, True)
        low, high, length, accepted = 0.0, math.inf, 1.0, None
        for _ in range(_LINE_STEPS):
            new_value, new_gradient = yield z + length * step
            if new_value <= value + 1e-4 * length * slope:
                accepted = length, new_value, new_gradient
                if new_gradient @ step >= 0.9 * slope or (limits is not None and length == 1):
                    break
                low = length
            elif -slope * length < 1e-14 * abs(value):
                break
            else:
                high = length
            length = 3 * length if high == math.inf else low + (high - low) * (0.5 if low else 0.25)
        if accepted is not None:
            moved, change = accepted[0] * step, accepted[2] - gradient
            z, value, gradient = z + moved, accepted[1], accepted[2]
        elif -slope <= _KINK_TOLERANCE * abs(value):
            return Iterate(z, inverse, True)
        else:
            # The point lies on a kink. Stay, and learn from the gradient beyond it to move along it instead.
            moved, change = length * step, new_gradient - gradient
            if not moved @ change > 0:
                break
        values.append(value)
        # At a kink the gradient never vanishes, so a long run without progress is the only sign of arrival.
        if len(values) > _STALL_STEPS and values[-1 - _STALL_STEPS] - value <= _STALL_TOLERANCE * abs(value):
            return Iterate(z, inverse, True)
        if (curvature := moved @ change) > 0:
            keep = np.eye(len(z)) - np.outer(moved, change) / curvature
            inverse = keep @ inverse @ keep.T + np.outer(moved, moved) / curvature
    return Iterate(z, inverse, False)
