"""Time and memory of `fit_front`, `select` and `to_frame` at large sizes: `python -m benchmarks.scale [word ...]`.

Words keep only the cases whose names contain one of them. Memory is read from /proc, so this needs Linux.
"""

from __future__ import annotations

import multiprocessing
import resource
import signal
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from scipy.special import softmax

from fairtorch_avg import DemographicParity, Discrete, EqualizedOdds, FairnessWarning, GoalNotReachable, fit_front

from .speed.data import Rows, generate

TIMEOUT_SECONDS = 60
_PIECE_VALUES = 1 << 18


@dataclass(frozen=True)
class Case:
    """Demographic parity on float32 predictions; the output `regression` is held to kernel equalized odds."""

    output: Literal["score", "probability", "decision", "regression"]
    rows: int
    backbones: int = 8
    groups: int = 2
    classes: int = 2
    strata: int = 1
    group_aware: bool = False

    @property
    def name(self) -> str:
        usual = Case(self.output, self.rows)
        sizes = [
            f"{getattr(self, size):,} {size}"
            for size in ("backbones", "groups", "classes", "strata")
            if getattr(self, size) != getattr(usual, size)
        ]
        kind = "kernel EO" if self.output == "regression" else self.output
        return ", ".join([kind, f"{self.rows:,} rows", *sizes, *["group-aware"] * self.group_aware])

    def _piece(self, rows: int, seed: int) -> Rows:
        if self.classes == 2:
            return generate(rows, self.backbones, self.groups, regression=self.output == "regression", seed=seed)
        rng = np.random.default_rng(seed)
        group = rng.integers(self.groups, size=rows)
        signal = 2 * rng.normal(size=(rows, self.classes))
        signal[:, 0] += 2 * group
        preds = softmax(signal[:, None] + rng.normal(scale=0.6, size=(rows, self.backbones, self.classes)), -1)
        return Rows(preds, (signal + rng.gumbel(size=signal.shape)).argmax(1), group)

    def make_rows(self) -> Rows:
        """Made in small pieces, so that making them sets no peak of its own."""
        shape = (self.backbones, self.classes) if self.classes > 2 else (self.backbones,)
        made = Rows(
            np.empty((self.rows, *shape), np.float32),
            np.empty(self.rows, np.float32 if self.output == "regression" else np.int64),
            np.empty(self.rows, np.int64),
        )
        step = _PIECE_VALUES // made.preds[0].size
        for start in range(0, self.rows, step):
            for whole, piece in zip(made, self._piece(min(step, self.rows - start), start), strict=True):
                whole[start : start + step] = piece
        return made

    def arguments(self) -> dict[str, Any]:
        arguments = self.make_rows()._asdict() | {"group_aware": self.group_aware}
        if self.output == "regression":
            return arguments | {"criterion": EqualizedOdds(), "task": "regression"}
        arguments |= {"criterion": DemographicParity(), "task": "binary", "output": self.output}
        if self.classes > 2:
            arguments |= {"task": "multiclass", "num_classes": self.classes}
        if self.strata > 1:
            strata = np.arange(self.rows) % self.strata
            arguments |= {"criterion": DemographicParity(given=Discrete()), "covariates": strata}
        return arguments


CASES = [
    *(Case(output, rows) for output in ("score", "decision") for rows in (10**6, 10**7)),
    Case("probability", 10**6),
    *(Case("regression", rows) for rows in (10**5, 10**6, 10**7)),
    *(Case("score", 20_000, backbones=count) for count in (500, 2000)),
    Case("decision", 20_000, backbones=500),
    *(Case(output, 10**5, groups=count, group_aware=True) for output in ("score", "decision") for count in (20, 200)),
    *(Case(output, 10**4, classes=count) for output in ("score", "decision") for count in (10, 100)),
    Case("probability", 10**4, classes=10),
    Case("probability", 1000, classes=100),
    *(Case(output, 10**6, strata=count) for output in ("score", "decision") for count in (100, 10_000)),
    Case("score", 10**6, groups=10**6),
    Case("score", 10**6, strata=10**6),
    Case("score", 1000, backbones=10_000),
]


def _megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def _job(arguments: dict[str, Any]) -> tuple[list[float], str]:
    """The CPU seconds of each step, and how it ended. The goal is half the gap of the most accurate head."""
    marks, outcome = [time.process_time()], "met"
    try:
        front = fit_front(**arguments)
    except ValueError:
        return [time.process_time() - marks[0]], "refused"
    marks.append(time.process_time())
    try:
        front.select(max_gap=float(front.points["gap"][-1]) / 2)
    except GoalNotReachable:
        outcome = "not reachable"
    marks.append(time.process_time())
    front.to_frame()
    return np.diff([*marks, time.process_time()]).tolist(), outcome


def _measure(case: Case) -> None:
    # CPU time, so that a busy machine does not fail a case.
    resource.setrlimit(resource.RLIMIT_CPU, (TIMEOUT_SECONDS, TIMEOUT_SECONDS))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FairnessWarning)
    # A tiny fit does the lazy imports and pages the libraries in.
    _job(Case("score", 500).arguments())
    arguments = case.arguments()
    held = _megabytes("VmRSS")
    seconds, outcome = _job(arguments)
    peak, stored = _megabytes("VmHWM") - held, arguments["preds"].nbytes / 1e6
    times = " | ".join([f"{value:.2f}" for value in seconds] + [""] * (3 - len(seconds)))
    allowed = 2 * stored + 300
    memory = f"{peak:,.0f}" if peak <= allowed else f"**{peak:,.0f}**"
    print(f"| {case.name} | {times} | {memory} | {allowed:,.0f} | {outcome} |", flush=True)


def main(words: list[str]) -> None:
    import pandas  # noqa: F401  (imported once here, instead of in every child)

    print("| Case | Fit, s | Select, s | Frame, s | Peak, MB | Bound, MB | Goal |")
    print("|---|--:|--:|--:|--:|--:|---|", flush=True)
    for case in CASES:
        if words and not any(word in case.name for word in words):
            continue
        child = multiprocessing.get_context("fork").Process(target=_measure, args=(case,))
        child.start()
        child.join()
        if child.exitcode:
            outcome = "out of time or memory" if child.exitcode in (-signal.SIGKILL, -signal.SIGXCPU) else "failed"
            print(f"| {case.name} | | | | | | **{outcome}** |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
