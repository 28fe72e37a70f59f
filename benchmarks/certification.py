"""Do certificates hold, and what do they cost?

    python -m benchmarks.certification [simulation] [enumeration] [adult]

Each part prints a Markdown table. In the simulation, samples are drawn with replacement from a finite population,
so a head's true gap is known exactly: it is its gap on that population.
"""

from __future__ import annotations

import argparse
import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.special import expit
from scipy.stats import binom

from fairtorch_avg import (
    DemographicParity,
    EqualizedOdds,
    FairAveragingHead,
    FairnessWarning,
    GoalNotReachable,
    fit_front,
)
from fairtorch_avg.criteria.contrast import Bound
from fairtorch_avg.evidence.bounds import Comparison, Limits
from fairtorch_avg.evidence.estimates import Estimates

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]
SIZES = (200, 2_000, 20_000)
SHARES = {2: (0.7, 0.3), 5: (0.3, 0.2, 0.2, 0.15, 0.15)}
POPULATION = 100_000


@dataclass(frozen=True)
class Scenario:
    """`goals` has one value per size, for two groups. Few rows get loose goals, since a refusal tests nothing."""

    name: str
    goals: tuple[float, float, float]
    kind: str = "max_gap"
    by_label: bool = False
    regression: bool = False
    offset: float = 0.0
    spread: float = 1.5

    def goal(self, count: int, size: int) -> float:
        value, factor = self.goals[SIZES.index(size)], 1 if count == 2 else 1.5
        return round(1 - factor * (1 - value) if self.kind == "min_ratio" else factor * value, 3)

    def options(self) -> dict[str, Any]:
        task = {"task": "binary", "output": "decision", "favorable_label": 1}
        task = {"task": "regression"} if self.regression else task
        return task | {"group_aware": True, "min_group_size": 1}


SCENARIOS = (
    Scenario("DP", (0.25, 0.12, 0.04)),
    Scenario("EO", (0.3, 0.15, 0.06), by_label=True, spread=2.0),
    Scenario("Ratio", (0.55, 0.75, 0.9), kind="min_ratio"),
    Scenario("DP, rare positives", (0.1, 0.04, 0.015), offset=-2.2),
    Scenario("DP, skewed regression", (0.6, 0.25, 0.08), regression=True),
)


@cache
def population(scenario: Scenario, count: int) -> Rows:
    random = np.random.default_rng(count)
    groups = random.choice(count, POPULATION, p=SHARES[count])
    signal = random.normal(size=POPULATION) + scenario.spread * (groups / (count - 1) - 0.5) + scenario.offset
    views = signal[:, None] + random.normal(size=(POPULATION, 2)) * [0.2, 0.6]
    if scenario.regression:
        return np.exp(0.6 * views), np.exp(0.6 * signal) + 0.5 * random.normal(size=POPULATION), groups
    return expit(2 * views), (random.random(POPULATION) < expit(2 * signal)).astype(int), groups


def draw(rows: Rows, size: int, random: np.random.Generator) -> Rows:
    chosen = random.integers(len(rows[1]), size=size)
    return rows[0][chosen], rows[1][chosen], rows[2][chosen]


def truth(head: FairAveragingHead, scenario: Scenario, rows: Rows, goal: float) -> tuple[bool, float]:
    """Whether the head breaks the goal in the population, and its error there. In plain NumPy."""
    preds, target, groups = rows
    outputs = head(preds, groups).numpy().astype(float)
    strata = [target == 0, target == 1] if scenario.by_label else [slice(None)]
    rates = np.array([np.bincount(groups[s], outputs[s]) / np.bincount(groups[s]) for s in strata])
    broken = rates.min() < goal * rates.max() if scenario.kind == "min_ratio" else np.ptp(rates, axis=1).max() > goal
    return bool(broken), float(np.mean((outputs - target) ** 2))


@dataclass(frozen=True)
class Outcome:
    """Shares of all runs. `extra_error` is a certified head's true error less that of `select` on the same fit."""

    uncertified_broken: float
    certified_broken: float
    refused: float
    extra_error: float


def simulate(scenario: Scenario, count: int, size: int, fits: int, samples: int) -> Outcome:
    """`fits` fronts from `size` rows each, and `samples` certifications of each from `size` new rows."""
    rows, random = population(scenario, count), np.random.default_rng([count, size])
    value = scenario.goal(count, size)
    goal = {scenario.kind: value}
    criterion = EqualizedOdds() if scenario.by_label else DemographicParity()
    uncertified, certified, extra = [], [], []
    while len(uncertified) < fits:
        calibration = draw(rows, size, random)
        if scenario.by_label and len(np.unique(2 * calibration[2] + calibration[1])) < 2 * count:
            continue  # a group without one of the labels cannot be fitted
        front = fit_front(*calibration, criterion, **scenario.options())
        try:
            broken, error = truth(front.select(**goal), scenario, rows, value)
        except GoalNotReachable:
            broken, error = False, np.nan
        uncertified.append(broken)
        known = {}
        for _ in range(samples):
            try:
                head = front.certify(*draw(rows, size, random), **goal)
            except GoalNotReachable:
                continue
            if head.state.weights not in known:
                known[head.state.weights] = truth(head, scenario, rows, value)
            certified.append(known[head.state.weights][0])
            extra.append(known[head.state.weights][1] - error)
    runs = fits * samples
    return Outcome(
        float(np.mean(uncertified)),
        sum(certified) / runs,
        1 - len(certified) / runs,
        float(np.nanmean(extra)) if extra else np.nan,
    )


def simulation(fits: int = 25, samples: int = 40) -> Iterator[list[str]]:
    yield ["Case", "Groups", "Rows", "Goal", "Uncertified: broken", "Certified: broken", "Refused", "Extra error"]
    for scenario, count, size in itertools.product(SCENARIOS, SHARES, SIZES):
        found = simulate(scenario, count, size, fits, samples)
        yield [
            scenario.name,
            str(count),
            f"{size:,}",
            f"{scenario.goal(count, size):g}",
            f"{found.uncertified_broken:.0%}",
            f"{found.certified_broken:.1%}",
            f"{found.refused:.1%}",
            "-" if np.isnan(found.extra_error) else f"{found.extra_error:.4f}",
        ]


def worst_false_pass(sizes: tuple[int, int], bounds: Iterable[Bound], risk: float = 0.05) -> float:
    """The highest chance of showing a bound that two groups' true rates just break, summed over every outcome."""
    tiny = fit_front([[0.0], [1.0]], [0, 1], [0, 1], DemographicParity(), task="regression", min_group_size=1)
    counts = np.stack(np.meshgrid(*(np.arange(size + 1) for size in sizes), indexing="ij"), -1)
    share = (counts / sizes).reshape(-1, 1, 1, 2, 1)
    fields = np.broadcast_arrays(share, share * (1 - share), np.array(sizes)[:, None], 0.0, 1.0)
    limits = Limits((Comparison(tiny.require_problem().parts[0], Estimates(*fields)),))
    limit = cache(lambda on_ratio: limits.worst(on_ratio, risk).reshape(counts.shape[:2]))
    worst, grid = 0.0, np.linspace(0, 1, 501)
    for bound in bounds:
        shown = limit(True) >= bound.value if bound.on_ratio else limit(False) <= bound.value
        high = grid if bound.on_ratio else bound.value + grid * (1 - bound.value)
        low = high * bound.value if bound.on_ratio else (high - bound.value).clip(0)
        for rates in ((low, high), (high, low)):
            first, second = (binom.pmf(np.arange(n + 1), n, p[:, None]) for n, p in zip(sizes, rates, strict=True))
            worst = max(worst, float(((first @ shown) * second).sum(1).max()))
    return worst


def enumeration() -> Iterator[list[str]]:
    yield ["Rows in the two groups", "Gap: worst chance of a false pass", "Ratio: the same"]
    gaps = [Bound(value) for value in (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)]
    ratios = [Bound(value, True) for value in (0.5, 0.7, 0.8, 0.9, 0.95)]
    for sizes in [(5, 5), (10, 100), (30, 30), (30, 3000), (100, 100), (100, 1000), (400, 400)]:
        yield [f"{sizes[0]:,} and {sizes[1]:,}", *(f"{worst_false_pass(sizes, b):.2%}" for b in (gaps, ratios))]


def adult(splits: int = 5, draws: int = 40, fresh: int = 9_000, goal: float = 0.03) -> Iterator[list[str]]:
    """Each draw splits the rows that the backbones never saw into 9,000 fresh ones and a new calibration sample."""
    from benchmarks.tradeoff.cells import Cell
    from benchmarks.tradeoff.problem import Problem
    from fairtorch_avg import train_corrector

    yield ["Head", "Draws", "Certified", "Certified at no more than 0.01 extra error", "Mean extra error"]
    for aware in (True, False):
        extra = []
        for seed in range(splits):
            problem, random = Problem(Cell("adult", "dp", "two", "aware"), seed), np.random.default_rng(seed)
            unseen, proxy = np.concatenate([problem.calibration, problem.test]), None
            if not aware:
                # Trained beside the backbones, so that it has seen no row of any draw.
                corrector = train_corrector(problem.inputs[problem.train], problem.groups[problem.train], seed=seed)
                proxy = np.asarray(corrector(problem.inputs))
            table = problem.preds, problem.target, problem.groups
            extra += [
                _extra_error(table, proxy, *np.split(random.permutation(unseen), [fresh]), goal) for _ in range(draws)
            ]
        found = np.array(extra)
        shares = np.mean(~np.isnan(found)), np.mean(found <= 0.01)
        name = "Group-aware" if aware else "With a corrector"
        yield [name, str(len(found)), *(f"{share:.1%}" for share in shares), f"{np.nanmean(found):.4f}"]


def _extra_error(table: Rows, proxy: np.ndarray | None, fresh: np.ndarray, fitted: np.ndarray, goal: float) -> float:
    """The certified head's error on the fresh rows less the uncertified head's. NaN if it is refused."""
    preds, target, groups = (column[fresh] for column in table)
    new, old = (None if proxy is None else proxy[rows] for rows in (fresh, fitted))
    options = {"task": "binary", "output": "decision", "group_aware": proxy is None, "correctors": old}
    front = fit_front(*(column[fitted] for column in table), DemographicParity(), **options)
    try:
        heads = front.certify(preds, target, groups, correctors=new, max_gap=goal), front.select(max_gap=goal)
    except GoalNotReachable:
        return np.nan
    certified, plain = (np.mean(head(preds, groups, correctors=new).numpy() != target) for head in heads)
    return float(certified - plain)


def main() -> None:
    parts = {"simulation": simulation, "enumeration": enumeration, "adult": adult}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    names = parser.parse_args().parts
    if unknown := set(names) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {list(parts)}")
    warnings.simplefilter("ignore", FairnessWarning)
    for name in names:
        for index, row in enumerate(parts[name]()):
            print(f"| {' | '.join(row)} |" + ("" if index else "\n" + "|---" * len(row) + "|"), flush=True)
        print()


if __name__ == "__main__":
    main()
