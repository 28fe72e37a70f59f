"""The options of a head, of a fit and of a goal, each checked once, when it is built."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np

from .criteria.contrast import Bound
from .inputs import TASKS, Task, as_tensor, require_choice, require_number

Output = Literal["decision", "probability", "score"]
GOALS = ("max_gap", "min_ratio", "max_error", "lam", "fairness_weight")


def _make_plain(options: Any) -> None:
    # Checkpoints and head files cannot hold NumPy scalars.
    for field in fields(options):
        if isinstance(value := getattr(options, field.name), np.generic):
            object.__setattr__(options, field.name, value.item())


@dataclass(frozen=True, kw_only=True)
class HeadOptions:
    """See `FairAveragingHead`."""

    task: Task
    output: Output | None = None
    num_classes: int | None = None
    threshold: float = 0.5
    positive_rate: float | None = None
    from_logits: bool = False
    constants: bool = True
    group_aware: bool = False
    nonnegative: bool = False

    def __post_init__(self) -> None:
        _make_plain(self)
        require_choice("task", self.task, TASKS)
        for flag in ("from_logits", "constants", "group_aware", "nonnegative"):
            require_choice(flag, getattr(self, flag), (False, True))
        if self.task == "regression":
            if self.output not in (None, "score") or self.from_logits or self.num_classes is not None:
                raise ValueError(
                    "A regression head returns scores. Leave out `output`, `from_logits` and `num_classes`."
                )
            object.__setattr__(self, "output", "score")
        elif self.output is None:
            raise ValueError(
                "`output` is required for a classifier, since fair scores do not give fair decisions. "
                'Pass what you will deploy: "decision", "probability" or "score".'
            )
        require_choice("output", self.output, ("decision", "probability", "score"))
        if self.task == "multiclass" and (not isinstance(self.num_classes, int) or self.num_classes < 2):
            raise ValueError(f'`num_classes` must be 2 or more for task="multiclass"; got {self.num_classes!r}.')
        if self.task == "binary":
            require_choice("num_classes", self.num_classes, (None, 2))
        require_number("threshold", self.threshold, 0, 1)
        if self.positive_rate is not None:
            require_number("positive_rate", self.positive_rate, 0, 1)
            if self.threshold != 0.5:
                raise ValueError("`threshold` and `positive_rate` both set the cut-off. Pass one of them.")
        if (self.threshold != 0.5 or self.positive_rate is not None) and (self.task, self.output) != (
            "binary",
            "decision",
        ):
            raise ValueError(
                '`threshold` and `positive_rate` need task="binary" and output="decision". Leave them out.'
            )

    @property
    def width(self) -> int:
        """The length of one row's score."""
        return self.num_classes or 1 if self.task == "multiclass" else 1


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """See `fit_front`."""

    lambdas: Sequence[float] | None = None
    solver: Literal["auto", "smoothed", "gradient"] = "auto"
    discretize: Literal["fairness", "error", "both"] | None = None
    sigma: float | None = None
    loss: Literal["squared", "absolute", "log"] = "squared"
    shrinkage: float | Literal["auto"] | None = "auto"
    min_group_size: int = 30
    small_groups: Literal["error", "report"] = "error"
    missing_groups: Literal["error", "ignore"] = "error"
    favorable_label: int | None = None
    keep_rows: bool = True

    def __post_init__(self) -> None:
        _make_plain(self)
        require_choice("solver", self.solver, ("auto", "smoothed", "gradient"))
        require_choice("discretize", self.discretize, (None, "fairness", "error", "both"))
        require_choice("loss", self.loss, ("squared", "absolute", "log"))
        require_choice("small_groups", self.small_groups, ("error", "report"))
        require_choice("missing_groups", self.missing_groups, ("error", "ignore"))
        require_number("min_group_size", self.min_group_size, 0, math.inf, closed=True)
        if self.shrinkage not in ("auto", None, 0):
            require_number("shrinkage", self.shrinkage, 0, math.inf)
        if self.sigma is not None:
            require_number("sigma", self.sigma, 0, math.inf)
        if self.solver != "smoothed" and (self.discretize is not None or self.sigma is not None):
            raise ValueError('`discretize` and `sigma` belong to solver="smoothed". Pass that, or leave them out.')
        if self.lambdas is not None:
            values = as_tensor(self.lambdas, "lambdas").double()
            if values.ndim != 1 or not len(values) or not (values >= 0).all():
                raise ValueError(f"`lambdas` must be a non-empty list of numbers >= 0; got {self.lambdas!r}.")
            object.__setattr__(self, "lambdas", tuple(values.tolist()))

    def require_suits(self, head: HeadOptions) -> None:
        """Refuse, by name, options that make no sense for this head."""
        decides = head.output == "decision"
        if self.favorable_label is not None:
            if head.task == "regression":
                raise ValueError("`favorable_label` names a class, and a regression has none. Leave it out.")
            require_choice("favorable_label", self.favorable_label, range(max(head.width, 2)))
            object.__setattr__(self, "favorable_label", int(self.favorable_label))
        if self.solver == "smoothed" and (head.task != "binary" or not decides or head.positive_rate is not None):
            raise ValueError('solver="smoothed" is for binary decisions with a fixed `threshold`. Use solver="auto".')
        if self.solver == "gradient" and (decides or self.lambdas is not None):
            raise ValueError(
                'solver="gradient" fits scores or probabilities for one `lam`. '
                'For decisions or several `lambdas`, use solver="auto" or "smoothed".'
            )
        if decides and self.solver == "auto" and self.lambdas is not None:
            raise ValueError(NO_LAMBDA.format("lambdas"))
        if decides and self.loss != "squared":
            raise ValueError(
                f"loss={self.loss!r} does not apply to decisions, whose error counts mistakes. Leave it out."
            )
        if self.loss == "log" and head.output != "probability":
            raise ValueError('loss="log" needs output="probability": other outputs can leave [0, 1].')
        if not self.keep_rows and (head.output, self.loss, self.solver) != ("score", "squared", "auto"):
            raise ValueError(
                '`keep_rows=False` streams sums, which serve only output="score", loss="squared" and solver="auto". '
                "Keep the rows for anything else."
            )


NO_LAMBDA = (
    "`{}` does not apply to a front of decisions, which has no lambda. "
    'Choose by `max_gap`, `min_ratio`, `max_error` or `fairness_weight`, or use solver="smoothed".'
)


@dataclass(frozen=True)
class Goal:
    """Which point of a front is wanted. `kind` is one of `GOALS`."""

    kind: str
    value: float
    allow_trivial: bool = False

    def __post_init__(self) -> None:
        _make_plain(self)
        top = 1 if self.kind in ("min_ratio", "fairness_weight") else math.inf
        require_number(self.kind, self.value, 0, top, closed=True)

    @classmethod
    def read(cls, arguments: Mapping[str, float | None], allow_trivial: bool = False) -> Goal | None:
        """The one goal among the keyword arguments, if any."""
        given = {kind: value for kind, value in arguments.items() if value is not None}
        if len(given) > 1:
            raise ValueError(f"Pass one goal; got {' and '.join(f'`{kind}`' for kind in given)}.")
        return cls(*given.popitem(), allow_trivial) if given else None

    @classmethod
    def required(cls, values: Sequence[float | None], allow_trivial: bool) -> Goal:
        """The goal of a call to `select`, from its arguments in the order of `GOALS`."""
        goal = cls.read(dict(zip(GOALS, values, strict=True)), allow_trivial)
        if goal is None:
            raise ValueError(f"`select` needs a goal: one of {', '.join(GOALS)}.")
        return goal

    @property
    def bound(self) -> Bound | None:
        return Bound(self.value, self.kind == "min_ratio") if self.kind in ("max_gap", "min_ratio") else None

    def __str__(self) -> str:
        return f"{self.kind}={self.value:g}"


def split_options(arguments: Mapping[str, Any]) -> tuple[HeadOptions, FitOptions]:
    """Keyword arguments as head options and fit options."""
    head_names, fit_names = ([field.name for field in fields(kind)] for kind in (HeadOptions, FitOptions))
    for name in arguments:
        if name not in head_names + fit_names:
            hint = (
                "A goal goes to `front.select`." if name in GOALS else f"Options: {', '.join(head_names + fit_names)}."
            )
            raise TypeError(f"Unknown option `{name}`. {hint}")
    return (
        HeadOptions(**{name: value for name, value in arguments.items() if name in head_names}),
        FitOptions(**{name: value for name, value in arguments.items() if name in fit_names}),
    )
