"""What an audit looks at: a head's outputs and a baseline's on given rows, under the terms of the fit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batching import require_length, take_rows
from ..criteria import Criterion
from ..criteria.config import from_config
from ..criteria.part import Part
from ..fitting.recipe import Data, Recipe, require_distinct_names
from ..groups import Attribute
from ..head import FairAveragingHead
from ..head_state import HeadState, json_safe
from ..inputs import as_tensor, list_labels, read_target, require_aligned, require_number
from ..member_inputs import check_member_inputs
from ..members import MemberInputs
from ..options import FitOptions
from ..predictions import require_usable
from ..sample import Sample, read_outputs
from ..solvers.problem import Problem
from .intervals import Trial


def read_rows(head: FairAveragingHead, inputs: Any, correctors: Any, batch_size: int, **columns: Any) -> Data:
    """The members' predictions. A head that has models runs each once per row, a batch at a time."""
    if head.models is None:
        return Data.read(head.state.layout, inputs, correctors, **columns)
    if correctors is not None:
        raise ValueError("This head runs its own models, so it takes no `correctors` values. Leave them out.")
    require_number("batch_size", batch_size, 1, math.inf, closed=True)
    require_aligned(inputs=inputs, **columns)
    if columns["target"] is None or not (size := len(columns["target"])):
        raise ValueError("`target` has no rows. Pass the true outcomes of the rows to audit.")
    require_length("inputs", inputs, size)
    preds, extras = [], []
    for start in range(0, size, int(batch_size)):
        values, found = head.predictions(take_rows(inputs, slice(start, start + int(batch_size))))
        preds.append(values.cpu())
        extras += [torch.cat([column.cpu() for column in found], 1)] if found else []
    return Data(torch.cat(preds), correctors=torch.cat(extras) if extras else None, **columns)


def fit_of(state: HeadState) -> dict[str, Any]:
    """What the head remembers of its fit, with `None` where its record has NaN. Empty if it had none."""
    return json_safe(state.record.get("fit", {}))


def _measuring(recipe: Recipe, criterion: Criterion) -> Recipe:
    # A criterion that it would be harmful to fit this head for can still be measured.
    if not isinstance(criterion, Criterion):
        raise TypeError(f"`criterion` must be a criterion such as `DemographicParity()`; got {criterion!r}.")
    head = recipe.layout.options
    return replace(recipe, criterion=criterion.for_head(head.task, head.output, recipe.options.favorable_label))


def recipe_of(state: HeadState, criterion: Criterion | None, given: Mapping[str, Any]) -> Recipe:
    """The fit's recipe, with the criterion and options that were given in place of its own."""
    fit = fit_of(state)
    if criterion is None and fit.get("criterion") is None:
        raise ValueError("This head does not record what it was fitted for. Pass `criterion`.")
    options = fit.get("options", {}) | {name: value for name, value in given.items() if value is not None}
    stored = {"layout": state.layout.to_dict(), "options": options, "coverage": fit.get("coverage", [])}
    recipe = Recipe.from_dict(stored | {"criterion": None})
    criterion = from_config(fit["criterion"]) if criterion is None else criterion
    recipe.options.require_suits(state.layout.options)
    return _measuring(recipe, criterion)


def _covered(part: Part, options: FitOptions) -> Part:
    require_distinct_names(part)
    counts, included = part.row_counts(), part.included
    if len(counts) > 2:
        included = included & (counts.sum(1, keepdim=True) > 0)  # a class that never occurs is no one's cell
    if options.small_groups == "report":
        included = included & (counts >= max(options.min_group_size, 1))
    return replace(part, included=included, favorable_label=options.favorable_label)


def _with_fitted_groups(attribute: Attribute, recipe: Recipe) -> Attribute:
    """If this is an attribute of the fit, its groups that have no rows here are listed too, so as to be missed."""
    fitted = (coverage.labels for coverage in recipe.coverage if set(attribute.labels) <= set(coverage.labels))
    return attribute.including(min(fitted, key=len, default=()))


def _attributes(recipe: Recipe, sample: Sample, own_criterion: bool) -> list[list[Attribute]]:
    if own_criterion and recipe.coverage:
        return recipe.attributes_as_fitted(sample)
    return [
        [_with_fitted_groups(attribute, recipe) for attribute in sample.attributes(notion.grouping)]
        for _, notion in recipe.criterion.terms
    ]


def problem_afresh(
    recipe: Recipe, sample: Sample, inputs: MemberInputs | None, attributes: list[list[Attribute]]
) -> Problem:
    """A problem whose coverage is decided on these rows. `attributes` has a list for each term."""
    if any(len(attribute.labels) < 2 for term in attributes for attribute in term):
        raise ValueError("`groups` has fewer than two groups, so there is nothing to compare. Pass rows of more.")
    parts = [_covered(part, recipe.options) for part in recipe.criterion.parts(sample, attributes)]
    return Problem(recipe.layout, recipe.options, recipe.criterion, sample, parts, inputs)


def _given_outputs(baseline: Any, problem: Problem) -> Tensor:
    head, size = problem.head, problem.sample.size
    values = as_tensor(baseline, "baseline")
    if values.shape[:1] != (size,):
        raise ValueError(f"`baseline` must be a backbone's name, or {size} outputs; got shape {tuple(values.shape)}.")
    try:
        if head.output == "decision":
            labels = read_target(values, head.task, max(head.width, 2)).to(problem.sample.device)
            return replace(problem.sample, target=labels).outcomes()
        outputs = require_usable(read_outputs(values, head.task), "preds", head.output == "probability")
    except ValueError as error:
        raise ValueError(f"`baseline` must hold what the head returns, a {head.output} per row.") from error
    if outputs.shape[1] != head.width:
        raise ValueError(f"`baseline` must have {head.width} values per row, as the head does; got {outputs.shape[1]}.")
    return outputs.to(problem.sample.device, torch.float64)


def _baseline(baseline: Any, state: HeadState, problem: Problem) -> tuple[str, Tensor]:
    names = problem.members.backbones
    if baseline is None:
        baseline = state.record.get("baseline") or names[int(problem.backbones["error"].argmin())]
    if not isinstance(baseline, str):
        return "the given baseline", _given_outputs(baseline, problem)
    if baseline not in names:
        raise ValueError(f"`baseline` is {baseline!r}, but the backbones are {list_labels(names)}. Name one of them.")
    weights = np.eye(len(names), len(problem.members.names))[None, names.index(baseline)]
    # Where ties keep a backbone from holding the `positive_rate`, it decides at its usual threshold.
    cutoff = problem.cutoffs(problem.scores(weights)).nan_to_num(problem.head.threshold)
    return baseline, problem.outputs(weights, cutoff)[0][0]


@dataclass(frozen=True)
class Subject:
    """`outputs` is `(2, n, width)`: the baseline's, then the head's."""

    state: HeadState
    recipe: Recipe
    problem: Problem
    baseline: str
    outputs: Tensor

    @classmethod
    def of(
        cls, state: HeadState, recipe: Recipe, data: Data, baseline: Any, own_criterion: bool, as_fitted: bool
    ) -> Subject:
        if own_criterion:
            data = data.matched(recipe.layout, "Pass those or, to audit other columns, a `criterion` and a goal.")
        if as_fitted:
            problem = recipe.on_fresh(data)
        else:
            inputs = check_member_inputs(recipe.layout, data.preds, data.correctors, data.groups)
            sample = recipe.sample(data)
            problem = problem_afresh(recipe, sample, inputs, _attributes(recipe, sample, own_criterion))
        name, before = _baseline(baseline, state, problem)
        after = problem.outputs(np.array([state.weights]), np.array([state.cutoff]))[0][0]
        return cls(state, recipe, problem, name, torch.stack([before, after]))

    def trial(self, criterion: Criterion | None = None) -> Trial:
        """The two under the audited criterion, or under a notion with the same grouping and no covariates."""
        problem = self.problem
        if criterion is not None:
            recipe = _measuring(self.recipe, criterion)
            count = len(problem.sample.attributes(recipe.criterion.terms[0][1].grouping))
            attributes = [[part.attribute for part in problem.parts[:count]]]
            problem = problem_afresh(recipe, replace(problem.sample, covariates={}), problem.inputs, attributes)
        return Trial(problem, 2, self.outputs.__getitem__)
