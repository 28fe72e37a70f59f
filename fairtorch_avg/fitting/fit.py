"""Fit a front from predictions in hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..criteria import Criterion
from ..head import FairAveragingHead
from ..head_state import Columns, Layout
from ..inputs import require_aligned
from ..members import Members
from ..options import split_options
from ..predictions import column_names, raw_outputs, read_corrector
from .front import ParetoFront
from .recipe import Data, Recipe, bind_criterion


def layout_of(head: FairAveragingHead, corrector_widths: Sequence[int]) -> Layout:
    """The layout of a head that runs its own models, before any rows are seen."""
    models = head.models
    assert models is not None
    correctors = [
        f"{name}[{column}]" if width > 1 else name
        for name, width in zip(models.correctors, corrector_widths, strict=True)
        for column in range(width)
    ]
    members = Members(tuple(models.backbones), head.options.width, head.options.constants, tuple(correctors))
    return Layout(head.options, members, models.logits, named=models.named, fingerprints=models.fingerprints())


def fit_front(
    preds: Any,
    target: Any,
    groups: Any,
    criterion: Criterion,
    *,
    covariates: Any = None,
    sample_weight: Any = None,
    correctors: Any = None,
    **options: Any,
) -> ParetoFront:
    """Minimise `unfairness + lam * error` over weights that sum to one, along the whole trade-off.

    Args:
        preds: `(n, backbones)` or `(n, backbones, classes)`; a DataFrame or dict names the backbones.
        target: The true outcomes.
        groups: Any labels; several columns if the criterion has a `grouping`.
        criterion: Such as `DemographicParity()`.
        covariates: The columns that the criterion is `given`.
        sample_weight: Whole numbers count as repeated rows.
        correctors: `(n, J)` probabilities of each row's group, to be passed again to the head.
        **options: Those of `FairAveragingHead` (`task` is required), and the fit options `lambdas`, `solver`,
            `discretize`, `sigma`, `loss`, `shrinkage`, `min_group_size`, `small_groups`, `missing_groups` and
            `favorable_label`.

    >>> from fairtorch_avg import DemographicParity
    >>> groups = torch.arange(200) % 2
    >>> target = torch.linspace(0, 4, 200) + groups
    >>> front = fit_front(target[:, None], target, groups, DemographicParity(), task="regression", group_aware=True)
    >>> fair = front.select(max_gap=0.1)(target[:, None], groups)
    >>> round(float(fair[1::2].mean() - fair[::2].mean()), 3)
    0.1
    """
    head, fit = split_options(options)
    if fit.solver == "gradient" or not fit.keep_rows:
        raise ValueError('solver="gradient" and keep_rows=False belong to `FairAveragingModule`. Leave them out here.')
    criterion = bind_criterion(criterion, head, fit)
    names = column_names(preds)
    raw = raw_outputs(preds) if names is None else names
    count = len(raw) if not isinstance(raw, Tensor) else raw.shape[1] if raw.ndim > 1 else 0
    width = 0 if correctors is None else read_corrector(correctors).shape[1]
    members = Members(
        names or tuple(f"backbone {index}" for index in range(count)),
        head.width,
        head.constants,
        tuple(f"corrector[{column}]" for column in range(width)),
    )
    known = Columns(correctors=column_names(correctors) or ())
    layout = Layout(head, members, (head.from_logits,) * count, named=names is not None, columns=known)
    columns = {"target": target, "groups": groups, "covariates": covariates, "sample_weight": sample_weight}
    require_aligned(preds=preds, correctors=correctors, **columns)  # `raw` has lost its index
    with torch.inference_mode(False):
        data = Data.read(layout, raw if names is None else preds, correctors, **columns)
        return ParetoFront.solve(*Recipe(layout, fit, criterion).calibrate(data))
