"""Score every point of a front by the user's own metrics."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inputs import MISSING
from ..sample import ALL, Rows
from ..solvers.points import Array, Points
from ..solvers.problem import Problem

Metrics = Mapping[str, Any] | Sequence[Any]


def metric_columns(problem: Problem, points: Points, metrics: Metrics) -> dict[str, Array]:
    """Each metric is a `torchmetrics.Metric` or a function of `preds`, `target` and, if it takes them, `groups`."""
    if hasattr(metrics, "items"):
        named = dict(metrics.items())
    else:
        named = {getattr(metric, "__name__", type(metric).__name__): metric for metric in metrics}
        if len(named) < len(metrics):
            raise ValueError("Two of the `metrics` have the same name. Pass them as a dict by name.")
    columns = {name: np.empty(len(points)) for name in named}
    for index in range(len(points)):
        point = points.take(index)
        outputs = problem.outputs(point.weights, point["cutoff"])[0][0].squeeze(-1)
        for name, metric in named.items():
            columns[name][index] = float(_score(problem, metric, outputs))
    return columns


def _group_codes(problem: Problem) -> tuple[Rows, Tensor]:
    """The rows that have a group, and their codes: a column for each attribute of the first term, if several."""
    count = len(problem.sample.attributes(problem.criterion.terms[0][1].grouping))
    codes = torch.cat([part.attribute.codes for part in problem.parts[:count]], 1)
    known = (codes != MISSING).all(1)
    if codes.shape[1] > count or (count > 1 and not known.all()):
        raise ValueError(
            "`metrics` that take groups need each row in one group at most, and in one of every column if there are "
            "several. Use `front.evaluate`."
        )
    rows = ALL if known.all() else known.nonzero()[:, 0]
    return rows, codes[rows].squeeze(1)


def _score(problem: Problem, metric: Any, outputs: Tensor) -> Any:
    sample, stateful = problem.sample, hasattr(metric, "update")
    if stateful:
        metric = metric.clone().to(outputs.device)
        metric.reset()
        # Every process holds all of a front's rows, and may be here alone.
        metric.sync_on_compute = metric._to_sync = False
    call = metric.update if stateful else metric
    accepted = inspect.signature(call).parameters
    rows: Rows = ALL
    extras: dict[str, Any] = {}
    if "groups" in accepted:
        rows, extras["groups"] = _group_codes(problem)
    if sample.weight is not None:
        if "sample_weight" not in accepted:
            raise ValueError(f"The front has sample weights, but the metric {metric!r} takes no `sample_weight`.")
        extras["sample_weight"] = sample.weight[rows]
    if "covariates" in accepted and sample.covariates and getattr(metric, "needs_covariates", not stateful):
        picked = rows if isinstance(rows, slice) else rows.cpu().numpy()
        extras["covariates"] = {name: column[picked] for name, column in sample.covariates.items()}
    outputs, target = outputs[rows], sample.require_target()[rows]
    target = target if problem.head.task == "regression" else target.long()
    if next(iter(accepted), None) == "y_true":  # scikit-learn's order, and its form of multiclass decisions
        labels = outputs.argmax(1) if outputs.ndim > 1 and problem.head.output == "decision" else outputs
        arrays = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in extras.items()}
        return call(target.cpu().numpy(), labels.cpu().numpy(), **arrays)
    if problem.head.task == "binary" and (hasattr(metric, "threshold") or "threshold" in accepted):
        # One score outside [0, 1] would make torchmetrics read all as logits. Clipping changes no decision.
        outputs = outputs.clamp(0, 1)
    value = call(outputs, target, **extras)
    return metric.compute() if stateful else value
