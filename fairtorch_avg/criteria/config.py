"""Criteria as plain dictionaries, for checkpoints and reports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from .conditioning import Buckets, Discrete, Kernel
from .criterion import Criterion


def to_config(value: Any) -> Any:
    if is_dataclass(value):
        options = {field.name: to_config(getattr(value, field.name)) for field in fields(value)}
        return {"type": type(value).__name__, **options}
    if isinstance(value, tuple | list):
        return [to_config(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def from_config(config: Any) -> Any:
    """Rebuild a criterion. Only classes that are already defined are looked up; nothing is imported."""
    if isinstance(config, list):
        return tuple(map(from_config, config))
    if not isinstance(config, dict):
        return config
    known = {kind.__name__: kind for kind in (Discrete, Buckets, Kernel, *_subclasses(Criterion))}
    if config["type"] not in known:
        raise ValueError(f"The criterion {config['type']!r} is not defined here. Import its class before loading.")
    return known[config["type"]](**{key: from_config(value) for key, value in config.items() if key != "type"})


def describe(criterion: Criterion) -> str:
    """Such as `DemographicParity + 0.5 * EqualizedOdds`."""
    return " + ".join(
        ("" if factor == 1 else f"{factor:g} * ")
        + type(notion).__name__
        + ("" if notion.given is None else " given covariates")
        for factor, notion in criterion.terms
    )


def _subclasses(kind: type) -> Iterator[type]:
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield child
        yield from _subclasses(child)
