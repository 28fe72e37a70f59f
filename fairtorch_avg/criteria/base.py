"""What a criterion is: a loss, and a description of what solvers and metrics should measure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..groups import GROUPINGS, Attribute, Grouping
from ..inputs import TASKS, Task, require_aligned, require_choice, require_number
from ..sample import Sample, read_outputs
from .cells import Cells, divide
from .conditioning import Conditioning, Kernel, Levels, Positions
from .contrast import Distances, Means, Scope, pairs
from .part import Part
from .placement import place

Statistic = Tensor | tuple[Tensor, Tensor]
MAX_COMPARISONS = 20_000_000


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
        precise = outputs.double()
        losses = [part.coefficient * part.notion.loss(part, precise) for part in parts if part.has_pairs]
        loss = sum(losses[1:], losses[0]) if losses else precise.sum() * 0
        return loss.to(outputs.dtype).to(preds.device if isinstance(preds, Tensor) else outputs.device)


@dataclass(frozen=True)
class Mix(Criterion):
    """A weighted sum of notions. Build one with `+` and `*`."""

    summands: tuple[tuple[float, Notion], ...]

    @property
    def terms(self) -> tuple[tuple[float, Notion], ...]:
        return self.summands


@dataclass(frozen=True, kw_only=True)
class Notion(Criterion):
    """Something that should be the same for all groups within each stratum.

    Args:
        given: How to condition on `covariates`: one conditioning for all columns, or a list with one each.
        grouping: How to read several group columns.
        task: Supplied by a head. On its own, a notion that reads the target requires it.
        unbiased: As a loss, subtract the sampling variance that inflates a squared difference.
    """

    given: Conditioning | Sequence[Conditioning] | None = None
    grouping: Grouping | None = None
    task: Task | None = None
    unbiased: bool = True

    tasks: ClassVar[tuple[str, ...]] = TASKS
    conditions_on_target: ClassVar[bool] = False
    constant_is_fair: ClassVar[bool] = False
    is_prediction: ClassVar[bool] = False  # the statistic is the prediction itself, so linear in the weights
    has_ratio: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_choice("grouping", self.grouping, (None, *GROUPINGS))
        require_choice("task", self.task, (None, *TASKS))
        if self.task not in (None, *self.tasks):
            raise ValueError(
                f"{type(self).__name__} is not defined for task={self.task!r}, only for "
                f"{' and '.join(self.tasks)}. Choose another criterion."
            )
        if isinstance(self.given, list):
            object.__setattr__(self, "given", tuple(self.given))
        if not all(isinstance(conditioning, Conditioning) for conditioning in self.conditionings):
            raise TypeError(f"`given` must be Discrete(), Buckets(...), Kernel() or a list of them; got {self.given!r}.")

    @property
    def terms(self) -> tuple[tuple[float, Notion], ...]:
        return ((1.0, self),)

    @property
    def conditionings(self) -> tuple[Conditioning, ...]:
        if self.given is None:
            return ()
        return tuple(self.given) if isinstance(self.given, Sequence) else (self.given,)

    @property
    def needs_task(self) -> bool:
        return self.conditions_on_target

    @property
    def reads_target(self) -> bool:
        return self.conditions_on_target or not self.is_prediction

    @property
    def exponent(self) -> float:
        """The power of the difference between groups in the penalty."""
        return 2

    @property
    def labels(self) -> tuple[int, ...] | None:
        """The class labels within which groups are compared, if not all."""
        return None

    @property
    def target_conditioning(self) -> Conditioning | None:
        """How a continuous target is held fixed, if it is."""
        return Kernel() if self.conditions_on_target and self.task == "regression" else None

    def for_head(self, task: Task, output: str | None = None, favorable_label: int | None = None) -> Self:
        if self.task not in (None, task):
            raise ValueError(f"{type(self).__name__} has task={self.task!r} but the head has task={task!r}. Use one.")
        return self if self.task == task else replace(self, task=task)

    def covariate_columns(self, sample: Sample) -> list[tuple[Conditioning, Any, str]]:
        """Each column of the covariates with its conditioning and its name in messages."""
        if self.given is None:
            return []
        each = self.conditionings * (1 if isinstance(self.given, Sequence) else len(sample.covariates))
        if not sample.covariates or len(each) != len(sample.covariates):
            raise ValueError(
                f"`given` has {len(self.conditionings)} conditioning(s) but `covariates` has "
                f"{len(sample.covariates)} column(s). Pass `covariates` with one column for each."
            )
        return [
            (conditioning, column, "covariates" if len(each) == 1 else f"covariates[{name!r}]")
            for conditioning, (name, column) in zip(each, sample.covariates.items(), strict=True)
        ]

    def lay_out(self, sample: Sample) -> tuple[Levels | None, list[Levels | Positions]]:
        """The rows' class labels, if those are held fixed, and their place along every other conditioning."""
        columns = self.covariate_columns(sample)
        label = None
        if self.target_conditioning is not None:
            columns.append((self.target_conditioning, sample.require_target(), "target"))
        elif self.conditions_on_target:
            label = Levels(sample.require_target().long(), max(sample.width, 2))
        dimensions = sum(isinstance(conditioning, Kernel) for conditioning, _, _ in columns)
        return label, [conditioning.lay_out(column, name, sample, dimensions) for conditioning, column, name in columns]

    def part(
        self,
        name: str,
        coefficient: float,
        sample: Sample,
        attribute: Attribute,
        label: Levels | None,
        axes: Sequence[Levels | Positions],
    ) -> Part:
        placement = place(sample, attribute, label, axes)
        labels, strata, groups = placement.shape
        if labels * strata * math.comb(groups, 2) * sample.width > MAX_COMPARISONS:
            raise ValueError(
                f"{name} would compare {groups} groups in {labels * strata:,} strata for {sample.width} output(s): "
                f"over the limit of {MAX_COMPARISONS:,} comparisons. Use fewer groups or coarser `Buckets`."
            )
        covered = torch.ones(labels, groups, dtype=torch.bool, device=sample.device)
        if self.labels is not None:
            require_choice("label", max(self.labels), range(labels))
            covered[[other for other in range(labels) if other not in self.labels]] = False
        return Part(name, coefficient, self, sample, attribute, label, Cells(placement, sample.rows_per_weight), covered)

    def compare(self, part: Part, outputs: Tensor) -> Distances:
        """Compare the groups on `(..., n, width)` outputs."""
        raise NotImplementedError

    def loss(self, part: Part, outputs: Tensor) -> Tensor:
        return self.compare(part, outputs).penalty()


@dataclass(frozen=True, kw_only=True)
class Parity(Notion):
    """The mean of a per-row statistic is equal across groups. Subclass it and write `statistic`."""

    def statistic(self, preds: Tensor, target: Tensor) -> Statistic:
        """Each row's value, or its numerator and denominator.

        `preds` is `(..., n, width)` and `target` is `(n, width)`, one-hot for a multiclass task; otherwise
        `width` is 1. Return `(..., n, K)`: each of the `K` columns is compared by itself.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `statistic(self, preds, target)`.")

    @property
    def pools_columns(self) -> bool:
        """Whether the columns are strata, to be averaged by the weight of their denominators."""
        return False

    def terms_of(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """The statistic as a numerator and an optional denominator, both `(..., n, K)`."""
        value = self.statistic(preds, target)
        terms = torch.broadcast_tensors(*(value if isinstance(value, tuple) else [value]), preds[..., :1])[:-1]
        return terms[0].to(preds.dtype), terms[1].to(preds.dtype) if len(terms) > 1 else None

    def row_terms(self, part: Part, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.sample_terms(part.sample, outputs)

    def sample_terms(self, sample: Sample, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.is_prediction:
            return outputs, None
        return self.terms_of(outputs, sample.outcomes() if self.reads_target else outputs.new_zeros(()))

    def compare(self, part: Part, outputs: Tensor) -> Means:
        numerator, denominator = self.row_terms(part, outputs)
        return self.compare_sums(part, part.cells.sums(numerator), None if denominator is None else part.cells.sums(denominator))

    def compare_sums(self, part: Part, numerator: Tensor, denominator: Tensor | None = None) -> Means:
        """Compare the groups given the cells' local sums."""
        favorable = part.favorable_label if self.is_prediction else None
        if denominator is None:
            return Means(divide(numerator, part.cells.mass), part.scope, self.exponent, favorable)
        means, share = divide(numerator, denominator), part.cells.share[..., None]
        support = part.cells.support(denominator.detach())
        if self.pools_columns:
            columns = denominator.sum(-2)
            share = (share * divide(columns, columns.sum(-1, keepdim=True))).flatten(-2)[..., None]
            means, support = (t.transpose(-1, -2).flatten(-3, -2)[..., None] for t in (means, support))
        return Means(means, Scope(support, share, part.included), self.exponent)

    def loss(self, part: Part, outputs: Tensor) -> Tensor:
        if not self.unbiased or self.exponent != 2 or self.pools_columns:
            return super().loss(part, outputs)
        cells = part.cells
        numerator, denominator = self.row_terms(part, outputs)
        mass = cells.mass if denominator is None else cells.sums(denominator)
        overlap = part.attribute.indicators() if part.attribute.codes.shape[1] > 1 else None
        scatter, squares = cells.residual_products(numerator, denominator, overlap)
        shared: Tensor | float = 0.0
        if overlap is not None:
            covariance = divide(scatter, mass[..., None, :] * mass[..., None, :, :] - squares)
            first, second = torch.triu_indices(overlap.shape[1], overlap.shape[1], 1, device=mass.device)
            shared = covariance[..., first, second, :]
            scatter, squares = (t.diagonal(dim1=-3, dim2=-2).transpose(-1, -2) for t in (scatter, squares))
        # A cell with one row has no variance to estimate, so it is left out.
        distinct = mass.square() - squares
        several = distinct.detach() > 1e-9 * squares.detach()
        scope = Scope(cells.support(mass.detach()) * several, cells.share[..., None], part.included)
        differences = torch.sub(*pairs(divide(cells.sums(numerator), mass)))
        noise = torch.add(*pairs(divide(scatter, distinct * several))) - 2 * shared
        return (scope.penalty_weights * (differences.square() - noise)).sum()

    def noise_floor(self, part: Part, outputs: Tensor) -> Tensor:
        """The gap to expect from sampling alone, were the groups alike within each stratum."""
        cells = part.cells
        numerator, denominator = self.row_terms(part, outputs)
        mass = cells.mass if denominator is None else cells.sums(denominator)
        scatter, squares = cells.residual_products(numerator, denominator, None)
        spread = divide(squares, mass.square())
        pooled = divide(scatter.sum(-2, keepdim=True), (squares * (1 - spread)).sum(-2, keepdim=True))
        deviation = (pooled * spread).clamp(min=0).sqrt()
        # Draws go to groups by their rank in noise, so that names do not matter.
        rank = deviation.argsort(-2).argsort(-2)
        draws = max(min(2000, 500_000 // (deviation.numel() * deviation.shape[-2])), 2)
        noise = torch.randn(draws, *deviation.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        noise = noise.to(deviation.device).gather(-2, rank.expand_as(noise)) * deviation
        return self.compare_sums(part, noise * mass, None if denominator is None else mass).gap().mean()
