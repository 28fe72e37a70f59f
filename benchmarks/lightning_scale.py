"""The memory of `Trainer.fit`: `python -m benchmarks.lightning_scale --rows 1e8 --stream`."""

from __future__ import annotations

import argparse
import logging
import resource
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import lightning as L
import torch
from torch import Tensor

from fairtorch_avg import DemographicParity, FairAveragingHead, FairAveragingModule


def make_batch(rows: int, features: int) -> tuple[Tensor, Tensor, Tensor]:
    groups = torch.randint(2, (rows,))
    inputs = torch.randn(rows, features) + 0.3 * groups[:, None]
    return inputs, (inputs[:, :8].sum(1) + torch.randn(rows) > 1).long(), groups


def fit(backbones: list[Any], batches: Iterable[Any], output: str, **options: Any) -> float:
    """The CPU seconds of `Trainer.fit`."""
    head = FairAveragingHead(backbones, task="binary", output=output, from_logits=True)
    module = FairAveragingModule(head, DemographicParity(), max_gap=0.02, allow_trivial=True, **options)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", **quiet)
    start = time.process_time()
    trainer.fit(module, batches)
    return time.process_time() - start


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure_memory(rows: int, stream: bool, output: str) -> None:
    """Eight float32 backbones, which pass on a column each."""
    backbones = [lambda inputs, column=column: inputs[:, column] for column in range(8)]

    def batches(count: int) -> Iterator[Any]:
        return (make_batch(min(10_000, count - start), 8) for start in range(0, count, 10_000))

    fit(backbones, batches(2000), output, keep_rows=not stream)  # loads every library
    before = peak_megabytes()
    seconds = fit(backbones, batches(rows), output, keep_rows=not stream)
    print(
        f"{rows:,} rows, {rows * 32 / 1e6:,.0f} MB of predictions: peak {peak_megabytes():,.0f} MB, "
        f"{peak_megabytes() - before:,.0f} MB above a fit of 2,000 rows; {seconds:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=1e6)
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--output", default="score")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    measure_memory(int(arguments.rows), arguments.stream, arguments.output)


if __name__ == "__main__":
    main()
