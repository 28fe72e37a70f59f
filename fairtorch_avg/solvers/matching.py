"""Bring curves that are linear in `z` close to each other, at the least `|z - wanted|^2`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .points import Array

MAX_STEPS = 3000
_STEPS_PER_CHECK = 10
_RELAXATION = 1.7
_NULL = 1e-13


@dataclass(frozen=True)
class Match:
    """A solution, with the state from which a similar problem can start."""

    z: Array
    converged: bool
    split: Array
    forces: Array
    stiffness: float


class Matching:
    """Each group's curve is `curves[group] @ z[group]`; a pair's distance is the mean absolute difference of theirs.

    Args:
        curves: `(groups, bands, slots)`.
        wanted: `(groups, slots)`.
    """

    def __init__(self, curves: Array, wanted: Array) -> None:
        groups, self._bands, slots = curves.shape
        self._curves, self.wanted = curves, wanted
        self._first, self._second = np.triu_indices(groups, 1)
        self._signs = (np.eye(groups)[self._first] - np.eye(groups)[self._second]).T
        flat = curves.transpose(1, 0, 2).reshape(self._bands, -1)
        form = flat.T @ flat * np.kron(groups * np.eye(groups) - 1, np.ones((slots, slots))) / self._bands
        strengths, self._axes = np.linalg.eigh(form)
        self._strengths = np.where(strengths > _NULL * strengths[-1], strengths, 0)

    def _differences(self, z: Array) -> Array:
        curves = (self._curves @ z[..., None])[..., 0]
        return curves[self._first] - curves[self._second]

    def _pull(self, forces: Array) -> Array:
        """The transpose of `_differences`, for means over the bands."""
        return ((self._signs @ forces)[:, None] @ self._curves)[:, 0] / self._bands

    def _damped(self, z: Array, factors: Array) -> Array:
        return (self._axes @ (factors * (z.ravel() @ self._axes))).reshape(z.shape)

    def distances(self, z: Array) -> Array:
        return np.abs(self._differences(z)).mean(1)

    def nearest_equal(self) -> Array:
        """The solution whose curves coincide."""
        return self._damped(self.wanted, self._strengths == 0)

    def solve(self, allowed: Array, give: float, tolerance: float, start: Match | None = None) -> Match:
        """Each pair's distance is at most `allowed`; or, given `give`, it costs `distance ** 2 / give`.

        By alternating directions (ADMM), until the dual shows that at most `tolerance` of the cost is left to gain.
        """
        z, equal = self.wanted, self.nearest_equal()
        if start is None:
            split = self._differences(equal)
            start = Match(z, False, split, np.zeros_like(split), 10 / len(z) ** 2)
        split, forces, stiffness = start.split, start.forces, start.stiffness
        counts = np.arange(1, self._bands + 1)
        for step in range(1, MAX_STEPS + 1):
            z = self._damped(
                self.wanted + self._pull(stiffness * split - forces), 1 / (1 + stiffness * self._strengths)
            )
            trial = _RELAXATION * self._differences(z) + (1 - _RELAXATION) * split + forces / stiffness
            # Both the bound and the cost shrink a pair's differences by one amount, which a sort finds.
            excess = np.sort(np.abs(trial))[:, ::-1].cumsum(1) - self._bands * allowed[:, None]
            cut = (excess / (counts + self._bands * stiffness * give)).max(1, keepdims=True).clip(0)
            clipped = np.minimum(np.maximum(trial, -cut), cut)
            split, forces = trial - clipped, stiffness * clipped
            if step % _STEPS_PER_CHECK:
                continue
            distances, prices, pull = self.distances(z), stiffness * cut[:, 0], self._pull(forces)
            if give:
                cost = np.square(z - self.wanted).sum() + distances @ distances / give
            else:
                z = equal + (z - equal) / max((distances / allowed).max(), 1)
                cost = np.square(z - self.wanted).sum()
            least = (pull * (2 * self.wanted - pull)).sum() - prices @ (2 * allowed + give * prices)
            if cost - least <= tolerance * cost + 1e-12 * np.square(self.wanted).sum():
                return Match(z, True, split, forces, stiffness)
            # Steps are quickest when the stiffness is about the ratio of the forces to the differences they act on.
            if (size := np.abs(split[prices > 0]).sum()) > 0:
                stiffness *= np.clip(np.abs(forces).sum() / size / stiffness, 0.1, 10) ** 0.5
        return Match(z, False, split, forces, stiffness)
