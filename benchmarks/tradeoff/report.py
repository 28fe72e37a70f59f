"""The results as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from statistics import fmean

from benchmarks.tradeoff import results
from benchmarks.tradeoff.cells import GOALS, Cell
from benchmarks.tradeoff.comparison import Comparison, compare
from benchmarks.tradeoff.measure import MIN_GROUP_ROWS
from benchmarks.tradeoff.methods import FROZEN_MODEL_PEERS, METHODS, OURS, PEERS, Method
from benchmarks.tradeoff.results import Result

CellResults = dict[Method, dict[int, Result]]  # by method, then by split

_PARTS_OF_PRICE = ("price", "added_error", "excess", "chance_excess")
_LEGEND = f"""\
The price is the test error, plus any excess of the test gap over the goal (among groups with
{MIN_GROUP_ROWS} test rows or more), averaged over the goals {GOALS}, less the best backbone's error.
Lower is better. A peer's two figures are on the best backbone / on the least-squares stack. "Ours -
best" is the difference from the cell's best frozen-model peer, with its paired standard error; **lost**
marks a larger excess than that, and † a price above the best constant's by the same rule. For decisions,
Crime and Law are cut at the median and OULAD is pass or not. Regression targets are in standard
deviations. Groups with under {MIN_GROUP_ROWS} calibration rows are merged into the largest for every method."""


def render(cells: Sequence[Cell], num_splits: int, *, details: bool = False) -> str:
    stored = {cell: _load(cell, num_splits) for cell in cells}
    sections = ["# The price of fairness", _LEGEND]
    for title, regression in [("Decisions", False), ("Regression", True)]:
        part = {cell: found for cell, found in stored.items() if found and cell.regression == regression}
        if part:
            sections += [
                f"## {title}",
                _price_table(part),
                _lost_count(part),
                _peer_table(part),
                _breakdown_table(part),
            ]
    sections += ["## Runs and caps", _run_table(stored)]
    if details:
        sections += ["## Test error / test gap", _detail_table(stored)]
    return "\n\n".join(filter(None, sections))


def _load(cell: Cell, num_splits: int) -> CellResults:
    stored: CellResults = {}
    for method in METHODS:
        for seed in range(min(num_splits, method.max_splits)):
            if result := results.load(method, cell, seed):
                stored.setdefault(method, {})[seed] = result
    return stored


def _prices(found: CellResults, method: Method) -> dict[int, float]:
    return {seed: result.price for seed, result in found.get(method, {}).items()}


def _constant_prices(found: CellResults) -> dict[int, float]:
    return {seed: result.constant_price for runs in found.values() for seed, result in runs.items()}


def _against_best_peer(found: CellResults, method: Method = OURS) -> tuple[Method, Comparison] | None:
    rivals = [other for other in (OURS, *FROZEN_MODEL_PEERS) if other.family != method.family]
    pairs = [(peer, compare(_prices(found, method), _prices(found, peer))) for peer in rivals]
    compared = [(peer, comparison) for peer, comparison in pairs if comparison]
    return max(compared, key=lambda pair: pair[1].difference, default=None)


def _price_table(stored: dict[Cell, CellResults]) -> str:
    present = [method for method in METHODS if any(method in found for found in stored.values())]
    families = list(dict.fromkeys(method.family for method in present))

    def row(cell: Cell, found: CellResults) -> Iterator[str]:
        yield str(cell)
        yield _mean(_constant_prices(found).values())
        for family in families:
            yield " / ".join(_mean(_prices(found, m).values()) for m in found if m.family == family)
        yield from _verdict(found)

    header = ["Cell", "constant", *families, "Best peer", "Ours - best", "Splits"]
    return _table(header, (row(cell, found) for cell, found in stored.items()))


def _verdict(found: CellResults) -> list[str]:
    if (best := _against_best_peer(found)) is None:
        return ["", "", ""]
    peer, comparison = best
    constant = compare(_prices(found, OURS), _constant_prices(found))
    marks = (" **lost**" if comparison.lost else "") + (" †" if constant and constant.lost else "")
    difference = f"{comparison.difference:+.4f} ± {comparison.standard_error:.4f}{marks}"
    return [peer.name, difference, str(comparison.num_splits)]


def _lost_count(stored: dict[Cell, CellResults]) -> str:
    comparisons = [best[1] for best in map(_against_best_peer, stored.values()) if best]
    won, lost = sum(c.won for c in comparisons), sum(c.lost for c in comparisons)
    level = len(comparisons) - won - lost
    return f"Cells against their best peer: {won} won, {level} level, {lost} lost." if comparisons else ""


def _peer_table(stored: dict[Cell, CellResults]) -> str:
    """Mean prices over the cells and splits that we share with each peer."""
    rivals = {peer.name: [_prices(found, peer) for found in stored.values()] for peer in PEERS}
    rivals["constant"] = [_constant_prices(found) for found in stored.values()]
    ours = [_prices(found, OURS) for found in stored.values()]
    rows = []
    for name, theirs in rivals.items():
        if shared := list(filter(None, map(compare, ours, theirs))):
            our_price, their_price = fmean(c.ours for c in shared), fmean(c.theirs for c in shared)
            saving = f"{1 - our_price / their_price:.0%}" if their_price > 0 else ""
            counts = [len(shared), sum(c.won for c in shared), sum(c.lost for c in shared)]
            rows.append([name, f"{their_price:.4f}", f"{our_price:.4f}", saving, *map(str, counts)])
    return _table(["Against", "Their mean price", "Ours", "Ours is lower by", "Cells", "Won", "Lost"], rows)


def _breakdown_table(stored: dict[Cell, CellResults]) -> str:
    """Only cells that hold the same methods are averaged together."""
    rows = []
    for kind in dict.fromkeys((cell.grouping, cell.access) for cell in stored):
        cells = [found for cell, found in stored.items() if (cell.grouping, cell.access) == kind]
        for method in (OURS, *FROZEN_MODEL_PEERS):
            if runs := [run for found in cells for run in found.get(method, {}).values()]:
                means = [_mean(map(attrgetter(name), runs)) for name in _PARTS_OF_PRICE]
                verdicts = [best[1].lost for found in cells if (best := _against_best_peer(found, method))]
                rows.append([" ".join(kind), method.name, *means, f"{sum(verdicts)} of {len(verdicts)}"])
    return _table(["Cells", "Method", "Price", "Added error", "Excess", "Excess by chance", "Lost"], rows)


def _run_table(stored: dict[Cell, CellResults]) -> str:
    rows = []
    for method in METHODS:
        runs = [run for found in stored.values() for run in found.get(method, {}).items()]
        if not runs:
            continue
        failures = [result.failure for _, result in runs if result.failure]
        rows.append(
            [
                method.name,
                str(len({seed for seed, _ in runs})),
                str(len(runs)),
                f"{sum(result.seconds for _, result in runs):.0f}",
                f"{sum(result.refusals for _, result in runs)} of {len(GOALS) * len(runs)}",
                f"{len(failures)} ({failures[0].splitlines()[0][:80]})" if failures else "0",
                method.cap,
            ]
        )
    table = _table(["Method", "Splits", "Runs", "CPU seconds", "Goals refused", "Runs failed", "Cap"], rows)
    return f"Refusals and failures are scored as the best constant.\n\n{table}"


def _detail_table(stored: dict[Cell, CellResults]) -> str:
    def row(cell: Cell, method: Method, runs: list[Result]) -> Iterator[str]:
        yield from (str(cell), method.name)
        for i in range(len(GOALS)):
            yield f"{_mean(run.errors[i] for run in runs)} / {_mean(run.gaps[i] for run in runs)}"
        yield str(sum(run.refusals for run in runs))

    rows = (row(cell, m, list(runs.values())) for cell, found in stored.items() for m, runs in found.items())
    return _table(["Cell", "Method", *(f"Goal {goal}" for goal in GOALS), "Refused"], rows)


def _mean(values: Iterable[float]) -> str:
    return f"{fmean(values):.4f}"


def _table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join(lines) if len(lines) > 2 else ""
