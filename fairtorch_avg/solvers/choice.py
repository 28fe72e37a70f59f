"""Which route suits a problem."""

from __future__ import annotations

from .general import GeneralRoute
from .mistreatment import MistreatmentRoute
from .moments import compares_squared_error
from .newton_route import NewtonRoute, suits_newton
from .plugin import PluginRoute
from .problem import Problem
from .quadratic import QuadraticRoute
from .route import Route
from .transport import TransportRoute


def choose_route(problem: Problem) -> Route:
    parts = problem.parts
    if problem.head.output == "decision" and problem.options.solver != "smoothed":
        return PluginRoute(problem)
    if problem.members.ramps is not None:
        return TransportRoute(problem)
    if problem.is_summable and all(part.notion.exponent == 2 for part in parts):
        if all(part.notion.is_prediction for part in parts):
            return QuadraticRoute(problem)
        two_groups = len(parts) == 1 and compares_squared_error(parts[0]) and int(parts[0].included.sum()) == 2
        if two_groups and not problem.head.nonnegative:
            return MistreatmentRoute(problem)
    return NewtonRoute(problem) if suits_newton(problem) else GeneralRoute(problem)
