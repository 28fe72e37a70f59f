"""A cut-off for each group, by exhaustive search. Small groups' rates move in steps too coarse for derivatives."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..criteria.contrast import Bound
from ..criteria.placement import tally
from ..inputs import MISSING
from ..sample import ALL, Rows, blank, rows_where, take
from .points import Array, Points, to_array
from .problem import Problem
from .windows import Windows

# By the number of rates that each group must match.
_CUTS = {1: 2048, 2: 1024}
_FRONT_WIDTHS = {1: [1, *range(8, 385, 8)], 2: [1, *range(2, 25, 2)]}
# How much of the mean backbone's ranking a group keeps. Less gives the worse ROC curves that equal odds can need.
_TILTS = (1, 3, 0.5, 0.3, 0.2, 0.14, 0.1, 0.07, 0.05, 0.03, 0.015)
_LOWEST_RATE = 1e-3
_LEAST_VARIANCE = 1e-14  # below this, a mean backbone is constant but for rounding


def has_separate_groups(problem: Problem) -> bool:
    """Whether each group has members of its own that move its rates and no other's."""
    head, (part, *others) = problem.head, problem.parts
    return (
        (head.task, head.positive_rate) == ("binary", None)
        and head.group_aware
        and head.constants
        and not (head.nonnegative or others or part.is_conditional)
        and part.notion.is_prediction
        and part.attribute.codes.shape[1] == 1
    )


class GroupCutoffs:
    """Tabulates each group's rates and cost at every cut-off. Groups then interact only through a common window."""

    def __init__(self, problem: Problem, stack: Array) -> None:
        self.problem, self.stack = problem, stack
        (part,), sample, count = problem.parts, problem.sample, len(problem.members.backbones)
        included = part.included.cpu().numpy()
        labels = np.flatnonzero(included.any(1))
        self._placed, self._axes = included[labels], len(labels)

        both = np.stack([stack, problem.mean_backbone])
        scores, mean = problem.scores(both)[..., 0]
        self._slopes = np.zeros(1)
        if self._axes == 2 and count > 1:
            coefficients = problem.coefficients(both)
            shared, own = (coefficients @ problem.feature_covariance @ coefficients[1]).tolist()
            self._slopes = (shared / own if own > _LEAST_VARIANCE else 0) * (np.array(_TILTS) - 1)
        self._cuts, self._positives = self._tabulate(scores, mean)
        self._ungrouped = self._count_ungrouped(scores)

        threshold, positives = problem.head.threshold, self._positives
        self._costs = (threshold * positives[0] - (1 - threshold) * positives[1]) / sample.total
        positives = positives.sum(0, keepdims=True) if part.label is None else positives[labels]
        self._rates = positives / positives[..., -1:].clip(1e-300)
        self._by_gap = Windows(self._costs, self._rates, self._placed)

    def _tabulate(self, scores: Tensor, mean: Tensor) -> tuple[Array, Array]:
        """Each tilt's falling cut-offs, end to end, and the `(labels, groups, options)` weight of rows above each."""
        problem, attribute, weight = self.problem, self.problem.parts[0].attribute, self.problem.sample.weight
        size, groups, codes = _CUTS[self._axes], len(attribute.labels), attribute.codes[:, 0]
        rows: Rows = ALL
        if weight is not None or not attribute.complete:
            rows = rows_where((codes != MISSING) & (True if weight is None else weight > 0))
        scores, mean, weight = take(scores, rows), take(mean, rows), problem.sample.weights(rows)
        cells, ranked = blank(2, len(scores), device=scores.device)
        bins = take(codes.add(problem.confusion.labels, alpha=groups), rows)
        cells.copy_(bins).mul_(size)
        cuts, tables = [], []
        for slope in self._slopes.tolist():
            low, high = (end.item() for end in torch.add(scores, mean, alpha=slope, out=ranked).aminmax())
            # The uneven overhang keeps cut-offs off the round numbers at which scores tie.
            step = (high - low + 1e-6) / (size - math.pi)
            top = high + step * math.e / 2
            bins.copy_(torch.add(cells, ranked.sub_(top), alpha=-1 / step, out=ranked))
            tables.append(tally(bins, weight, 2 * groups * size))
            cuts.append((top, step))
        tops, steps = np.array(cuts).T[..., None]
        positives = torch.stack([table.view(2, groups, size) for table in tables], 2).cumsum(-1)
        return (tops - steps * np.arange(1, size + 1)).ravel(), to_array(positives.flatten(2))

    def _count_ungrouped(self, scores: Tensor) -> Array:
        """The four counts of the rows that no group's cut-off reaches."""
        problem, attribute = self.problem, self.problem.parts[0].attribute
        if attribute.complete:
            return np.zeros(4)
        rows = rows_where(attribute.codes[:, 0] == MISSING)
        cases = problem.confusion.labels[rows].add(scores[rows] > problem.head.threshold, alpha=2)
        return to_array(tally(cases, problem.sample.weights(rows), 4))

    def front(self) -> Points:
        """The cheapest cut-offs of all, and those for evenly spaced gaps below theirs."""
        free = self._by_gap.unbounded()
        widest = self._by_gap.spread(free[0])
        narrower = self._by_gap.cheapest(widest, _FRONT_WIDTHS[self._axes]) if widest > 0 else free[:0]
        return self._measured(np.vstack([narrower, free]))

    def within(self, bound: Bound) -> list[Points]:
        """The cheapest cut-offs that meet the bound, if any do."""
        windows, side = self._by_gap, min(bound.value, 2)
        if bound.on_ratio:
            favorable = self._rates if self.problem.parts[0].favorable_label else 1 - self._rates
            # A rate of zero gives a ratio of zero or none at all.
            costs = np.where(((favorable <= 0) & self._placed[..., None]).any(0), 1, self._costs)
            windows = Windows(costs, np.log(favorable.clip(_LOWEST_RATE)), self._placed)
            side = -math.log(max(bound.value, _LOWEST_RATE))
        return [self._measured(options)] if side > 0 and len(options := windows.within(side)) else []

    def _measured(self, options: Array) -> Points:
        problem, positives = self.problem, self._positives
        above = positives[:, range(options.shape[1]), options]
        counts = np.concatenate([positives[:, None, :, -1] - above, above]).transpose(1, 2, 0)
        table = counts[:, None, None]
        if problem.parts[0].label is not None:
            table = table * np.tile(np.eye(2), 2)[:, None, None]
        tables = (torch.as_tensor(t, device=problem.sample.device) for t in (counts.sum(1) + self._ungrouped, table))
        return problem.points(self._weights(options), problem.confusion.evaluate(*tables).columns())

    def _weights(self, options: Array) -> Array:
        groups, size = options.shape[1], _CUTS[self._axes]
        tilts, middles = options // size, options.copy()
        # The middle of the run of cut-offs that give the same decisions is farthest from every score.
        above = self._positives.sum(0).reshape(groups, -1, size)
        for group in range(groups):
            for tilt in set(tilts[:, group].tolist()):
                heads, running = tilts[:, group] == tilt, above[group, tilt]
                first = options[heads, group] % size
                middles[heads, group] += (np.searchsorted(running, running[first], "right") - first) // 2
        weights = np.tile(self.stack, (len(options), 1))
        weights[:, -2 * groups : -groups] += self.problem.head.threshold - self._cuts[middles]
        weights[:, -groups:] += self._slopes[tilts]
        weights[:, len(self.problem.members.backbones)] += 1 - weights.sum(1)
        return weights
