"""Measure what fairness costs in accuracy, for this library and its peers, and print a Markdown report.

Our method is always rerun; a peer only where it has no stored result. The report shows every stored result
for the chosen cells and splits, whichever methods were run.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import fields

from benchmarks.tradeoff import report, results
from benchmarks.tradeoff.cells import NUM_SPLITS, Cell, all_cells
from benchmarks.tradeoff.methods import METHODS, OURS, Method
from benchmarks.tradeoff.problem import Problem


def main() -> None:
    args = _parse_arguments()
    cells = [cell for cell in all_cells() if all(v in getattr(args, k) for k, v in vars(cell).items())]
    if not cells:
        sys.exit("No cell matches all the filters.")
    methods = [m for m in METHODS if m.family in args.methods or ("peers" in args.methods and m is not OURS)]
    for seed in range(args.splits):  # split by split, so that an unfinished run is already a fair comparison
        _run_split(methods, cells, seed)
    print(report.render(cells, args.splits, details=args.details))


def _run_split(methods: Sequence[Method], cells: Sequence[Cell], seed: int) -> None:
    for cell in cells:
        problem = Problem(cell, seed)
        for method in methods:
            wanted = method.applies(cell) and seed < method.max_splits
            if wanted and (method is OURS or results.load(method, cell, seed) is None):
                result = results.evaluate(method, problem)
                results.save(result, method, cell, seed)
                progress = f"split {seed}, {cell}, {method.name}: {result.price:.4f} ({result.seconds:.1f} s)"
                print(progress, file=sys.stderr)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tradeoff", description=__doc__)
    parser.add_argument(
        "--methods",
        nargs="*",
        choices=["peers", *dict.fromkeys(method.family for method in METHODS)],
        default=["ours", "peers"],
        help="what to run; give no names to print the stored results only",
    )
    for field in fields(Cell):
        values = list(dict.fromkeys(getattr(cell, field.name) for cell in all_cells()))
        parser.add_argument(f"--{field.name}", nargs="+", choices=values, default=values)
    parser.add_argument("--splits", type=int, choices=range(1, NUM_SPLITS + 1), default=NUM_SPLITS, metavar="N")
    parser.add_argument("--details", action="store_true", help="also print each goal's test error and gap")
    return parser.parse_args()


if __name__ == "__main__":
    main()
