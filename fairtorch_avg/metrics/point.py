"""Conditioning at one value of the covariates, as a weight on each row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..criteria import Buckets, Discrete, Kernel, Notion
from ..criteria.conditioning import MAX_STRATA, Conditioning, read_continuous
from ..inputs import Label, encode_labels
from ..sample import Sample


def closeness(notion: Notion, sample: Sample, point: tuple[Label, ...]) -> Tensor:
    """1 for a row at the point, 0 for a row in another stratum, and the kernel's height in between."""
    columns = notion.covariate_columns(sample)
    if len(point) != len(columns):
        raise ValueError(f"`at` has {len(point)} value(s) but `covariates` has {len(columns)}. Give one per column.")
    dimensions = sum(isinstance(conditioning, Kernel) for conditioning, _, _ in columns)
    factors = [_along(*column, value, sample, dimensions) for column, value in zip(columns, point, strict=True)]
    return torch.stack(factors).prod(0)


def _along(conditioning: Conditioning, column: Any, name: str, value: Any, sample: Sample, dimensions: int) -> Tensor:
    if isinstance(conditioning, Discrete):
        codes, labels = encode_labels(column, name, limit=MAX_STRATA)
        return (codes.to(sample.device) == (labels.index(value) if value in labels else len(labels))).double()
    if isinstance(value, str | tuple):
        raise ValueError(f"`at` must be a number for `{name}`, which is continuous; got {value!r}.")
    values = read_continuous(column, name, sample)
    if isinstance(conditioning, Buckets):
        edges = conditioning.edges(values, sample.weight)
        return (torch.bucketize(values, edges) == (edges < value).sum()).double()
    bandwidth = conditioning.lay_out(column, name, sample, dimensions).bandwidth
    return ((values - value) / bandwidth).square().mul(-0.5).exp()
