"""Run one method on one problem, score it on the test rows, and keep the result on disk."""

from __future__ import annotations

import json
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.tradeoff import cache, measure
from benchmarks.tradeoff.cells import GOALS, Cell
from benchmarks.tradeoff.measure import Array
from benchmarks.tradeoff.methods import Method
from benchmarks.tradeoff.problem import Problem


@dataclass(frozen=True)
class Result:
    """Test errors and gaps, one per goal. A refused goal or a failed fit is scored as the best constant."""

    errors: list[float]
    gaps: list[float]
    chance_excess: float
    backbone_error: float
    constant_error: float
    refusals: int
    failure: str | None
    seconds: float

    @property
    def added_error(self) -> float:
        return fmean(self.errors) - self.backbone_error

    @property
    def excess(self) -> float:
        return fmean(map(measure.excess, self.gaps, GOALS))

    @property
    def price(self) -> float:
        return self.added_error + self.excess

    @property
    def constant_price(self) -> float:
        return self.constant_error - self.backbone_error


def evaluate(method: Method, problem: Problem) -> Result:
    run, test, failure = method.load(), problem.test, None
    # Shared inputs are prepared first, so that their time and their errors are not charged to the method.
    backbone, constant = problem.decide(problem.best_backbone[test]), problem.best_constant[test]
    if not problem.cell.aware:
        _ = problem.correctors
    start = time.process_time()
    try:
        outputs: Sequence[Array | None] = run(problem)
    except Exception as error:  # one failed fit is reported, and must not end a long run
        traceback.print_exc()
        outputs, failure = [constant] * len(GOALS), f"{type(error).__name__}: {error}"
    seconds = time.process_time() - start
    answers = [constant if output is None else np.asarray(output, np.float64).reshape(len(test)) for output in outputs]
    scores = [problem.error_and_gap(answer, test) for answer in answers]
    rows = problem.target[test], problem.groups[test], problem.cell.notion
    return Result(
        errors=[error for error, _ in scores],
        gaps=[gap for _, gap in scores],
        chance_excess=fmean(measure.chance_excess(a, *rows, goal) for a, goal in zip(answers, GOALS, strict=True)),
        backbone_error=measure.error(backbone, problem.target[test]),
        constant_error=measure.error(constant, problem.target[test]),
        refusals=sum(output is None for output in outputs),
        failure=failure,
        seconds=seconds,
    )


def save(result: Result, method: Method, cell: Cell, seed: int) -> None:
    cache.write(_path(method, cell, seed), json.dumps(asdict(result)).encode())


def load(method: Method, cell: Cell, seed: int) -> Result | None:
    path = _path(method, cell, seed)
    return Result(**json.loads(path.read_text())) if path.exists() else None


def _path(method: Method, cell: Cell, seed: int) -> Path:
    return cache.FOLDER / "results" / method.name / f"{cell} {seed}.json".replace(" ", "_")
