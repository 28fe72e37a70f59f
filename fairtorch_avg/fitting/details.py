"""The figures behind a gap: each group's rate and error, and how far a conditional gap can be trusted."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..criteria import Parity
from ..criteria.cells import Cells
from ..criteria.part import Part
from ..members import finish_scores
from ..solvers.errors import row_errors
from ..solvers.moments import squared_errors
from ..solvers.points import Array, Points, to_array
from ..solvers.problem import Problem
from ..solvers.scoring import finish_in_place


@dataclass(frozen=True)
class Cell:
    """One line of the per-group table: `column` of the statistic in cell (`label`, `group`) of a `part`."""

    name: str
    part: int
    label: int
    group: int
    column: int


def has_own_rates(part: Part) -> bool:
    """Whether a group's rate is the notion's statistic. Otherwise it is the mean prediction."""
    return isinstance(part.notion, Parity) and not part.notion.pools_columns


def list_cells(problem: Problem) -> list[Cell]:
    cells = []
    width = problem.members.width
    for index, part in enumerate(problem.parts):
        prefix = f"{part.name}: " if len(problem.criterion.terms) > 1 else ""
        count = width
        if has_own_rates(part):
            assert isinstance(part.notion, Parity)
            probe = torch.zeros(1, width, dtype=torch.float64, device=problem.sample.device)
            count = part.notion.terms_of(probe, probe)[0].shape[-1]
        for label in part.notion.labels or range(len(part.included)):
            # Within a true class, the rate of that class is the one to read: its recall.
            columns = [label] if part.label is not None and count == width > 1 else range(count)
            for group in range(len(part.attribute.labels)):
                for column in columns:
                    suffix = "" if len(columns) == 1 else f", {'class' if count == width else 'column'} {column}"
                    cells.append(Cell(prefix + part.cell_name(label, group) + suffix, index, label, group, column))
    return cells


def _quotient(numerator: Tensor, denominator: Tensor) -> Array:
    return to_array(torch.where(denominator > 0, numerator / denominator, math.nan))


Terms = dict[str, tuple[Cells, Tensor | None]]


def _sum_over_rows(problem: Problem, points: Points, terms: Callable[[Tensor, Tensor], Terms]) -> dict[str, Tensor]:
    """The cells' sums of the `terms` of scores and outcomes, for all the heads in one pass over the rows."""
    totals: dict[str, tuple[Cells, Tensor]] = {}
    for rows, scores in problem.scores_in_chunks(points.weights):
        for name, (cells, values) in terms(scores, problem.sample.outcomes(rows)).items():
            if values is not None:
                sums = cells.accumulate(values, rows)
                totals[name] = cells, totals[name][1].add_(sums) if name in totals else sums
    return {name: cells.finish(sums) for name, (cells, sums) in totals.items()}


def _statistic(name: str, part: Part, cells: Cells, outputs: Tensor, outcomes: Tensor) -> Terms:
    assert isinstance(part.notion, Parity)
    numerator, denominator = part.notion.terms_of(outputs, outcomes)
    return {name: (cells, numerator), f"{name} denominator": (cells, denominator)}


def _group_figures(problem: Problem, points: Points, decision_gap: bool) -> dict[str, Array]:
    """Per part, `(heads, labels, 1, groups, K)` rates and errors; and the gap of a parity's decisions."""
    coefficients = problem.coefficients(points.weights)
    cutoffs = coefficients.new_tensor(points["cutoff"])[:, None, None]

    def terms(scores: Tensor, outcomes: Tensor) -> Terms:
        outputs = finish_in_place(scores, problem.head.output, cutoffs)
        errors = row_errors(outputs, outcomes, problem.head, problem.options.loss)[..., None]
        decisions = finish_scores(scores, "decision", 0.5).double() if decision_gap else None
        found: Terms = {}
        for index, part in enumerate(problem.parts):
            cells = part.marginal_cells
            found[f"error {index}"] = cells, errors
            if not has_own_rates(part):
                found[f"rate {index}"] = cells, outputs
            elif not problem.is_summable:
                found |= _statistic(f"rate {index}", part, cells, outputs, outcomes)
            if decisions is not None:
                found |= _statistic(f"decisions {index}", part, part.cells, decisions, outcomes)
        return found

    from_grams = problem.is_summable and all(held.grams is not None for held in problem.moments.parts)
    sums = {} if from_grams and not decision_gap else _sum_over_rows(problem, points, terms)
    figures, gaps = {}, []
    for index, part in enumerate(problem.parts):
        cells, rate, error, decided = part.marginal_cells, f"rate {index}", f"error {index}", f"decisions {index}"
        if problem.is_summable:
            sums[rate] = problem.summed_statistic(index, coefficients, cells)
        if from_grams:
            grams = problem.moments.parts[index].grams
            assert grams is not None
            sums[error] = squared_errors(grams, coefficients)[..., None]
        figures[rate] = _quotient(sums[rate], sums.get(f"{rate} denominator", cells.mass))
        figures[error] = _quotient(sums[error], cells.mass)
        if decision_gap:
            gaps.append(to_array(problem.compare_sums(part, sums[decided], sums.get(f"{decided} denominator")).gap()))
    return figures | ({"decision_gap": np.max(gaps, 0)} if gaps else {})


def _conditional_figures(problem: Problem, points: Points) -> dict[str, Array]:
    conditional = [index for index, part in enumerate(problem.parts) if part.is_conditional]
    parts = [problem.parts[index] for index in conditional]
    outputs = None if problem.inputs is None else problem.outputs(points.weights, points["cutoff"])[0]
    if problem.is_summable or outputs is None:
        every = problem.evaluate_sums(points.weights).comparisons
        comparisons = [every[index] for index in conditional]
    else:
        comparisons = [part.compare(outputs) for part in parts]
    figures = {"worst_stratum": np.max([to_array(comparison.worst_stratum()) for comparison in comparisons], 0)}
    if outputs is None:
        return figures
    floors = [to_array(p.notion.noise_floor(p, outputs)) for p in parts if isinstance(p.notion, Parity)]
    return figures | ({"noise_floor": np.max(floors, 0)} if floors else {})


def _decision_gap(problem: Problem, points: Points) -> dict[str, Array]:
    decisions = finish_scores(problem.scores(points.weights), "decision", 0.5).double()
    return {"decision_gap": np.max([to_array(part.compare(decisions).gap()) for part in problem.parts], 0)}


def with_details(problem: Problem, points: Points, *, decision_gap: bool = True) -> Points:
    """`points` with `rate[...]` and `error[...]` for each cell, and the conditional and decision figures."""

    def in_batches(figures: Callable[[Problem, Points], dict[str, Array]], on_rows: bool) -> dict[str, Array]:
        every = np.arange(len(points))
        return problem.in_batches(
            lambda batch: figures(problem, points.take(every[batch])), len(every), on_rows=on_rows
        )

    has_rows = problem.inputs is not None
    decision_gap &= has_rows and problem.head.task != "regression" and problem.head.output != "decision"
    # Distances between distributions do not add up over rows, so they need all of a head's decisions at once.
    additive = problem.adds_over_rows
    found = in_batches(partial(_group_figures, decision_gap=decision_gap and additive), on_rows=False)
    if any(part.is_conditional for part in problem.parts):
        found |= in_batches(_conditional_figures, on_rows=has_rows)
    if decision_gap:
        found["decision_gap"] = (found if additive else in_batches(_decision_gap, on_rows=True)).pop("decision_gap")
    cells = list_cells(problem)
    rates = {f"rate[{c.name}]": found[f"rate {c.part}"][:, c.label, 0, c.group, c.column] for c in cells}
    errors = {f"error[{c.name}]": found[f"error {c.part}"][:, c.label, 0, c.group, 0] for c in cells}
    overall = {name: values for name, values in found.items() if values.ndim == 1}
    return Points(points.weights, points.columns | overall | rates | errors)


def facts_of(problem: Problem) -> dict[str, Any]:
    """What holds for every head on these rows, as plain data."""
    sample, notes = problem.sample, []
    counts = [part.row_counts().tolist() for part in problem.parts]
    masses = [part.marginal_cells.mass[:, 0, :, 0].tolist() for part in problem.parts]
    included = [part.scope.included.tolist() for part in problem.parts]
    for part in problem.parts:
        if (share := part.grouped_share()) < 1 - 1e-12:
            notes.append(f"{part.name} covers the {share:.1%} of rows that have a group.")
        if part.is_conditional and (left_out := float(part.scope.left_out)) > 5e-4:
            notes.append(f"{part.name} leaves out {left_out:.1%} of rows, in strata with no two groups to compare.")
    means = problem.feature_means[[*range(len(problem.members.backbones)), -1], 0] + problem.members.origin
    signed = problem.head.task == "regression" and any(part.notion.is_prediction for part in problem.parts)
    return {
        "rows": sample.size,
        "constant_error": problem.constant_error,
        # Enough to recognise the calibration sample in any order, and too little to recover a row.
        "signature": means.tolist(),
        "can_be_negative": signed and sample.lowest_target < 0,
        "notes": notes,
        "cells": [
            {
                "group": cell.name,
                "owner": f"{cell.part} {cell.group}",
                "rows": counts[cell.part][cell.label][cell.group],
                "weight": masses[cell.part][cell.label][cell.group],
                "in_goal": included[cell.part][cell.label][cell.group],
                "favorable": _favorable_sign(problem, cell),
            }
            for cell in list_cells(problem)
        ],
    }


def _favorable_sign(problem: Problem, cell: Cell) -> int | None:
    """1 if a higher rate is good for the group, -1 if bad, 0 if the rate is not an outcome, `None` if unknown."""
    part, favorable = problem.parts[cell.part], problem.options.favorable_label
    if has_own_rates(part) and not part.notion.is_prediction:
        return 0
    if favorable is None:
        return None
    return int(cell.column == favorable) if problem.members.width > 1 else 2 * favorable - 1
