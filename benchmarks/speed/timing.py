"""Time contestants in turn, so that a busy moment costs them all alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

Job = Callable[[], object]
_BUDGET_SECONDS = 1.5


@dataclass(frozen=True)
class Race:
    """`target` is how many times faster than the fastest peer we aim to be; under one, it is an allowed overhead."""

    name: str
    ours: Job
    peers: Mapping[str, Job]
    target: float | None

    def run(self) -> str:
        """A Markdown row with each contestant's median time."""
        jobs = {"ours": self.ours, **self.peers}
        warm_up = {name: _seconds(job) for name, job in jobs.items()}
        # A run of many seconds needs neither a warm-up nor repeats.
        times = {name: [seconds] if seconds > 5 else [] for name, seconds in warm_up.items()}
        for turn in range(300):
            for name, job in jobs.items():
                if warm_up[name] <= 5 and (turn < 3 or sum(times[name]) < _BUDGET_SECONDS):
                    times[name].append(_seconds(job))
        ours, *others = (median(times[name]) for name in jobs)
        peers = ", ".join(f"{name} {_rounded(t * 1e3)}" for name, t in zip(self.peers, others, strict=True))
        speedup = min(others) / ours
        verdict = (
            "" if self.target is None else f"{self.target:.3g}x, {'met' if speedup >= self.target else '**missed**'}"
        )
        return f"| {self.name} | {_rounded(ours * 1e3)} | {peers} | {_rounded(speedup)}x | {verdict} |"


def _seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
