"""Print a Markdown table of median times in milliseconds. Name suites to run only those."""

from __future__ import annotations

import argparse
import warnings

from benchmarks.speed import fronts, interfaces, iterative

SUITES = {
    suite.__name__: suite
    for suite in (
        fronts.decisions,
        fronts.distributions,
        fronts.closed_form,
        fronts.nonnegative,
        fronts.kernels,
        iterative.programmes,
        interfaces.backbones,
        interfaces.metrics,
        interfaces.losses,
        interfaces.evidence,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    chosen = parser.parse_args().suites
    print("| Job | Ours (ms) | Peers (ms) | Fastest peer / ours | Target |\n|---|---|---|---|---|")
    for name in chosen:
        for race in SUITES[name]():
            with warnings.catch_warnings(action="ignore"):
                print(race.run(), flush=True)


if __name__ == "__main__":
    main()
