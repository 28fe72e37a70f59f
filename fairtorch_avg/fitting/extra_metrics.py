"""Score every point of a front by the user's own metrics."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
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
        attribute = problem.parts[0].attribute
        if attribute.codes.shape[1] > 1:
            raise ValueError("`metrics` that take groups need each row in one group at most. Use `front.evaluate`.")
        rows = ALL if attribute.complete else (attribute.codes[:, 0] != MISSING).nonzero()[:, 0]
        extras["groups"] = attribute.codes[rows, 0]
    if sample.weight is not None:
        if "sample_weight" not in accepted:
            raise ValueError(f"The front has sample weights, but the metric {metric!r} takes no `sample_weight`.")
        extras["sample_weight"] = sample.weight[rows]
    if "covariates" in accepted and sample.covariates and getattr(metric, "needs_covariates", not stateful):
        picked = rows if isinstance(rows, slice) else rows.cpu().numpy()
        extras["covariates"] = {name: column[picked] for name, column in sample.covariates.items()}
    target = sample.require_target()[rows]
    value = call(outputs[rows], target if problem.head.task == "regression" else target.long(), **extras)
    return metric.compute() if stateful else value
