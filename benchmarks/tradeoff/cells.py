"""The grid of comparisons."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from itertools import product

GOALS = (0.01, 0.02, 0.05)
NUM_SPLITS = 10

DECISION_DATA = ("adult", "compas", "crime", "law", "oulad")
REGRESSION_DATA = ("crime-regression", "law-regression")
DECISION_NOTIONS = ("dp", "eo", "opportunity")
REGRESSION_NOTIONS = ("dp", "wasserstein")
GROUPINGS = ("two", "many")
ACCESS = ("aware", "blind")


@dataclass(frozen=True)
class Cell:
    """One like-for-like comparison. `access` says whether a method may read the group when it predicts."""

    data: str
    notion: str
    grouping: str
    access: str

    @property
    def regression(self) -> bool:
        return self.data in REGRESSION_DATA

    @property
    def aware(self) -> bool:
        return self.access == "aware"

    def __str__(self) -> str:
        return " ".join(astuple(self))


def all_cells() -> list[Cell]:
    decisions = product(DECISION_DATA, DECISION_NOTIONS, GROUPINGS, ACCESS)
    regressions = product(REGRESSION_DATA, REGRESSION_NOTIONS, GROUPINGS, ["aware"])  # no peer is blind
    return [Cell(*fields) for fields in (*decisions, *regressions)]
