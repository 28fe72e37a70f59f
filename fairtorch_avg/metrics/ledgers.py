"""What a metric remembers between batches: sums of a fixed size where those suffice, and otherwise the rows.

Nothing here reads a value while it adds a batch, so a GPU never waits. Bad values are reported by `finish`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..criteria import Parity
from ..criteria.cells import Cells
from ..criteria.conditioning import Levels
from ..criteria.part import Part
from ..criteria.placement import place
from ..groups import Attribute
from ..inputs import as_columns, as_vector, detached, on_device, require_aligned, require_number, require_rows
from ..sample import Sample, shape_outputs
from .measures import NEGATIVE_PREDS, Measure
from .roster import NumGroups, Roster, clamp_codes

State = Mapping[str, Any]


@dataclass(frozen=True)
class Batch:
    """Tensors of the right shapes, whose values are unchecked."""

    outputs: Tensor
    target: Tensor | None
    groups: list[Tensor]
    covariates: list[Tensor]
    weight: Tensor | None


class Ledger:
    """`states` maps each state's name to its empty value and its reduction over processes."""

    states: dict[str, tuple[Any, str]]

    def __init__(self, measure: Measure, num_groups: NumGroups, num_classes: int | None) -> None:
        self.measure, self.num_groups = measure, num_groups
        self.roster = Roster.declare(num_groups, measure.criterion)
        self.notions = [notion for _, notion in measure.criterion.terms]
        self.task = measure.criterion.stated_task()
        if self.task == "multiclass" or num_classes is not None:
            require_number("num_classes", num_classes, 1, math.inf)
        if num_classes and (self.task == "regression" or (self.task == "binary" and num_classes != 2)):
            raise ValueError(f"`num_classes` is {num_classes} but the task is {self.task!r}. Leave it out.")
        self.width = int(num_classes) if num_classes and self.task != "binary" else 1
        self.reads_target = any(notion.reads_target for notion in self.notions)
        self.reads_covariates = any(notion.given is not None for notion in self.notions)
        nobody = [torch.zeros(0, dtype=torch.int64)] * len(self.roster.sizes)
        self.attributes(nobody)  # refuses a wrong `pair` now

    def attributes(self, codes: Sequence[Tensor]) -> list[list[Attribute]]:
        return [list(map(self.measure.choose, self.roster.attributes(codes, n.grouping))) for n in self.notions]

    def read(
        self, preds: Any, target: Any, groups: Any, covariates: Any, sample_weight: Any, device: torch.device
    ) -> Batch:
        require_aligned(preds=preds, target=target, groups=groups, covariates=covariates, sample_weight=sample_weight)
        outputs = on_device(detached(shape_outputs(preds, self.task)), device).double()
        rows, width = outputs.shape
        if width != self.width:
            raise ValueError(
                f"`preds` has {width} column(s) but the metric expects {self.width}. "
                "Pass one column, or one per class with `num_classes`."
            )

        def vector(values: Any, name: str) -> Tensor:
            if values is None:
                raise ValueError(f"`{name}` is None, but this metric needs it. Pass one entry per row.")
            found = as_vector(values, name)
            require_rows(name, found.shape[0], rows)
            return on_device(detached(found), device)

        columns: Any = []
        if self.reads_covariates:
            columns = [None] if covariates is None else as_columns(covariates, "covariates").values()
        return Batch(
            outputs,
            vector(target, "target") if self.reads_target else None,
            [on_device(column, device) for column in self.roster.columns(groups, rows)],
            [vector(column, "covariates") for column in columns],
            None if sample_weight is None else vector(sample_weight, "sample_weight").double(),
        )

    def add(self, state: State, batch: Batch) -> State:
        """The states that the batch changes."""
        raise NotImplementedError

    def finish(self, state: State) -> Tensor:
        raise NotImplementedError


class RowLedger(Ledger):
    """Rows in one flat float64 list, which a process without rows can also gather."""

    def __init__(self, measure: Measure, num_groups: NumGroups, num_classes: int | None) -> None:
        super().__init__(measure, num_groups, num_classes)
        self.states = {"rows": ([], "cat"), "columns": (torch.tensor([0, -(1 << 31)]), "max")}

    def add(self, state: State, batch: Batch) -> State:
        ones = torch.ones_like(batch.outputs[:, 0])
        columns = [*batch.groups, *batch.covariates, *(ones if c is None else c for c in (batch.target, batch.weight))]
        table = torch.cat([batch.outputs, *(column.double()[:, None] for column in columns)], 1)
        state["rows"].append(table.flatten())
        # The most and the fewest columns seen, the latter negated so that one reduction serves both.
        most, fewest = state["columns"]
        return {"columns": torch.stack([most.clamp(min=table.shape[1]), fewest.clamp(min=-table.shape[1])])}

    def finish(self, state: State) -> Tensor:
        if not len(state["rows"]):
            return torch.full((), math.nan, dtype=torch.float64, device=state["columns"].device)
        most, fewest = state["columns"].abs().tolist()
        if most != fewest:
            raise ValueError("`covariates` had different numbers of columns in different batches. Pass the same ones.")
        table = (state["rows"] if isinstance(state["rows"], Tensor) else torch.cat(state["rows"])).reshape(-1, most)
        widths = [self.width, len(self.roster.sizes)]
        outputs, groups, covariates, target, weight = table.split([*widths, most - sum(widths) - 2, 1, 1], 1)
        return self.measure.on_rows(
            outputs,
            target if self.reads_target else None,
            groups,
            covariates if self.reads_covariates else None,
            None if (weight == 1).all() else weight,
            self.num_groups,
        )


class SumLedger(Ledger):
    """For each part, the rows' count or weight and the statistic's sums in every (label, group) cell."""

    def __init__(self, measure: Measure, num_groups: NumGroups, num_classes: int | None) -> None:
        super().__init__(measure, num_groups, num_classes)
        self.reads_labels = measure.criterion.reads_labels(self.width)
        self.states = {name: (torch.zeros((), dtype=torch.int64), "sum") for name in ("stray_groups", "stray_labels")}
        for name in ("preds_total", "target_total", "weight_roots", "negative_preds"):
            self.states[name] = (torch.zeros((), dtype=torch.float64), "sum")
        for position, part in enumerate(self._empty_parts(torch.device("cpu"))):
            measure.prepare(part, self.roster)  # refuses a wrong `favorable_label` now
            sums = part.cells.accumulate(self._terms(part.notion, part.sample, torch.zeros(0, self.width).double()))
            self.states[f"counts_{position}"] = (torch.zeros(part.cells.mass.numel(), dtype=torch.int64), "sum")
            self.states[f"weights_{position}"] = (torch.zeros_like(part.cells.mass), "sum")
            self.states[f"sums_{position}"] = (sums.contiguous(), "sum")

    @staticmethod
    def suffices(measure: Measure) -> bool:
        return all(
            isinstance(notion, Parity) and notion.given is None and notion.target_conditioning is None
            for _, notion in measure.criterion.terms
        )

    def _empty_parts(self, device: torch.device) -> list[Part]:
        nobody = torch.zeros(0, dtype=torch.int64, device=device)
        sample = Sample(0, self.width, device, nobody, {}, {}, None)
        return self.measure.criterion.parts(sample, self.attributes([nobody] * len(self.roster.sizes)))

    @staticmethod
    def _terms(notion: Any, sample: Sample, outputs: Tensor) -> Tensor:
        """Numerators and any denominators side by side."""
        numerator, denominator = notion.sample_terms(sample, outputs)
        return numerator if denominator is None else torch.cat([numerator, denominator], -1)

    def add(self, state: State, batch: Batch) -> State:
        outputs, target, weight = batch.outputs, batch.target, batch.weight
        classes = max(self.width, 2)
        codes, stray_groups = self.roster.encode(batch.groups)
        # A sum stays NaN or infinite once it has met such a value.
        checks = {"stray_groups": stray_groups, "preds_total": outputs.sum()}
        if target is not None and self.reads_labels:
            target, checks["stray_labels"] = clamp_codes(target, classes)
        elif target is not None:
            checks["target_total"] = target.sum(dtype=torch.float64)
        if weight is not None:
            checks["weight_roots"] = weight.sqrt().sum()
        if self.measure.refuses_negatives:
            checks["negative_preds"] = outputs.clamp(max=0).sum()
        changed = {name: state[name] + value for name, value in checks.items()}

        sample = Sample(outputs.shape[0], self.width, outputs.device, target, {}, {}, weight)
        position = 0
        for notion, attributes in zip(self.notions, self.attributes(codes), strict=True):
            label = Levels(sample.require_target(), classes) if notion.conditions_on_target else None
            terms = self._terms(notion, sample, outputs)
            for attribute in attributes:
                placement = place(sample, attribute, label)
                if weight is None:
                    name, mass = f"counts_{position}", placement.count()
                else:
                    name, mass = f"weights_{position}", placement.add(torch.ones_like(outputs[:, :1]))
                changed[name] = state[name] + mass
                changed[f"sums_{position}"] = state[f"sums_{position}"] + placement.add(terms)
                position += 1
        return changed

    def finish(self, state: State) -> Tensor:
        self._report_bad_values(state)
        comparisons = []
        for position, empty in enumerate(self._empty_parts(state["sums_0"].device)):
            weights, sums = state[f"weights_{position}"], state[f"sums_{position}"]
            cells = Cells(empty.cells.placement, census=weights + state[f"counts_{position}"].view_as(weights))
            part = self.measure.prepare(replace(empty, cells=cells), self.roster)
            assert isinstance(part.notion, Parity)
            numerator, _ = part.notion.sample_terms(part.sample, sums.new_zeros(0, self.width))
            comparisons.append(part.notion.compare_sums(part, *sums.split(numerator.shape[-1], -1)))
        return self.measure.finish(comparisons)

    def _report_bad_values(self, state: State) -> None:
        if state["stray_groups"]:
            raise ValueError(self.roster.describe_strays(int(state["stray_groups"])))
        if state["stray_labels"]:
            raise ValueError(
                f"`target` must hold the labels 0 to {max(self.width, 2) - 1}, but {int(state['stray_labels'])} "
                "value(s) were missing or something else. Encode the labels from 0, for example `target == 2`."
            )
        for name in ("preds", "target"):
            if not state[f"{name}_total"].isfinite():
                raise ValueError(f"`{name}` had NaN, missing or infinite values. Drop or fill those rows.")
        if not state["weight_roots"].isfinite():
            raise ValueError("`sample_weight` had negative, NaN or infinite values. Use finite weights >= 0.")
        if state["negative_preds"]:
            raise ValueError(NEGATIVE_PREDS)
