"""A torch optimizer on mini-batches of cached predictions."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..criteria.part import Part
from ..head import FairAveragingHead
from ..head_state import HeadState
from ..inputs import encode_labels, require_number
from ..members import finish_scores
from ..sample import Sample
from ..solvers.choice import choose_route
from ..solvers.errors import row_errors
from ..solvers.points import Array, Points, to_array
from ..solvers.problem import Problem
from ..solvers.route import Route

_STEPS_PER_ROUND = 25
_FIRST_STEP = 0.05  # in standard deviations of the target
_SMALLEST_STEP = 2e-5
_PROGRESS = 1e-4
_TOLERANCE = 0.01


@dataclass(frozen=True)
class GradientOptions:
    batch_size: int = 256
    max_rounds: int = 200
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 8), ("max_rounds", 1), ("seed", 0)):
            require_number(name, getattr(self, name), least, 2**63 - 1, closed=True)
            object.__setattr__(self, name, int(getattr(self, name)))


class GradientRoute(Route):
    """Adam on `unfairness + lam * error`, from the plain average of the backbones.

    A mini-batch's gap is far noisier than a small `lam` tolerates. So each round of steps starts with one gradient
    over all rows, and a batch's debiased loss supplies only the change in it since (variance reduction).
    """

    def __init__(self, problem: Problem, options: GradientOptions) -> None:
        super().__init__(problem)
        self.options = options
        self._order = _canonical_order(problem)

    def solve(self, lambdas: Array) -> Points:
        return Points.join(*map(self.at, lambdas.tolist()))

    def at(self, lam: float) -> Points:
        with torch.inference_mode(False), torch.enable_grad():
            weights = self._descend(lam)
        with torch.no_grad():
            found = self.problem.measure(self.coordinates.tidy(to_array(weights))[None])
            # Stalling is no proof of an optimum, so the result is held against that of the default solver.
            reference = choose_route(self.problem).solve(np.array([lam]))
            reached, least = (float(self._objective(self._tensor(p.weights[0]), lam)) for p in (found, reference))
        converged = reached <= least * (1 + _TOLERANCE) and bool(reference["converged"][0])
        return found.having({"lambda": lam, "converged": converged})

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, device=self.problem.sample.device)

    def _descend(self, lam: float) -> Tensor:
        problem = self.problem
        generator = torch.Generator().manual_seed(self.options.seed)
        backbones = len(problem.members.backbones)
        best = self._tensor((np.arange(len(problem.members.names)) < backbones) / backbones)
        least, slope = self._value_and_slope(best, lam)
        # The whitened basis would stretch the simplex too far for its projection.
        unit = math.sqrt(problem.target_variance) or 1.0
        basis = None if problem.head.nonnegative else self._tensor(unit * self.coordinates.basis)
        step = _FIRST_STEP
        for _ in range(self.options.max_rounds):
            state = HeadState(problem.layout, tuple(best.tolist()), problem.head.threshold)
            head = FairAveragingHead.from_state(state).to(best.device).unfreeze(basis)
            optimizer = torch.optim.Adam(head.parameters(), lr=step, eps=1e-12)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, _STEPS_PER_ROUND)
            for _ in range(_STEPS_PER_ROUND):
                drawn = torch.randint(problem.sample.size, (self.options.batch_size,), generator=generator)
                weights, anchor = head.weights, best.clone().requires_grad_()
                losses = self._batch_losses(self._order[drawn], torch.stack([weights, anchor]), lam)
                here, there = torch.autograd.grad(losses, (weights, anchor))
                optimizer.zero_grad()
                weights.backward((here - there + slope) / (least or 1.0))
                optimizer.step()
                schedule.step()
            weights = head.weights.detach()
            value, new_slope = self._value_and_slope(weights, lam) if weights.isfinite().all() else (math.inf, slope)
            if not value < least * (1 - _PROGRESS):
                step /= 3
            if value < least:
                best, least, slope = weights, value, new_slope
            if step < _SMALLEST_STEP:
                break
        return best

    def _objective(self, weights: Tensor, lam: float) -> Tensor:
        problem = self.problem
        if problem.is_summable:
            found = problem.evaluate_sums(weights[None])
        else:
            found = problem.evaluate_outputs(problem.outputs(weights[None])[0])
        shrinkage = weights @ self._tensor(self.coordinates.ridge) @ weights
        return (found.unfairness() + lam * (found.error + shrinkage))[0]

    def _value_and_slope(self, weights: Tensor, lam: float) -> tuple[float, Tensor]:
        weights = weights.clone().requires_grad_()
        value = self._objective(weights, lam)
        return float(value.detach()), torch.autograd.grad(value, weights)[0]

    def _batch_losses(self, rows: Tensor, weights: Tensor, lam: float) -> Tensor:
        """The sum, over `(heads, members)` weights, of the debiased objective on these rows."""
        problem, sample = self.problem, _sample_of(self.problem.sample, rows)
        total = lam * (weights @ self._tensor(self.coordinates.ridge) * weights).sum()
        if not sample.total > 0:
            return total
        scores = problem.features(rows).scores(problem.coefficients(weights))
        outputs = finish_scores(scores, problem.head.output, problem.head.threshold)
        errors = row_errors(outputs, sample.outcomes(), problem.head, problem.options.loss)
        total = total + lam * sample.mean(errors).sum()
        for part in problem.parts:
            batch = _part_of(part, sample, rows)
            total = total + part.coefficient * sum(part.notion.loss(batch, output) for output in outputs)
        return total


def _sample_of(whole: Sample, rows: Tensor) -> Sample:
    covariates = {
        name: column[rows.to(column.device) if isinstance(column, Tensor) else rows.cpu().numpy()]
        for name, column in whole.covariates.items()
    }
    pilot = whole.pilot
    return replace(
        whole,
        size=len(rows),
        target=whole.require_target()[rows],
        groups={},
        covariates=covariates,
        weight=None if whole.weight is None else whole.weight[rows],
        pilot=None if pilot is None else lambda: pilot()[rows],
    )


def _part_of(part: Part, sample: Sample, rows: Tensor) -> Part:
    attribute = replace(part.attribute, codes=part.attribute.codes[rows])
    batch = part.notion.part(part.name, part.coefficient, sample, attribute, *part.notion.lay_out(sample))
    return replace(batch, included=part.included)


def _canonical_order(problem: Problem) -> Tensor:
    """An order that depends on the rows' values alone, so that a seed draws the same rows from any loader."""
    sample = problem.sample
    assert problem.inputs is not None

    def sortable(column: Any) -> Tensor:
        return column if isinstance(column, Tensor) else encode_labels(column, "covariates")[0]

    keys = [
        *map(sortable, sample.covariates.values()),
        *([] if sample.weight is None else [sample.weight]),
        *problem.inputs.preds[:, :, 0].T,
        sample.require_target(),
        *(codes for part in problem.parts for codes in part.attribute.codes.T),
    ]
    order = torch.arange(sample.size, device=sample.device)
    for key in keys:
        order = order[key.to(sample.device, torch.float64)[order].argsort(stable=True)]
    return order
