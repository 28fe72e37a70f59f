"""The paper's three metrics, each of which compares two groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fairtorch_avg.inputs import Label, Task, list_labels, plain_label
from fairtorch_avg.metrics.functional import disparate_impact, disparate_mistreatment_rate, mean_lp_fairness

METRICS: dict[str, Callable[..., Tensor]] = {
    "DI": disparate_impact,
    "MLF": mean_lp_fairness,
    "DMR": disparate_mistreatment_rate,
}


def read_pair(pair: Sequence[Any] | None) -> tuple[Label, ...] | None:
    if pair is not None and (isinstance(pair, str) or len(pair) != 2 or pair[0] == pair[1]):
        raise ValueError(f"`pair` must be the labels of two different groups; got {pair!r}.")
    return None if pair is None else tuple(map(plain_label, pair))


def describe_absent(pair: Sequence[Label] | None, labels: Sequence[Label]) -> str | None:
    absent = [label for label in pair or () if label not in labels]
    return f"`pair` names {list_labels(absent)}, but the groups are {list_labels(labels)}." if absent else None


def pair_metrics(task: Task, labels: Sequence[Label], pair: Sequence[Label] | None) -> dict[str, Callable[..., float]]:
    """Functions of rows whose groups are positions in `labels`. There are none unless two groups are singled out."""
    pair = labels if pair is None else pair
    if len(pair) != 2 or describe_absent(pair, labels):
        return {}
    first, second = map(labels.index, pair)

    def on_pair(metric: Callable[..., Tensor]) -> Callable[..., float]:
        def score(preds: Tensor, target: Tensor, groups: Tensor, sample_weight: Tensor | None = None) -> float:
            if metric is disparate_impact and task != "regression" and preds.min() < 0:
                return math.nan  # absolute values would make scores of -2 and 2 look fair
            rows = (groups == first) | (groups == second)
            weight = None if sample_weight is None else sample_weight[rows]
            sides = (groups[rows] == second).long()
            return float(metric(preds[rows], target[rows], sides, None, weight, task=task, num_groups=2))

        return score

    # DI compares one number per row, which class probabilities are not.
    return {name: on_pair(metric) for name, metric in METRICS.items() if (name, task) != ("DI", "multiclass")}
