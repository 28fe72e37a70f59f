"""What a module is asked to do, checked when it is built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ..criteria import Criterion
from ..criteria.config import from_config, to_config
from ..fitting.front import ParetoFront
from ..fitting.recipe import Recipe, bind_criterion, require_goal_suits
from ..head import FairAveragingHead
from ..inputs import require_number
from ..options import NO_LAMBDA, FitOptions, Goal, HeadOptions
from ..solvers.problem import Problem
from .gradient import GradientOptions, GradientRoute
from .rows import RowStore
from .sums import SumStore, require_streamable


def _names(options: Any) -> list[str]:
    return [field.name for field in fields(options)]


@dataclass(frozen=True)
class Plan:
    criterion: Criterion
    options: FitOptions
    gradient: GradientOptions | None
    confidence: float | None
    goal: Goal | None = None

    @classmethod
    def read(
        cls,
        head: FairAveragingHead,
        criterion: Criterion,
        goal: Goal | None,
        confidence: float | None,
        arguments: Mapping[str, Any],
    ) -> Plan:
        if not isinstance(head, FairAveragingHead):
            raise TypeError(f"`head` must be a `FairAveragingHead(backbones, task=...)`; got {type(head).__name__}.")
        if head.models is None:
            raise ValueError("`head` has no backbones to run. Build it with them, or use `fit_front` on predictions.")
        known = _names(FitOptions) + _names(GradientOptions)
        for name in arguments.keys() - known:
            hint = "Pass it to the head." if name in _names(HeadOptions) else f"Options: {', '.join(known)}."
            raise TypeError(f"Unknown option `{name}`. {hint}")
        fit, descent = (
            {name: arguments[name] for name in _names(kind) if name in arguments}
            for kind in (FitOptions, GradientOptions)
        )
        options = FitOptions(**fit)
        if descent and options.solver != "gradient":
            raise ValueError(f'`{next(iter(descent))}` belongs to solver="gradient". Pass that, or leave it out.')
        criterion = bind_criterion(criterion, head.options, options)
        if not options.keep_rows:
            require_streamable(criterion)
        if confidence is not None:
            require_number("confidence", confidence, 0, 1)
            confidence = float(confidence)
        gradient = GradientOptions(**descent) if options.solver == "gradient" else None
        return cls(criterion, options, gradient, confidence).aiming_at(goal, head.options)

    def aiming_at(self, goal: Goal | None, head: HeadOptions) -> Plan:
        if self.gradient is not None and (goal is None or goal.kind != "lam" or not 0 < goal.value < float("inf")):
            raise ValueError(
                f'solver="gradient" fits one finite `lam` above zero; got {goal or "no goal"}. '
                'Pass that, or use solver="auto".'
            )
        if goal is not None:
            require_goal_suits(goal, head, self.options, self.criterion)
            if goal.kind == "lam" and head.output == "decision" and self.options.solver == "auto":
                raise ValueError(NO_LAMBDA.format("lam"))
            if self.confidence is not None and goal.bound is None:
                raise ValueError(
                    f"`confidence` certifies `max_gap` or `min_ratio`, not `{goal.kind}`. Pass one, or leave it out."
                )
        return replace(self, goal=goal)

    def store(self, head: FairAveragingHead, fitted: Recipe | None = None) -> RowStore | SumStore:
        """Where a pass's rows go: those of a fit or, given the `fitted` recipe, fresh ones."""
        if fitted is not None:
            return (
                RowStore()
                if fitted.options.keep_rows
                else SumStore(head.options, fitted.options, fitted.criterion, fitted.layout)
            )
        return RowStore() if self.options.keep_rows else SumStore(head.options, self.options, self.criterion)

    def solve(self, recipe: Recipe, problem: Problem) -> ParetoFront:
        if self.gradient is None:
            return ParetoFront.solve(recipe, problem)
        assert self.goal is not None
        route = GradientRoute(problem, self.gradient)
        return ParetoFront(recipe, route.at(self.goal.value), problem, route)

    def to_dict(self) -> dict[str, Any]:
        """The module's arguments, as `torch.load(weights_only=True)` accepts them."""
        goal = self.goal and {self.goal.kind: self.goal.value, "allow_trivial": self.goal.allow_trivial}
        return {
            "criterion": to_config(self.criterion),
            "confidence": self.confidence,
            **(goal or {}),
            **asdict(self.options),
            **(asdict(self.gradient) if self.gradient else {}),
        }

    @staticmethod
    def arguments(saved: dict[str, Any]) -> dict[str, Any]:
        return saved | {"criterion": from_config(saved["criterion"])}
