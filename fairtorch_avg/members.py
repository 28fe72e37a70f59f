"""What a head averages: the backbones, then constants, correctors, per-group members and ramps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .ramps import Ramps, own_ramps
from .sample import ALL, Rows, take

_FARTHEST_FLOAT32 = 250  # spans between the constants, each of four standard deviations


class MemberInputs(NamedTuple):
    """`preds` is `(n, backbones, width)`, `correctors` `(n, J)` and `indicators` `(n, groups)`."""

    preds: Tensor
    correctors: Tensor | None = None
    indicators: Tensor | None = None


class RampTables(NamedTuple):
    """The base score's coefficients, `Ramps.table`, and each line's or ramp's place in that table."""

    base: Tensor
    shapes: Tensor
    group: Tensor
    slot: Tensor

    def to(self, device: torch.device) -> RampTables:
        return RampTables(*(values.to(device) for values in self))


@dataclass(frozen=True)
class Features:
    """The float64 values of which every member is a linear function, measured from `origin`.

    `vector` is `(n, A, width)`. `scalar` is `(n, B - 1)`; with a leading 1, each of its columns acts on every
    class separately. So there are `A + B * width` features, and many classes need no dense matrix.
    """

    vector: Tensor
    scalar: Tensor | None
    origin: float

    def scores(self, coefficients: Tensor) -> Tensor:
        """`(heads, n, width)` from `(heads, features)`."""
        _, count, width = self.vector.shape
        on_vector, on_one, on_scalar = coefficients.tensor_split([count, count + width], 1)
        offset = on_one + self.origin if self.origin else on_one
        if width == 1:
            scores = torch.addmm(offset, on_vector, self.vector[..., 0].T)
            return (scores if self.scalar is None else scores.addmm_(on_scalar, self.scalar.T))[..., None]
        scores = torch.einsum("la,naw->lnw", on_vector, self.vector) + offset[:, None]
        return scores if self.scalar is None else scores + self.scalar @ on_scalar.unflatten(1, (-1, width))

    def with_one(self) -> Tensor:
        """`(n, B)`: the scalar features after a column of ones."""
        ones = self.vector.new_ones(len(self.vector), 1)
        return ones if self.scalar is None else torch.cat([ones.T, self.scalar.T]).T

    def along(self, direction: Tensor) -> Tensor:
        """`(n, features)`: how each feature moves the scores along each row's `(n, width)` direction."""
        on_vector = (self.vector * direction[:, None]).sum(-1)
        return torch.cat([on_vector, (self.with_one()[:, :, None] * direction[:, None]).flatten(1)], 1)

    def __getitem__(self, rows: Rows) -> Features:
        return Features(self.vector[rows], None if self.scalar is None else self.scalar[rows], self.origin)


@dataclass(frozen=True)
class Members:
    """The members of a head. `low` and `high` are the constants of a binary or regression task.

    For one score per row, a corrector column or group indicator `q` is the member `low + q * (high - low)`. For
    several classes it gives a member per class, which moves from the uniform vector to that class as `q` rises.
    A group's next member is the mean backbone inside the group, and `low` (or uniform) outside it. Each line and
    ramp of `ramps` is another `q`, which is 0 outside its group.
    """

    backbones: tuple[str, ...]
    width: int
    constants: bool
    correctors: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    low: float = 0.0
    high: float = 1.0
    ramps: Ramps | None = None

    def around(self, mean: float, deviation: float) -> Members:
        """With constants that bracket a regression target, in its own units."""
        reach = 2 * (deviation or abs(mean) or 1.0)
        return replace(self, low=mean - reach, high=mean + reach)

    @property
    def origin(self) -> float:
        return self.low if self.width == 1 else 1 / self.width

    @property
    def outgrow_float32(self) -> bool:
        """Whether the target lies so far from zero, for its spread, that rounding the outputs would move a gap."""
        return abs(self.low) > _FARTHEST_FLOAT32 * (self.high - self.low)

    @cached_property
    def names(self) -> tuple[str, ...]:
        classes = [""] if self.width == 1 else [f" class {label}" for label in range(self.width)]
        constants = [" low", " high"] if self.width == 1 else classes
        return (
            *self.backbones,
            *(f"constant{suffix}" for suffix in constants if self.constants),
            *(f"{name}{suffix}" for name in self.correctors for suffix in classes),
            *(f"group {name}{suffix}" for name in self.groups for suffix in classes),
            *(f"group {name} x mean" for name in self.groups),
            *(self.ramps.names(self.groups) if self.ramps else ()),
        )

    def bending(self, group: int) -> list[int]:
        """The positions of a group's indicator, line and ramps."""
        assert self.ramps is not None
        plain, counts = len(self.ramps.base), [len(knots) for knots in self.ramps.knots]
        start = plain + sum(counts[:group])
        return [plain - 2 * len(self.groups) + group, *range(start, start + counts[group])]

    @cached_property
    def ramp_tables(self) -> RampTables:
        assert self.ramps is not None
        with torch.inference_mode(False):  # or no gradient could pass through a head that was fitted in that mode
            table = self.ramps.table()
            base = table.new_tensor([self.ramps.base]) @ replace(self, ramps=None).loading
            return RampTables(base, table, *table[1].nonzero().T)

    @cached_property
    def loading(self) -> Tensor:
        """`(members, features)`: each member's coefficients."""
        backbones, groups, width = len(self.backbones), len(self.groups), self.width
        step = torch.eye(width, dtype=torch.float64)
        step = step * (self.high - self.low) if width == 1 else step - 1 / width
        steps = [step] * (1 + len(self.correctors) + groups)
        table = torch.block_diag(torch.eye(backbones + groups, dtype=torch.float64), *steps)
        own, products, constants, extras = table.tensor_split(
            [backbones, backbones + groups, backbones + groups + width]
        )
        if width == 1:
            constants = torch.cat([torch.zeros_like(constants), constants])
        plain = torch.cat([own, constants if self.constants else constants[:0], extras, products])
        return torch.block_diag(plain, *[step] * (len(self.names) - len(plain)))

    @cached_property
    def values_per_row(self) -> int:
        """The size of one row's `Features`, with the leading 1."""
        vectors = len(self.backbones) + len(self.groups)
        return vectors * self.width + (self.loading.shape[1] - vectors) // self.width

    def features(self, inputs: MemberInputs, rows: Rows = ALL) -> Features:
        plain = self.plain_features(inputs, rows)
        if self.ramps is None:
            return plain
        assert plain.scalar is not None
        tables, indicators = self.ramp_tables.to(plain.scalar.device), plain.scalar[:, -len(self.groups) :]
        own = own_ramps(plain.scores(tables.base)[0], indicators, tables.shapes)
        ramps = own.T[tables.slot] * indicators.T[tables.group]
        return Features(plain.vector, torch.cat([plain.scalar.T, ramps]).T, self.origin)

    def plain_features(self, inputs: MemberInputs, rows: Rows = ALL) -> Features:
        """Those that come before any ramps."""
        vector = take(inputs.preds, rows).double()
        if self.origin:
            vector = vector - self.origin
        scalars = [
            take(values, rows).double() for values in (inputs.correctors, inputs.indicators) if values is not None
        ]
        if inputs.indicators is not None:
            # With the rows last, each of these steps is several times as fast.
            alone = vector.transpose(0, 1).contiguous()
            vector = torch.cat([alone, scalars[-1].T[:, :, None] * alone.mean(0)]).transpose(0, 1)
        scalar = torch.cat(scalars, 1) if len(scalars) > 1 else scalars[0] if scalars else None
        return Features(vector, scalar, self.origin)


def project_to_simplex(values: Tensor) -> Tensor:
    """The nearest nonnegative vectors that sum to one, along the last axis."""
    ordered = values.detach().sort(-1, descending=True).values
    count = torch.arange(1, values.shape[-1] + 1, dtype=values.dtype, device=values.device)
    kept = values >= ((ordered.cumsum(-1) - 1) / count).amax(-1, keepdim=True)
    # The shift is found again from the kept entries, so that gradients pass through it without the sort.
    shift = ((values * kept).sum(-1, keepdim=True) - 1) / kept.sum(-1, keepdim=True)
    return (values - shift).clamp(min=0)


def finish_scores(scores: Tensor, output: str | None, cutoff: Tensor | float) -> Tensor:
    """What a head returns for `(..., width)` scores, in the same shape: decisions are booleans, one per class."""
    if output == "score":
        return scores
    if scores.shape[-1] == 1:
        return scores > cutoff if output == "decision" else scores.clamp(0, 1)
    if output == "probability":
        return project_to_simplex(scores)
    return scores.argmax(-1, keepdim=True) == torch.arange(scores.shape[-1], device=scores.device)
