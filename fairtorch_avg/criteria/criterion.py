"""What a criterion is: a loss, and a description of what solvers and metrics should measure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..groups import Attribute
from ..inputs import Task, on_device, require_aligned, require_number
from ..sample import Sample, read_outputs
from .part import Part

if TYPE_CHECKING:
    from .base import Notion


class Criterion:
    """A notion of fairness, or a mix such as `DemographicParity() + 0.5 * EqualizedOdds()`."""

    @property
    def terms(self) -> tuple[tuple[float, Notion], ...]:
        raise NotImplementedError

    def __add__(self, other: Criterion) -> Mix:
        return Mix(self.terms + other.terms) if isinstance(other, Criterion) else NotImplemented

    def __mul__(self, factor: float) -> Mix:
        require_number("a criterion's factor", factor, 0, math.inf)
        return Mix(tuple((float(factor) * coefficient, notion) for coefficient, notion in self.terms))

    __rmul__ = __mul__

    def for_head(self, task: Task, output: str | None = None, favorable_label: int | None = None) -> Criterion:
        """This criterion with what a head knows filled in."""
        return Mix(tuple((factor, notion.for_head(task, output, favorable_label)) for factor, notion in self.terms))

    def stated_task(self) -> Task | None:
        """The task, for use without a head. Notions that read the target must state it."""
        tasks = {notion.task for _, notion in self.terms} - {None}
        if len(tasks) > 1:
            raise ValueError(f"The parts of this mix state different tasks: {sorted(map(str, tasks))}. Use one.")
        for _, notion in self.terms:
            if not tasks and notion.needs_task:
                raise ValueError(
                    f"{type(notion).__name__} needs `task` when it is used without a head. "
                    'Pass task="binary", "multiclass" or "regression".'
                )
        return tasks.pop() if tasks else None

    def reads_labels(self, width: int) -> bool:
        """Whether the target must hold class labels, stated task or not, for outputs of this width."""
        return any(
            notion.reads_target and (width > 1 or notion.task == "binary" or "regression" not in notion.tasks)
            for _, notion in self.terms
        )

    def parts(self, sample: Sample, attributes: Sequence[Sequence[Attribute]] | None = None) -> list[Part]:
        """One part per notion and attribute. `attributes`, one list per term, replaces those of the sample."""
        if sample.covariates and all(notion.given is None for _, notion in self.terms):
            raise ValueError(
                "`covariates` were passed, but the criterion does not condition on them. "
                "Give it `given=Discrete()`, `Buckets(...)` or `Kernel()`, or leave them out."
            )
        parts: list[Part] = []
        for term, (coefficient, notion) in enumerate(self.terms):
            found = sample.attributes(notion.grouping) if attributes is None else attributes[term]
            label, axes = notion.lay_out(sample)
            for attribute in found:
                name = type(notion).__name__ + (f"({attribute.name})" if len(found) > 1 else "")
                if any(part.name == name for part in parts):
                    name += f" {term + 1}"
                parts.append(notion.part(name, coefficient, sample, attribute, label, axes))
        return parts

    def read_sample(
        self, preds: Any, target: Any, groups: Any, covariates: Any = None, sample_weight: Any = None
    ) -> tuple[Tensor, Sample]:
        """Checked `(n, width)` outputs and their rows, for use without a head."""
        task = self.stated_task()
        require_aligned(preds=preds, target=target, groups=groups, covariates=covariates, sample_weight=sample_weight)
        outputs = read_outputs(preds, task)
        if task is None and self.reads_labels(outputs.shape[1]):
            task = "binary" if outputs.shape[1] == 1 else "multiclass"
        return outputs, Sample.read(outputs, target, groups, covariates, sample_weight, task=task)

    def read(
        self, preds: Any, target: Any, groups: Any, covariates: Any = None, sample_weight: Any = None
    ) -> tuple[Tensor, list[Part]]:
        """Checked `(n, width)` outputs and the parts on their rows. No parts if the rows have no weight."""
        outputs, sample = self.read_sample(preds, target, groups, covariates, sample_weight)
        return outputs, self.standalone().parts(sample) if sample.total > 0 else []

    def standalone(self, favorable_label: int | None = None) -> Criterion:
        """This criterion with its stated task, if any, given to every part."""
        task = self.stated_task()
        return self if task is None else self.for_head(task, None, favorable_label)

    def __call__(
        self, preds: Any, target: Any, groups: Any, covariates: Any = None, sample_weight: Any = None
    ) -> Tensor:
        """The penalty as a differentiable loss. A batch in which no two groups can be compared gives 0."""
        outputs, parts = self.read(preds, target, groups, covariates, sample_weight)
        # The commonest loss widens its values out of autograd's sight, which saves a cast each way in both passes.
        values = outputs if len(parts) == 1 and parts[0].notion.is_prediction else outputs.double()
        found = [(part.coefficient, part.notion.loss(part, values)) for part in parts if part.has_pairs]
        losses = [loss if coefficient == 1 else coefficient * loss for coefficient, loss in found]
        loss = sum(losses[1:], losses[0]) if losses else outputs.double().sum() * 0
        loss = loss.type_as(outputs)
        return on_device(loss, preds.device) if isinstance(preds, Tensor) else loss


@dataclass(frozen=True)
class Mix(Criterion):
    """A weighted sum of notions. Build one with `+` and `*`."""

    summands: tuple[tuple[float, Notion], ...]

    @property
    def terms(self) -> tuple[tuple[float, Notion], ...]:
        return self.summands
