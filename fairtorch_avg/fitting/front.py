"""The trade-off between fairness and accuracy."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..evidence.freshness import same_rows
from ..head import FairAveragingHead
from ..head_state import HeadState
from ..options import Goal
from ..solvers.choice import choose_route
from ..solvers.points import Points
from ..solvers.problem import Problem
from ..solvers.route import Route
from .certification import certify
from .details import facts_of, with_details
from .extra_metrics import Metrics, metric_columns
from .interval_columns import OPTIMISTIC, interval_columns, with_small_groups
from .recipe import Data, Recipe
from .record import FairnessWarning, fit_record, record_of
from .selection import choose, is_trivial

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FRONT_VERSION = 2


class Chosen(NamedTuple):
    goal: Goal
    point: Points


class ParetoFront:
    """Heads from the fairest to the most accurate, each measured on its real output.

    A front holds its rows in memory only. Saved or pickled it has none, and selects among its measured points.
    """

    def __init__(
        self,
        recipe: Recipe,
        points: Points,
        problem: Problem,
        route: Route | None = None,
        rows_name: str = "calibration",
    ) -> None:
        self.recipe, self.points, self.rows_name = recipe, points, rows_name
        self.problem: Problem | None = problem
        self.route = route
        self.chosen: Chosen | None = None
        self._earlier_signatures: list[list[float]] = []

    @classmethod
    def solve(cls, recipe: Recipe, problem: Problem) -> ParetoFront:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(problem.sample.device.type, enabled=False):
            route = choose_route(problem)
            points = route.front()
        if np.isnan(points["gap"]).all():
            rate = problem.head.positive_rate
            raise ValueError(
                "The gap is undefined for every head: a group's rate has no denominator. Add rows or merge groups."
                if rate is None
                else f"No head can hold `positive_rate={rate}` with a defined gap, since too many rows have the same "
                "score. Add a backbone with continuous scores."
            )
        if unfinished := int((~points.columns["converged"]).sum()):
            message = (
                f"The solver did not converge at {unfinished} of {len(points)} points; see the `converged` column."
            )
            warnings.warn(message, FairnessWarning, stacklevel=3)
        return cls(recipe, points, problem, route)

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        gap, error = self.points["gap"], self.points["error"]
        return (
            f"ParetoFront({len(self)} points on {self.facts['rows']:,} {self.rows_name} rows, gap {gap[0]:.3g} to "
            f"{gap[-1]:.3g}, error {error[0]:.4g} to {error[-1]:.4g})"
        )

    @property
    def lambdas(self) -> Tensor:
        """`(points,)`; NaN on a front of decisions."""
        return torch.tensor(self.points["lambda"])

    @property
    def weights(self) -> Tensor:
        """`(points, members)` in float64."""
        return torch.tensor(self.points.weights)

    @property
    def members(self) -> tuple[str, ...]:
        return self.recipe.layout.members.names

    @property
    def constant_error(self) -> float:
        """The error of the best constant."""
        return self.facts["constant_error"]

    def require_problem(self) -> Problem:
        if self.problem is None:
            raise RuntimeError("This front was saved, so it has no rows. Call `front.evaluate(...)` on rows first.")
        return self.problem

    @cached_property
    def facts(self) -> dict[str, Any]:
        return facts_of(self.require_problem())

    @property
    def signatures(self) -> list[list[float]]:
        """Those of every sample that has shaped these points or their order, the calibration rows first."""
        return [*self._earlier_signatures, self.facts["signature"]]

    @cached_property
    def backbones(self) -> Points:
        """Each backbone alone. One whose ties keep it from holding the `positive_rate` decides at the threshold."""
        problem = self.require_problem()
        found = problem.backbones
        holds = ~np.isnan(found["cutoff"])
        if not holds.all():
            found = problem.measure(found.weights, np.where(holds, found["cutoff"], problem.head.threshold))
        return found.having({"holds_rate": holds})

    @cached_property
    def detailed(self) -> Points:
        """The most accurate backbone and then the points, with each group's figures."""
        return self._with_details(self.points, decision_gap=True)

    def _with_details(self, points: Points, decision_gap: bool) -> Points:
        problem = self.require_problem()
        detailed = with_details(problem, Points.join(self._baseline, points), decision_gap=decision_gap)
        return with_small_groups(problem, detailed, self.facts["cells"])

    @property
    def useful_points(self) -> Points:
        """The points without those that are fair only as a constant is."""
        return self.points.take(~is_trivial(self, self.points))

    @property
    def is_in_sample(self) -> bool:
        """Whether the figures come from the rows that the weights were fitted on, and so are optimistic."""
        return same_rows(self.signatures[0], self.signatures[-1], self.recipe.layout.members)

    @property
    def _best_backbone(self) -> int:
        """Errors compare only at the same `positive_rate`, so the backbones that hold it come first."""
        return int(np.lexsort((self.backbones["error"], ~self.backbones["holds_rate"]))[0])

    @property
    def _baseline(self) -> Points:
        return self.backbones.take(self._best_backbone)

    def to_frame(self, metrics: Metrics | None = None, *, confidence: float | None = None) -> pd.DataFrame:
        """A row per point: `lambda`, `error`, `gap`, `ratio`, each group's rate and error, and the weights.

        `metrics`, a list or dict of torchmetrics objects, scikit-learn metrics or functions of `(preds, target)`,
        adds a column each. Those that take `groups` are given them as 0, 1, ... in sorted order, with a column per
        attribute under `grouping="separate"`.

        `confidence` adds the ends of an interval for each figure, such as `gap_low` and `rate_high[a]`. Each holds
        for one point by itself, on rows that the fit has not seen: call it on `front.evaluate(...)`.
        """
        import pandas as pd

        columns = {name: values[1:] for name, values in self.detailed.columns.items()}
        cutoff, converged = columns.pop("cutoff"), columns.pop("converged")
        if self.recipe.layout.options.positive_rate is not None:
            columns["cutoff"] = cutoff
        columns["converged"] = converged
        if confidence is not None:
            columns |= interval_columns(self.require_problem(), self.points, confidence)
            if self.is_in_sample:
                warnings.warn(OPTIMISTIC, FairnessWarning, stacklevel=2)
        if metrics is not None:
            extra = metric_columns(self.require_problem(), self.points, metrics)
            if taken := set(extra) & set(columns):
                raise ValueError(f"`metrics` reuses the column names {sorted(taken)}. Choose other names.")
            columns |= extra
        return pd.DataFrame(
            columns | {f"weight[{n}]": w for n, w in zip(self.members, self.points.weights.T, strict=True)}
        )

    def plot(
        self, validation: ParetoFront | None = None, *, confidence: float | None = 0.95, ax: Axes | None = None
    ) -> Figure:
        """Error against gap, with each backbone alone, the best constant and the chosen point.

        A band shows the intervals of gap and error at `confidence`, for each front that holds its rows.
        """
        from .plots import plot_front

        return plot_front(self, validation, confidence, ax)

    def plot_weights(self, *, ax: Axes | None = None) -> Figure:
        """Each member's weight along the front."""
        from .plots import plot_weights

        return plot_weights(self, ax)

    def evaluate(
        self,
        preds: Any,
        target: Any,
        groups: Any,
        *,
        covariates: Any = None,
        sample_weight: Any = None,
        correctors: Any = None,
    ) -> ParetoFront:
        """The same weights and cut-offs, scored on other rows. `preds` are raw, as in the fit."""
        columns = {"target": target, "groups": groups, "covariates": covariates, "sample_weight": sample_weight}
        return self.on(self.recipe.on_fresh(Data.read(self.recipe.layout, preds, correctors, **columns)))

    def on(self, problem: Problem, rows_name: str = "evaluation") -> ParetoFront:
        def measured(points: Points) -> Points:
            found = problem.measure(points.weights, points["cutoff"])
            return found.having({name: points[name] for name in ("lambda", "converged")})

        front = ParetoFront(self.recipe, measured(self.points), problem, rows_name=rows_name)
        front._earlier_signatures = self.signatures
        front.chosen = self.chosen and Chosen(self.chosen.goal, measured(self.chosen.point))
        return front

    def select(
        self,
        *,
        max_gap: float | None = None,
        min_ratio: float | None = None,
        max_error: float | None = None,
        lam: float | None = None,
        fairness_weight: float | None = None,
        allow_trivial: bool = False,
    ) -> FairAveragingHead:
        """The head for one goal. Its input is the prediction matrix.

        Args:
            max_gap: The most accurate head with at most this gap, in every part of a mix.
            min_ratio: The most accurate head whose lowest group mean is at least this share of its highest.
            max_error: The fairest head with at most this error.
            lam: The minimiser of `unfairness + lam * error`.
            fairness_weight: The point with the least `alpha * gap + (1 - alpha) * error`, both scaled to the front.
            allow_trivial: Accept a head that is no better than the best constant.

        Raises:
            GoalNotReachable: If no head meets the goal.
        """
        goal = Goal.required((max_gap, min_ratio, max_error, lam, fairness_weight), allow_trivial)
        return FairAveragingHead.from_state(self.state_for(goal))

    def certify(
        self,
        preds: Any,
        target: Any,
        groups: Any,
        *,
        max_gap: float | None = None,
        min_ratio: float | None = None,
        confidence: float = 0.95,
        covariates: Any = None,
        sample_weight: Any = None,
        correctors: Any = None,
        allow_trivial: bool = False,
    ) -> FairAveragingHead:
        """The most accurate head whose goal holds in the population, with the given confidence.

        The rows must be independent draws that neither the backbones nor this front have seen. The chance that a
        head is returned and breaks its goal is at most `1 - confidence`, for one call on these rows.

        Raises:
            GoalNotReachable: If these rows cannot show the goal for any head. It says about how many would.
            ValueError: For the calibration rows, and for a criterion that has no valid confidence limits.
        """
        goal = Goal.read({"max_gap": max_gap, "min_ratio": min_ratio}, allow_trivial)
        if goal is None:
            raise ValueError("`certify` needs a goal: `max_gap` or `min_ratio`.")
        columns = {"target": target, "groups": groups, "covariates": covariates, "sample_weight": sample_weight}
        problem = self.recipe.on_fresh(Data.read(self.recipe.layout, preds, correctors, **columns))
        return FairAveragingHead.from_state(self.certified_state(problem, goal, confidence))

    def certified_state(self, problem: Problem, goal: Goal, confidence: float) -> HeadState:
        """As `state_for`, at the point that the fresh rows of `problem` certify."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(problem.sample.device.type, enabled=False):
            point, certificate = certify(self, problem, goal, confidence)
            state = self.state_for(goal, point)
        return replace(state, record=state.record | {"certificate": certificate})

    def state_for(self, goal: Goal, point: Points | None = None) -> HeadState:
        """What a head needs to stand at the goal's point, or at the given one, which becomes the chosen point."""
        with torch.inference_mode(False), torch.no_grad():
            point = choose(self, goal) if point is None else point
            if self.problem is None:
                index = np.argmax((self.points.weights == point.weights).all(1))
                pair = self.detailed.take([0, 1 + index])
            else:
                pair = self._with_details(point, decision_gap=False)
        record = record_of(self.recipe, self.facts, goal, pair, self.members[self._best_backbone])
        record |= {
            "fit": fit_record(self.recipe, goal, self.useful_points),
            "earlier_signatures": self._earlier_signatures,
            "rows_name": self.rows_name,
        }
        for message in record["warnings"]:
            warnings.warn(message, FairnessWarning, stacklevel=3)
        self.chosen = Chosen(goal, point)
        return HeadState(self.recipe.layout, tuple(point.weights[0].tolist()), float(point["cutoff"][0]), record)

    def __getstate__(self) -> dict[str, Any]:
        def plain(points: Points) -> dict[str, Any]:
            return {"weights": points.weights.tolist(), "columns": {n: v.tolist() for n, v in points.columns.items()}}

        return {
            "version": FRONT_VERSION,
            "recipe": self.recipe.to_dict(),
            "rows_name": self.rows_name,
            "facts": self.facts,
            "earlier_signatures": self._earlier_signatures,
            **{name: plain(getattr(self, name)) for name in ("points", "backbones", "detailed")},
            "chosen": self.chosen and {"goal": vars(self.chosen.goal), "point": plain(self.chosen.point)},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        def restored(data: dict[str, Any]) -> Points:
            return Points(
                np.array(data["weights"]), {name: np.array(values) for name, values in data["columns"].items()}
            )

        if state["version"] not in range(1, FRONT_VERSION + 1):
            raise ValueError(
                f"The front has format version {state['version']!r}, not {FRONT_VERSION}. Upgrade fairtorch_avg."
            )
        self.recipe, self.rows_name, self.facts = Recipe.from_dict(state["recipe"]), state["rows_name"], state["facts"]
        self.points, self.backbones, self.detailed = (
            restored(state[name]) for name in ("points", "backbones", "detailed")
        )
        self.problem = self.route = None
        self._earlier_signatures = state["earlier_signatures"]
        self.chosen = state["chosen"] and Chosen(Goal(**state["chosen"]["goal"]), restored(state["chosen"]["point"]))

    def to_dict(self) -> dict[str, Any]:
        """Plain data with no rows, which `torch.load(weights_only=True)` accepts."""
        return self.__getstate__()

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ParetoFront:
        front = cls.__new__(cls)
        front.__setstate__(data)
        return front
