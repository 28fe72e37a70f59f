"""Everything a method may use for one cell on one split."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from benchmarks.tradeoff import measure
from benchmarks.tradeoff.backbones import predict_with_backbones
from benchmarks.tradeoff.cache import cached_array
from benchmarks.tradeoff.cells import Cell
from benchmarks.tradeoff.measure import Array
from examples.datasets import LOADERS, Dataset, load_oulad


@dataclass(frozen=True)
class Problem:
    """Arrays cover all rows: index them with `train`, `calibration` or `test`."""

    cell: Cell
    seed: int

    @property
    def train(self) -> Array:
        return self._split[0]

    @property
    def calibration(self) -> Array:
        return self._split[1]

    @property
    def test(self) -> Array:
        return self._split[2]

    @property
    def target(self) -> Array:
        return _load(self.cell.data).target

    @cached_property
    def inputs(self) -> Array:
        return _load(self.cell.data).encode(self.train)

    @property
    def groups(self) -> Array:
        return _group_codes(self.cell.data, self.cell.grouping)

    @cached_property
    def merged_groups(self) -> Array:
        """The groups, with those too small to constrain merged into the largest."""
        counts = np.bincount(self.groups[self.calibration], minlength=self.groups.max() + 1)
        merged = np.where(counts[self.groups] < measure.MIN_GROUP_ROWS, counts.argmax(), self.groups)
        return np.unique(merged, return_inverse=True)[1]

    @cached_property
    def preds(self) -> Array:
        def compute() -> Array:
            return predict_with_backbones(
                self.inputs, self.target, self.train, regression=self.cell.regression, seed=self.seed
            )

        return cached_array(f"backbones/{self.cell.data}-{self.seed}", compute)

    @cached_property
    def correctors(self) -> Array:
        """Probabilities of the group for DP, and of the (group, label) cell for the other notions."""
        by_label = self.cell.notion != "dp"

        def compute() -> Array:
            from fairtorch_avg.correctors import train_corrector

            rows = self.calibration
            target = self.target[rows] if by_label else None
            corrector = train_corrector(self.inputs[rows], self.groups[rows], target, seed=self.seed)
            return np.asarray(corrector(self.inputs))

        name = f"{self.cell.data}-{self.cell.grouping}-{'cell' if by_label else 'group'}-{self.seed}"
        return cached_array(f"correctors/{name}", compute).astype(np.float64)

    @cached_property
    def group_probabilities(self) -> Array:
        """The same corrector, summed over labels, for peers that take a model of the group alone."""
        num_labels = 1 if self.cell.notion == "dp" else 2
        return np.asarray(self.correctors.reshape(len(self.target), -1, num_labels).sum(axis=2))

    @cached_property
    def best_backbone(self) -> Array:
        """The scores of the backbone with the lowest error on the calibration rows."""
        rows = self.calibration
        errors = [measure.error(self.decide(column), self.target[rows]) for column in self.preds[rows].T]
        return self.preds[:, np.argmin(errors)]

    @cached_property
    def stack(self) -> Array:
        """The least-squares combination of the backbones and a constant, fitted on the calibration rows."""
        design = np.column_stack([self.preds, np.ones(len(self.preds))])
        weights = np.linalg.lstsq(design[self.calibration], self.target[self.calibration], rcond=None)[0]
        return np.asarray(design @ weights)

    @cached_property
    def best_constant(self) -> Array:
        return self.decide(np.full(len(self.target), self.target[self.calibration].mean()))

    def decide(self, scores: Array) -> Array:
        return scores if self.cell.regression else (scores > 0.5).astype(np.float64)

    def error_and_gap(self, outputs: Array, rows: Array) -> tuple[float, float]:
        """Score the `outputs` that a method gave for `rows`."""
        target = self.target[rows]
        return measure.error(outputs, target), measure.gap(outputs, target, self.groups[rows], self.cell.notion)

    @cached_property
    def _split(self) -> tuple[Array, Array, Array]:
        return _load(self.cell.data).split(self.seed)


@cache
def _load(data: str) -> Dataset:
    if data == "oulad":
        return load_oulad(binary=True)
    dataset = LOADERS[data.removesuffix("-regression")]()
    if data.endswith("-regression"):  # in standard deviations, the goals mean the same on every data set
        return replace(dataset, target=(dataset.target - dataset.target.mean()) / dataset.target.std())
    if dataset.task == "regression":
        return replace(dataset, task="binary", target=(dataset.target > np.median(dataset.target)).astype(int))
    return dataset


@cache
def _group_codes(data: str, grouping: str) -> Array:
    dataset = _load(data)
    labels = dataset.groups if grouping == "two" else dataset.many_groups
    return np.unique(np.asarray(labels), return_inverse=True)[1]
