"""The contestants: where each applies, and how the slow ones are capped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module

from benchmarks.tradeoff.cells import NUM_SPLITS, Cell
from benchmarks.tradeoff.measure import Array
from benchmarks.tradeoff.problem import Problem

OXONFAIR_GRID_POINTS = 1_000_000
FAIRRET_STEPS = 240
FAIRRET_BATCH_ROWS = 4096
REDUCTION_ROWS = 12_000
REDUCTION_TREES = 30
REDUCTION_ROUNDS = 10

Runner = Callable[[Problem], Sequence[Array | None]]


@dataclass(frozen=True)
class Method:
    """`entry` names a function as "module:function"; `base` is the frozen score it is given, if any."""

    family: str
    entry: str
    applies: Callable[[Cell], bool]
    base: str | None = None
    max_splits: int = NUM_SPLITS
    cap: str = ""

    @property
    def name(self) -> str:
        return f"{self.family}/{self.base}" if self.base else self.family

    def load(self) -> Runner:
        """Import on demand, so that running one method does not need the other packages."""
        module, function = self.entry.split(":")
        run: Callable[..., Sequence[Array | None]] = getattr(import_module(f"{__package__}.{module}"), function)
        if self.base is None:
            return run
        return lambda problem: run(problem, problem.best_backbone if self.base == "best" else problem.stack)


def _aware_decisions(cell: Cell) -> bool:
    return cell.aware and not cell.regression


def _blind_with_two_groups(cell: Cell) -> bool:
    return not cell.aware and cell.grouping == "two"


OURS = Method("ours", "ours:run", lambda cell: True)
FROZEN_MODEL_PEERS = [
    replace(peer, base=base)
    for peer in [
        Method(
            "oxonfair",
            "peers.oxonfair:run",
            lambda cell: not cell.regression,
            cap=f"its grid has {OXONFAIR_GRID_POINTS:,} points at most instead of 30^5, which makes it "
            "coarser with more than four groups",
        ),
        Method("oxonfair-hybrid", "peers.oxonfair:run_hybrid", _blind_with_two_groups, cap="two groups only"),
        Method("error-parity", "peers.error_parity:run", _aware_decisions),
        Method("threshold-optimizer", "peers.threshold_optimizer:run", _aware_decisions),
        Method(
            "fairret",
            "peers.fairret:run",
            lambda cell: not cell.regression,
            cap=f"one run of {FAIRRET_STEPS} steps on batches of {FAIRRET_BATCH_ROWS:,} rows with a growing "
            "penalty, whose checkpoints stand in for a search over strengths",
        ),
        Method("equipy", "peers.equipy:run", lambda cell: cell.regression),
    ]
    for base in ("best", "stack")
]
RETRAINING_PEER = Method(
    "exponentiated-gradient",
    "peers.exponentiated_gradient:run",
    _blind_with_two_groups,
    max_splits=1,
    cap=f"two groups only; {REDUCTION_ROUNDS} rounds of {REDUCTION_TREES} boosted trees on at most "
    f"{REDUCTION_ROWS:,} train and calibration rows",
)
PEERS = [*FROZEN_MODEL_PEERS, RETRAINING_PEER]
METHODS = [OURS, *PEERS]
