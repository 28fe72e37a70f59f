"""Fair decisions in the plug-in form of the Bayes-optimal fair rule."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..criteria.contrast import Bound
from ..options import NO_LAMBDA
from .boundary import Boundary, Lines
from .cuts import least_norm, shortest_within
from .points import Array, Points
from .problem import Problem
from .route import Route, inside

_FRONT_LEVELS = (0.7, 0.45, 0.25, 0.1, 0.0, 0.0)
_GOAL_STEPS = 8
_DAMPING = 0.01
_GIVE = 0.01
_LONGEST_MOVE = 3  # band widths
_SEARCH_ROUNDS = 12
_SEARCH_DIRECTIONS = 48


class PluginRoute(Route):
    """Decides on the least-squares scores, moved along each group contrast's regression on the members.

    The few distances along those directions are solved for on the measured gap. Newton steps use the rows near
    the cut-off, and every head on the way is measured exactly.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._lines = Lines(problem)
        limits, size = self.coordinates.limits, self.coordinates.size
        self._stack = self.coordinates.weights(np.zeros(size) if limits is None else least_norm(*limits))
        self._seen: list[Points] = []

    @cached_property
    def _axes(self) -> Array:
        """`(k, coordinates)`, orthonormal: the directions of the search."""
        problem, coordinates = self.problem, self.coordinates
        if coordinates.nonnegative:
            return np.eye(coordinates.size)
        slopes = [
            self.contrast_rows(index) @ coordinates.basis
            if part.notion.is_prediction
            else Boundary.of(problem, self._stack, coordinates.basis.T, everywhere=True).contrast_slopes(part)
            for index, part in enumerate(problem.parts)
        ]
        _, strengths, axes = np.linalg.svd(np.vstack(slopes), full_matrices=False)
        return axes[strengths > 1e-6]

    @cached_property
    def _directions(self) -> Array:
        """`(k, members)`: the axes as changes of the weights."""
        return self._axes @ self.coordinates.basis.T

    @property
    def _is_a_line(self) -> bool:
        return len(self._axes) == 1 and self._lines.is_exact and not self.coordinates.nonnegative

    def _newton_step(self, weights: Array, bound: Bound) -> Array:
        """Towards the least expected error at which the linearised means meet the bound."""
        boundary = Boundary.of(self.problem, weights, self._directions)
        curvature = boundary.curvature()
        position = self._axes @ self.coordinates.locate(weights[None])[0]
        damping = _DAMPING * max(np.trace(curvature) / len(curvature), 1e-9)
        values, vectors = np.linalg.eigh(curvature + damping * np.eye(len(curvature)))
        root = vectors / np.sqrt(values)
        free = -root @ root.T @ curvature @ position
        models = []
        for part in self.problem.parts:
            model = boundary.linearise(part)
            slopes = (model.slopes.new_tensor(root.T) @ model.slopes.flatten(1)).view_as(model.slopes)
            models.append(replace(model, at=model.moved(free), slopes=slopes))
        limits = None
        if self.coordinates.nonnegative:
            limits = -self._directions.T @ root, weights + free @ self._directions
        step = free + root @ shortest_within(models, bound, limits, _GIVE, 2e-4)[0]
        longest = float((boundary.slopes @ boundary.slopes.new_tensor(step)).abs().max())
        return step @ self._directions * min(_LONGEST_MOVE * boundary.width / (longest or 1.0), 1)

    def _walk(self, weights: Array, bounds: list[Bound], lengths: list[float]) -> Points:
        lines = []
        for bound, length in zip(bounds, lengths, strict=True):
            lines.append(self._lines.measure(weights, length * self._newton_step(weights, bound)))
            weights = lines[-1].weights[-1]
        return Points.join(*lines)

    def _constants(self) -> list[Points]:
        """The best constant, so that no fair end is worse."""
        problem, members = self.problem, self.problem.members
        if not members.constants or problem.head.positive_rate is not None:
            return []
        shares = problem.feature_means[-1]
        label = int(shares.argmax() if members.width > 1 else shares[0] > problem.head.threshold)
        return [problem.measure(np.eye(1, len(members.names), len(members.backbones) + label))]

    def solve(self, lambdas: Array) -> Points:
        raise ValueError(NO_LAMBDA.format("lam"))

    def front(self) -> Points:
        if self._is_a_line:
            direction = self._directions[0] * math.sqrt(self.problem.target_variance)
            found = [self._lines.measure(self._stack, sign * direction, 0.99, 512) for sign in (1, -1)]
        else:
            found = [self.problem.measure(self._stack[None])]
            start = float(np.nan_to_num(found[0]["gap"][0]))
            if len(self._axes):
                bounds = [Bound(level * start) for level in _FRONT_LEVELS]
                found.append(self._walk(self._stack, bounds, [1.0] * len(bounds)))
        self._seen = [*found, *self._constants()]
        front = Points.join(*self._seen).undominated()
        if len(front) <= self.count:
            return front
        levels = np.linspace(front["gap"][0], front["gap"][-1], self.count)
        return front.take(np.unique(np.searchsorted(front["gap"], levels, side="right") - 1))

    def meet(self, bound: Bound, front: Points) -> Points:
        seen = Points.join(*self._seen)
        useful = seen.take(seen["error"] < self.problem.constant_error)
        if not len(useful) or not len(self._axes) or seen.take(seen["error"].argmin()).meets(bound):
            return self._settle(bound, seen)
        start = useful.best(bound)
        if self._is_a_line:
            better = useful.take(useful["error"] <= start["error"])
            nearest = better.take(np.argsort(better.shortfall(bound).clip(0))[min(1, len(better) - 1)])
            found = self._lines.measure(start.weights[0], nearest.weights[0] - start.weights[0], steps=256)
        else:
            # Measured means move in steps of one row, so later aims lie further inside the bound.
            margins = [0.01 * step / (10 if bound.on_ratio else 1) for step in range(_GOAL_STEPS)]
            lengths = [max(0.9**step, 0.5) for step in range(_GOAL_STEPS)]
            found = self._walk(start.weights[0], [inside(bound, margin) for margin in margins], lengths)
        if not found.take(found["error"] < self.problem.constant_error).meets(bound):
            found = Points.join(found, self._search(bound, found.best(bound)))
        return self._settle(bound, Points.join(seen, found))

    def _search(self, bound: Bound, point: Points) -> Points:
        """Search whole lines on the real gap, for when scores are too few or too coarse for derivatives."""
        members, coordinates = self.problem.members, self.coordinates
        # Extra members first: a group's own member moves that group's cut-off alone.
        corners = np.eye(len(members.names))[::-1][: _SEARCH_DIRECTIONS // (1 if self._lines.is_exact else 4)]
        for _ in range(_SEARCH_ROUNDS):
            weights = point.weights[0]
            if coordinates.nonnegative:
                lines = [self._lines.measure(weights, corner - weights) for corner in corners]
            else:
                moves = coordinates.locate(corners) - coordinates.locate(corners.mean(0, keepdims=True))
                moves = np.vstack([self._axes[: len(corners)], moves[np.linalg.norm(moves, axis=1) > 1e-9]])
                steps = 0.1 * moves / np.linalg.norm(moves, axis=1, keepdims=True) @ coordinates.basis.T
                reach = 0.9 if self._lines.is_exact else 0.2
                lines = [self._lines.measure(weights, step, reach, 256) for step in (*steps, *-steps)]
            found = Points.join(point, *lines)
            found = found.take(found["error"] < self.problem.constant_error)
            if not len(found) or np.array_equal((best := found.best(bound)).weights, point.weights):
                break
            point = best
        return point

    def _settle(self, bound: Bound, candidates: Points) -> Points:
        """The best candidate, clear of ties at the cut-off and confirmed by the head's own arithmetic."""
        for _ in range(min(len(candidates), 8)):
            best = candidates.best(bound)
            confirmed = self.problem.measure(self._clear_of_cutoff(best.weights))
            if confirmed.meets(bound) or not best.meets(bound):
                break
            candidates = candidates.take((candidates.weights != best.weights).any(1))
        return confirmed

    def _clear_of_cutoff(self, weights: Array) -> Array:
        """Move the scores so that the cut-off lies midway between two of them, safe from float32 rounding."""
        members = self.problem.members
        if not self._lines.is_exact or not members.constants:
            return weights
        margin = self.problem.scores(weights)[0, :, 0] - self.problem.head.threshold
        near = margin[margin.abs() < 1e-4].tolist()
        above = min((value for value in near if value > 1e-12), default=1e-4)
        below = max((value for value in near if value <= 1e-12), default=-1e-4)
        moved, low = weights.copy(), len(members.backbones)
        moved[0, low : low + 2] += np.array([1, -1]) * (above + below) / 2
        return weights if self.coordinates.nonnegative and moved.min() < 0 else moved
