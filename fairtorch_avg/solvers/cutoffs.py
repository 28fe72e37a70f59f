"""A cut-off for each group, by exhaustive search. Small groups' rates move in steps too coarse for derivatives."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy.ndimage import minimum_filter1d

from ..criteria.conditioning import Levels
from ..criteria.contrast import Bound
from ..criteria.placement import place
from .points import Array, to_array
from .problem import Problem

_CUTS = 1024
_GRID = {1: 1 << 13, 2: 400}
_CELLS_PER_WINDOW = {1: 256, 2: 8}
# How much of the mean backbone's ranking a group keeps. Less gives the worse ROC curves that equal odds can need.
_TILTS = (1, 3, 0.5, 0.3, 0.2, 0.14, 0.1, 0.07, 0.05, 0.03, 0.015)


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
        mean_weights = np.where(np.arange(len(stack)) < count, 1 / count, 0)
        scores, mean = problem.scores(np.stack([stack, mean_weights]))[..., 0]
        centred = mean - sample.mean(mean)
        slope = float(sample.mean(centred * scores) / (sample.mean(centred.square()) + 1e-30))
        self._labels = part.included.any(1).nonzero()[:, 0].tolist()
        self._slopes = slope * (np.array(_TILTS if len(self._labels) == 2 and count > 1 else _TILTS[:1]) - 1)

        placement = place(sample, part.attribute, Levels(sample.require_target().long(), 2))
        cuts, tables = [], []
        for tilt in self._slopes:
            ranked = scores.add(mean, alpha=tilt)
            low, high = (
                float(end) for end in (ranked if sample.weight is None else ranked[sample.weight > 0]).aminmax()
            )
            # The uneven overhang keeps cut-offs off the round numbers at which scores tie.
            step = (high - low + 1e-6) / (_CUTS - math.pi)
            bins = ranked.sub_(high + step * math.e / 2).div_(-step).long().clamp_(0, _CUTS - 1)
            cuts.append(high - (np.arange(_CUTS) + 1 - math.e / 2) * step)
            tables.append(placement.add_by_column(None, bins, _CUTS)[:, 0].cumsum(-1))
        positives = to_array(torch.cat(tables, -1))
        costs = problem.head.threshold * positives[0] - (1 - problem.head.threshold) * positives[1]
        # Rounding makes equal costs tie, whatever the order of the rows.
        self._cuts, self._costs = np.concatenate(cuts), (costs / sample.total * 2**40).round()
        positives = positives.sum(0, keepdims=True) if part.label is None else positives[self._labels]
        self._rates = positives / positives[..., -1:].clip(1e-300)

    def within(self, bound: Bound) -> Array | None:
        """The weights of the cheapest cut-offs whose rates share a window of the bound's size, if there are any."""
        (part,), rates, size = self.problem.parts, self._rates, bound.value
        if bound.on_ratio:
            favorable = (rates if part.favorable_label else 1 - rates).clip(1e-3)
            rates, size = 1 - np.log(favorable) / math.log(1e-3), math.log(max(bound.value, 1e-3)) / math.log(1e-3)
        dimensions = len(rates)
        window = min(_CELLS_PER_WINDOW[dimensions], int(size * _GRID[dimensions]))
        if window < 1:
            return None
        cells = (rates * (window / size)).astype(np.int64)
        included = part.included[self._labels].cpu().numpy()
        cells = cells * included[..., None]
        side = cells.max() + 1
        total: Array = np.zeros((1,) * dimensions)
        for group, cost in enumerate(self._costs):
            table = np.full(np.where(included[:, group], side, 1), math.inf)
            np.minimum.at(table.reshape(-1), np.ravel_multi_index(tuple(cells[:, group]), table.shape), cost)
            for axis in range(dimensions):
                table = minimum_filter1d(table, window, axis, mode="constant", cval=math.inf, origin=-(window // 2))
            total = total + table
        if not np.isfinite(total.min()):
            return None
        offsets = cells - np.array(np.unravel_index(total.argmin(), total.shape))[:, None, None]
        allowed = (((offsets >= 0) & (offsets < window)) | ~included[..., None]).all(0)
        return self._weights(np.where(allowed, self._costs, math.inf))

    def _weights(self, costs: Array) -> Array:
        groups, weights = len(costs), self.stack.copy()
        chosen = []
        for cost in costs:
            # The middle of the run of cut-offs that give the same decisions is farthest from every score.
            first = int(cost.argmin())
            run = cost[first : (first // _CUTS + 1) * _CUTS] == cost[first]
            chosen.append(first + (len(run) if run.all() else int(run.argmin())) // 2)
        weights[-2 * groups : -groups] += self.problem.head.threshold - self._cuts[chosen]
        weights[-groups:] += self._slopes[np.array(chosen) // _CUTS]
        weights[len(self.problem.members.backbones)] += 1 - weights.sum()
        return weights
