"""The notions that equalise a mean."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from ..inputs import Task, require_number
from .base import Parity, Statistic
from .conditioning import Buckets, Conditioning, Kernel
from .contrast import power

CLASSIFICATION = ("binary", "multiclass")


@dataclass(frozen=True, kw_only=True)
class PredictionParity(Parity):
    """Equal mean predictions. The penalty is the difference raised to the power `a`."""

    a: float = 2

    is_prediction: ClassVar[bool] = True
    constant_is_fair: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("a", self.a, 0, math.inf)

    @property
    def exponent(self) -> float:
        return self.a

    def statistic(self, preds: Tensor, target: Tensor) -> Statistic:
        return preds


class DemographicParity(PredictionParity):
    """Groups get the same mean prediction.

    >>> preds = torch.tensor([1.0, 1.0, 1.0, 0.0])
    >>> DemographicParity(unbiased=False)(preds, None, ["a", "a", "b", "b"])
    tensor(0.2500)
    """


@dataclass(frozen=True, kw_only=True)
class EqualizedOdds(PredictionParity):
    """Groups get the same mean prediction at each value of the target.

    `target_strata` says how a regression target is held fixed.
    """

    target_strata: Conditioning = field(default_factory=Kernel)

    conditions_on_target: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.target_strata, Conditioning):
            raise TypeError(
                f"`target_strata` must be Kernel(), Buckets(...) or Discrete(); got {self.target_strata!r}."
            )

    @property
    def target_conditioning(self) -> Conditioning | None:
        return self.target_strata if self.task == "regression" else None


@dataclass(frozen=True, kw_only=True)
class EqualOpportunity(PredictionParity):
    """Equalized odds among the rows whose target is `label`: the fit's `favorable_label` if given, else 1."""

    label: int | None = None

    tasks: ClassVar[tuple[str, ...]] = CLASSIFICATION
    conditions_on_target: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label is not None and not (isinstance(self.label, numbers.Integral) and self.label >= 0):
            raise ValueError(f"`label` must be a class, numbered from 0; got {self.label!r}.")

    @property
    def labels(self) -> tuple[int, ...]:
        return (1 if self.label is None else int(self.label),)

    def for_head(self, task: Task, output: str | None = None, favorable_label: int | None = None) -> Self:
        label = favorable_label if self.label is None else self.label
        if label is None and task == "multiclass":
            raise ValueError("EqualOpportunity needs `label`, the good outcome, for a multiclass task. Pass it.")
        if label is None and output is not None:
            label = 1  # fixed now, or a `favorable_label` given to a later audit would change what was fitted
        return replace(super().for_head(task, output, favorable_label), label=label)


class FalsePositiveParity(PredictionParity):
    """Groups get the same mean prediction among the rows whose target is 0."""

    tasks = ("binary",)
    conditions_on_target = True

    @property
    def labels(self) -> tuple[int, ...]:
        return (0,)


@dataclass(frozen=True, kw_only=True)
class DisparateMistreatment(Parity):
    """Groups have the same mean of `|preds - target| ** a`. The penalty is the difference to the power `b`.

    For a multiclass task the statistic is half the sum over classes, so for decisions it is the error rate.
    """

    a: float = 2
    b: float = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("a", self.a, 0, math.inf)
        require_number("b", self.b, 0, math.inf)

    @property
    def exponent(self) -> float:
        return self.b

    def statistic(self, preds: Tensor, target: Tensor) -> Statistic:
        errors = power(preds - target, self.a)
        return errors if errors.shape[-1] == 1 else errors.sum(-1, keepdim=True) / 2


class PredictiveParity(Parity):
    """Groups have the same precision, and so the same false-discovery rate. Probabilities count as shares."""

    tasks = CLASSIFICATION

    def statistic(self, preds: Tensor, target: Tensor) -> Statistic:
        return preds * target, preds


class FalseOmissionParity(Parity):
    """Groups have the same share of positives among their negative predictions."""

    tasks = CLASSIFICATION

    def statistic(self, preds: Tensor, target: Tensor) -> Statistic:
        return (1 - preds) * target, 1 - preds


@dataclass(frozen=True, kw_only=True)
class Sufficiency(Parity):
    """A prediction means the same in every group: at each prediction, the mean of `target - preds` is equal.

    For decisions this is predictive parity and false-omission parity at once, class by class. For scores, rows
    are shared linearly between the nearest `knots`, and the gap is the mean over knots. A binary head that does
    not decide supplies 0, 0.2, ..., 1; a regression needs them stated.
    """

    knots: Sequence[float] | None = None

    has_ratio: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.knots is not None:
            if len(self.knots) < 2 or self.task == "multiclass":
                raise ValueError("`knots` takes two or more values, for a binary or regression task.")
            object.__setattr__(self, "knots", Buckets(self.knots).bins)
        elif self.task == "regression":
            raise ValueError("Sufficiency needs `knots` for a regression: the predictions at which to compare.")

    @property
    def needs_task(self) -> bool:
        return True

    @property
    def pools_columns(self) -> bool:
        return self.knots is not None

    def for_head(self, task: Task, output: str | None = None, favorable_label: int | None = None) -> Self:
        bound = super().for_head(task, output, favorable_label)
        if self.knots is None and task == "binary" and output in ("score", "probability"):
            return replace(bound, knots=(0.0, 0.2, 0.4, 0.6, 0.8, 1.0))
        return bound

    def statistic(self, preds: Tensor, target: Tensor) -> Statistic:
        knots = torch.tensor(self.knots or (0.0, 1.0), dtype=preds.dtype).to(preds.device, non_blocking=True)
        passed = ((preds[..., None] - knots[:-1]) / knots.diff()).clamp(0, 1)
        ends = torch.ones_like(passed[..., :1])
        shares = -torch.cat([ends, passed, 0 * ends], -1).diff()
        return (shares * (target - preds)[..., None]).flatten(-2), shares.flatten(-2)
