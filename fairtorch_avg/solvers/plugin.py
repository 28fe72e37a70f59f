"""Fair decisions in the plug-in form of the Bayes-optimal fair rule."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..criteria.contrast import Bound
from ..options import NO_LAMBDA
from .boundary import Boundary, Lines
from .cutoffs import GroupCutoffs, has_separate_groups
from .cuts import shortest_within
from .points import Array, Points, to_array
from .problem import Problem
from .route import Route, inside
from .search import search

_NEWTON_LEVELS = (0.7, 0.45, 0.25, 0.1, 0.0, 0.0)
_MOST_MEMBERS = 48
_MOST_SHIFTED_CLASSES = 8
_CLASS_SHIFTS = np.outer([-1, 1], [0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1]).ravel()
_SMALL_CELL = 2000  # rows
_MOST_SEARCHED_SCORES = 200_000  # per head, since a search measures some six hundred heads
_CLOSE_ENOUGH = 0.001
_ENOUGH_STEPS, _MOST_STEPS = 6, 30
_STALL = 1e-4
_DAMPING = 0.01
_GIVE = 0.01
_LONGEST_MOVE = 3  # band widths


def _span(rows: Array) -> Array:
    _, strengths, axes = np.linalg.svd(rows, full_matrices=False)
    return axes[strengths > 1e-6]


class PluginRoute(Route):
    """Decides on the least-squares scores, moved along each group contrast's regression on the members.

    The few distances along those directions are solved for on the measured gap. Newton steps use the rows near
    the cut-off, and every head on the way is measured exactly.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._lines = Lines(problem)
        self._stack = self.coordinates.weights(self.nearest_allowed(np.zeros(self.coordinates.size)))
        self._seen: list[Points] = []

    @cached_property
    def _contrasts(self) -> Array:
        """`(k, coordinates)`, orthonormal: the span of the group contrasts' regressions on the members."""
        problem, basis = self.problem, self.coordinates.basis
        slopes = [
            self.contrast_rows(index) @ basis
            if part.notion.is_prediction
            else Boundary.of(problem, self._stack, basis.T, everywhere=True).contrast_slopes(part)
            for index, part in enumerate(problem.parts)
        ]
        return _span(np.vstack(slopes))

    @cached_property
    def _axes(self) -> Array:
        """The directions of the search. More would fit the noise in the calibration rows' gap."""
        members, coordinates = self.problem.members, self.coordinates
        if coordinates.nonnegative:
            return np.eye(coordinates.size)
        if not members.constants or (members.groups and all(part.notion.is_prediction for part in self.problem.parts)):
            return self._contrasts
        # Without the groups, or for a rate such as precision, the regressions are rough: offsets make up for it.
        offsets = coordinates.locate(self._constant_heads[1:]) - coordinates.locate(self._constant_heads[:1])
        return np.vstack([self._contrasts, _span(offsets - offsets @ self._contrasts.T @ self._contrasts)])

    @property
    def _constant_heads(self) -> Array:
        """`(labels, members)`: the weights that always give each label."""
        members = self.problem.members
        return np.eye(max(members.width, 2) if members.constants else 0, len(members.names), len(members.backbones))

    @cached_property
    def _directions(self) -> Array:
        """`(k, members)`: the axes as changes of the weights."""
        return self._axes @ self.coordinates.basis.T

    @cached_property
    def _principal_directions(self) -> Array:
        """The directions, turned and signed by the rows, so that no name or order affects a seeded search."""
        turn = np.linalg.eigh(Boundary.of(self.problem, self._stack, self._directions).curvature())[1].T
        lean = turn @ self._axes @ self.coordinates.locate(self.problem.mean_backbone[None])[0]
        return np.where(lean < 0, -1, 1)[:, None] * turn @ self._directions

    def _towards_members(self) -> Array:
        """`(k, members)`: steps of unit error along each member, in an order that no name affects."""
        members, coordinates = self.problem.members, self.coordinates
        zero = self._constant_heads[0] if members.constants else self.problem.mean_backbone
        moves = coordinates.locate(np.eye(len(self._stack))[-_MOST_MEMBERS:]) - coordinates.locate(zero[None])
        lengths = np.linalg.norm(moves, axis=1)
        order = [index for index in np.argsort(lengths.round(9), kind="stable") if lengths[index] > 1e-9]
        return moves[order] / lengths[order, None] @ coordinates.basis.T

    def _is_a_line(self, axes: Array) -> bool:
        return len(axes) == 1 and self._lines.is_exact and not self.coordinates.nonnegative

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

    def _advance(self, weights: Array, bound: Bound, length: float = 1.0) -> Points:
        """The heads along one Newton step. The last is where it ends."""
        return self._lines.measure(weights, length * self._newton_step(weights, bound))

    def _approach(self, weights: Array, bound: Bound) -> Points:
        lines: list[Points] = []
        least = math.inf
        for step in range(_MOST_STEPS):
            # Measured means move by whole rows, so later steps are shorter and aim further inside the bound.
            margin = 0.01 * step * (1 / max(bound.value, 0.5) - 1 if bound.on_ratio else 1)
            lines.append(self._advance(weights, inside(bound, margin), max(0.9**step, 0.5)))
            weights = lines[-1].weights[-1]
            useful = self._useful(lines[-1])
            error = useful["error"][useful.shortfall(bound) <= 0].min(initial=math.inf)
            stalled, least = least * (1 - _STALL) <= error < math.inf, min(least, error)
            if stalled or (step + 1 >= _ENOUGH_STEPS and least < math.inf):
                break
        return Points.join(*lines)

    def _constants(self) -> Array:
        """The weights of the best constant, if the head has one, so that no fair end is worse."""
        problem, members = self.problem, self.problem.members
        if not members.constants or problem.head.positive_rate is not None:
            return self._constant_heads[:0]
        shares = problem.feature_means[-1]
        label = int(shares.argmax() if members.width > 1 else shares[0] > problem.head.threshold)
        return self._constant_heads[[label]]

    def solve(self, lambdas: Array) -> Points:
        raise ValueError(NO_LAMBDA.format("lam"))

    def _trace(self, start: float) -> list[Points]:
        """Heads from the stack, whose gap is `start`, towards parity."""
        if self._cutoffs:
            return [self._cutoffs.front()]
        if self._is_a_line(self._contrasts):
            direction = self._directions[0] * math.sqrt(self.problem.target_variance)
            return [self._lines.measure(self._stack, direction, (-0.99, 0.99), 1024)]
        found: list[Points] = []
        for level in _NEWTON_LEVELS if len(self._axes) else ():
            found.append(self._advance(found[-1].weights[-1] if found else self._stack, Bound(level * start)))
        return found

    def front(self) -> Points:
        ends = self.problem.measure(np.vstack([self._stack, self._constants()]))
        self._seen = [ends, *self._trace(float(np.nan_to_num(ends["gap"][0])))]
        front = Points.join(*self._seen).undominated()
        if len(front) <= self.count:
            return front
        levels = np.linspace(front["gap"][0], front["gap"][-1], self.count)
        return front.take(np.unique(np.searchsorted(front["gap"], levels, side="right") - 1))

    def meet(self, bound: Bound, front: Points) -> Points:
        seen = Points.join(*self._seen)
        if len(self._useful(seen)) and not seen.take(seen["error"].argmin()).meets(bound):
            seen = Points.join(seen, *self._candidates(bound, seen))
        return self._settle(bound, seen)

    def _candidates(self, bound: Bound, seen: Points) -> list[Points]:
        """From the cheapest way to the dearest, until one finds a head."""
        found = self._cutoffs.within(inside(bound)) if self._cutoffs else []

        def met() -> bool:
            return any(self._useful(points).meets(bound) for points in found)

        def search_along(directions: Array) -> Points:
            return search(self.problem, self.coordinates, directions, bound, Points.join(seen, *found))

        if met() or not len(self._axes):
            return found
        useful = self._useful(seen)
        if self._is_a_line(self._axes):
            found.append(self._along_the_line(bound, useful))
        if met():
            return found
        found += [self._approach(useful.best(bound).weights[0], bound), *self._from_second_start(bound)]
        if met() and not self._search_pays():
            return found
        if not self.coordinates.nonnegative:
            found.append(search_along(self._principal_directions))
        if self.coordinates.nonnegative or not met():
            found.append(search_along(self._towards_members()))
        return [*found, *self._shifted_stack()]

    def _shifted_stack(self) -> list[Points]:
        """The stack at every cut-off. Its far ends are often fair, and a local search seldom gets there."""
        members = self.problem.members
        if not self._lines.is_exact or not members.constants or self.coordinates.nonnegative:
            return []
        low, high = self._constant_heads
        return [self._lines.measure(self._stack, high - low, (-0.5, 0.5), 2048)]

    def _from_second_start(self, bound: Bound) -> list[Points]:
        """Making one label rarer or commoner is often the cheap way, and Newton steps from the stack miss it."""
        problem, members, heads = self.problem, self.problem.members, self._constant_heads
        nonnegative, blind_classes = self.coordinates.nonnegative, members.width > 1 and not members.groups
        if not (members.constants and (nonnegative or blind_classes)):
            return []
        if members.width > 1:
            heads = heads[np.argsort(-to_array(problem.feature_means[-1]), kind="stable")[:_MOST_SHIFTED_CLASSES]]
        if nonnegative:
            starts = Points.join(*(self._lines.measure(self._stack, head - self._stack, steps=256) for head in heads))
        else:
            shifts = _CLASS_SHIFTS[:, None, None] * (heads - self._constant_heads.mean(0))
            starts = problem.measure(self._stack + shifts.reshape(-1, len(self._stack)))
        starts = self._useful(starts)
        if not len(starts):
            return []
        coarse = starts.best(bound).weights[0]
        finer = self._lines.measure(coarse, self._stack - coarse, (0, 0.2))
        return [finer, self._approach(finer.best(bound).weights[0], bound)]

    def _along_the_line(self, bound: Bound, useful: Points) -> Points:
        start = useful.best(bound)
        if (np.abs(useful.shortfall(bound) + _CLOSE_ENOUGH / 2) < _CLOSE_ENOUGH / 2).any():
            return start
        better = useful.take(useful["error"] <= start["error"])
        nearest = better.take(np.argsort(better.shortfall(bound).clip(0))[min(1, len(better) - 1)])
        return self._lines.measure(start.weights[0], nearest.weights[0] - start.weights[0], steps=256)

    def _search_pays(self) -> bool:
        """Whether some rate moves in steps so coarse that derivatives may end far from the best head."""
        if self.problem.sample.size * self.problem.members.width > _MOST_SEARCHED_SCORES:
            return False
        smallest = min(float(part.marginal_cells.mass[:, 0, :, 0][part.included].min()) for part in self.problem.parts)
        return smallest * self.problem.sample.rows_per_weight < _SMALL_CELL

    @cached_property
    def _cutoffs(self) -> GroupCutoffs | None:
        return GroupCutoffs(self.problem, self._stack) if has_separate_groups(self.problem) else None

    def _useful(self, points: Points) -> Points:
        return points.take(self.problem.beats_constant(points))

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
        margin = self.problem.scores(weights)[0, :, 0].sub_(self.problem.head.threshold)
        near = margin[margin.abs() < 1e-4].tolist()
        above = min((value for value in near if value > 1e-12), default=1e-4)
        below = max((value for value in near if value <= 1e-12), default=-1e-4)
        moved, low = weights.copy(), len(members.backbones)
        moved[0, low : low + 2] += np.array([1, -1]) * (above + below) / 2
        return weights if self.coordinates.nonnegative and moved.min() < 0 else moved
