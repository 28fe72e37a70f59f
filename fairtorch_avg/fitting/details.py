"""The figures behind a gap: each group's rate and error, and how far a conditional gap can be trusted."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..criteria import Parity
from ..criteria.part import Part
from ..members import finish_scores
from ..solvers.moments import chunks, squared_errors
from ..solvers.points import Array, Points, to_array
from ..solvers.problem import Problem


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


def _score_errors(problem: Problem, index: int, coefficients: Tensor) -> Tensor:
    """The summed squared errors of linear scores in a part's marginal cells, without holding any for all rows."""
    if problem.inputs is None:
        grams = problem.moments.parts[index].grams
        assert grams is not None
        return squared_errors(grams, coefficients)[..., None]

    def summed(rows: slice) -> Tensor:
        residuals = problem.features(rows).scores(coefficients) - problem.sample.outcomes(rows)
        return problem.parts[index].marginal_cells.sums(residuals.square_().sum(-1, keepdim=True), rows)

    return torch.stack([summed(rows) for rows in chunks(problem.sample.size, problem.loading.shape[1])]).sum(0)


def _group_figures(problem: Problem, points: Points) -> dict[str, Array]:
    """Per part, `(heads, labels, 1, groups, K)` rates and errors."""
    coefficients, figures = problem.coefficients(points.weights), {}
    if not problem.is_summable:
        outputs = problem.outputs(points.weights, points["cutoff"])[0]
        errors = problem.row_errors(outputs)[..., None]
    for index, part in enumerate(problem.parts):
        cells, denominator = part.marginal_cells, None
        if problem.is_summable:
            rates = problem.summed_statistic(index, coefficients, cells)
        elif has_own_rates(part):
            assert isinstance(part.notion, Parity)
            numerator, denominator = part.notion.row_terms(part, outputs)
            rates = cells.sums(numerator)
        else:
            rates = cells.sums(outputs)
        summed_errors = _score_errors(problem, index, coefficients) if problem.is_summable else cells.sums(errors)
        figures[f"rate {index}"] = _quotient(rates, cells.mass if denominator is None else cells.sums(denominator))
        figures[f"error {index}"] = _quotient(summed_errors, cells.mass)
    return figures


def _conditional_figures(problem: Problem, points: Points) -> dict[str, Array]:
    conditional = [index for index, part in enumerate(problem.parts) if part.is_conditional]
    if not conditional:
        return {}
    if problem.inputs is None:
        comparisons = problem.evaluate_sums(points.weights).comparisons
        return {"worst_stratum": np.max([to_array(comparisons[index].worst_stratum()) for index in conditional], 0)}
    outputs = problem.outputs(points.weights, points["cutoff"])[0]
    parts = [problem.parts[index] for index in conditional]
    figures = {"worst_stratum": np.max([to_array(part.compare(outputs).worst_stratum()) for part in parts], 0)}
    floors = [[float(p.notion.noise_floor(p, head)) for head in outputs] for p in parts if isinstance(p.notion, Parity)]
    return figures | ({"noise_floor": np.max(floors, 0)} if floors else {})


def _decision_gap(problem: Problem, points: Points) -> dict[str, Array]:
    if problem.head.task == "regression" or problem.head.output == "decision" or problem.inputs is None:
        return {}
    decisions = finish_scores(problem.scores(points.weights), "decision", 0.5).double()
    return {"decision_gap": np.max([to_array(part.compare(decisions).gap()) for part in problem.parts], 0)}


def with_details(problem: Problem, points: Points, *, decision_gap: bool = True) -> Points:
    """`points` with `rate[...]` and `error[...]` for each cell, and the conditional and decision figures."""

    def columns(batch: slice) -> dict[str, Array]:
        chosen = points.take(np.arange(len(points))[batch])
        found = _group_figures(problem, chosen) | _conditional_figures(problem, chosen)
        return found | (_decision_gap(problem, chosen) if decision_gap else {})

    conditional = any(part.is_conditional for part in problem.parts)
    found = problem.in_batches(
        columns, len(points), on_rows=problem.inputs is not None and (decision_gap or conditional)
    )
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
