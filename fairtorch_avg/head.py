"""The module that users ship."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .head_state import HeadState
from .inputs import Task, require_aligned
from .member_inputs import check_member_inputs, read_member_inputs
from .members import MemberInputs, finish_scores, project_to_simplex
from .models import Models
from .options import HeadOptions, Output
from .predictions import read_preds
from .scorer import Scorer
from .summary import Summary

ModelList = Sequence[Any] | Mapping[str, Any] | nn.ModuleList | nn.ModuleDict


class FairAveragingHead(nn.Module):
    """A weighted average of frozen models, with weights that sum to one.

    Fit it with `FairAveragingModule`, or get one from `ParetoFront.select`. The models stay outside its
    `state_dict`, follow it between devices, and keep their own precision and mode.

    Args:
        backbones: Modules, callables, estimators or `Backbone`s, in a list or by name. `None` gives a head whose
            input is the matrix of their outputs.
        task: `"binary"`, `"multiclass"` (with `num_classes`) or `"regression"`.
        output: For a classifier, what is returned and made fair: `"decision"`, `"probability"` or `"score"`.
        threshold: The cut-off `t` of binary decisions. The error is `2 * (t * FP + (1 - t) * FN) / n`.
        positive_rate: Instead of `threshold`, the share of decisions that are 1.
        from_logits: Whether the backbones return logits.
        constants: Add constant members, which free the scale and offset. `False` is the paper's head.
        correctors: Models that predict the group, or group and label, from the inputs; see `train_corrector`.
        group_aware: Add per-group members. The call becomes `head(inputs, groups)`.
        nonnegative: Keep the weights on the simplex.
    """

    free_weights: nn.Parameter | None

    def __init__(
        self,
        backbones: ModelList | None,
        *,
        task: Task,
        output: Output | None = None,
        num_classes: int | None = None,
        threshold: float = 0.5,
        positive_rate: float | None = None,
        from_logits: bool = False,
        constants: bool = True,
        correctors: ModelList = (),
        group_aware: bool = False,
        nonnegative: bool = False,
    ) -> None:
        super().__init__()
        self.options = HeadOptions(
            task=task,
            output=output,
            num_classes=num_classes,
            threshold=threshold,
            positive_rate=positive_rate,
            from_logits=from_logits,
            constants=constants,
            group_aware=group_aware,
            nonnegative=nonnegative,
        )
        if backbones is None and len(correctors):
            raise ValueError("`correctors` were passed without `backbones`. Pass both, or neither.")
        self.models = None if backbones is None else Models(backbones, correctors, self.options)
        self.verify = True
        self.register_parameter("free_weights", None)
        self._state: HeadState | None = None
        self._scorer: Scorer | None = None
        self._device = torch.device("cpu")
        self._basis: Tensor | None = None

    @classmethod
    def from_state(
        cls, state: HeadState, backbones: ModelList | None = None, correctors: ModelList = (), verify: bool = True
    ) -> Self:
        head = cls(backbones, correctors=correctors, **asdict(state.layout.options))
        head.verify = verify
        if head.models is not None:
            head.models.match(state.layout, verify)
        head.adopt(state)
        return head

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        backbones: ModelList | None = None,
        *,
        correctors: ModelList = (),
        verify: bool = True,
    ) -> Self:
        """Read what `save` wrote. Without `backbones` this gives the combiner.

        Models other than those that the head was fitted on are refused, unless `verify=False`.
        """
        return cls.from_state(HeadState.read(path), backbones, correctors, verify)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a small JSON file that holds no data rows and none of the models."""
        self.state.write(path)

    @property
    def is_fitted(self) -> bool:
        return self._state is not None

    def _fitted(self) -> HeadState:
        if self._state is None:
            raise RuntimeError(
                "This head has no weights yet. Fit it with `Trainer.fit(FairAveragingModule(head, criterion, "
                "max_gap=...), ...)`, or, after a fit without a goal, call `module.select(...)`."
            )
        return self._state

    @property
    def state(self) -> HeadState:
        state = self._fitted()
        return state if self.free_weights is None else replace(state, weights=tuple(self.weights.tolist()), record={})

    def adopt(self, state: HeadState) -> None:
        """Take on a fit, all at once."""
        self._scorer = Scorer(state.layout.members, state.weights, self._device)
        self._state, self.options = state, state.layout.options
        self.free_weights = self._basis = None

    @property
    def members(self) -> tuple[str, ...]:
        """The names of all that is averaged: the backbones, then any extras."""
        return self._fitted().layout.members.names

    @property
    def weights(self) -> Tensor:
        """One float64 entry per member. They sum to one."""
        weights = torch.tensor(self._fitted().weights, dtype=torch.float64)
        if self.free_weights is None:
            return weights
        step = self.free_weights.double()
        weights = weights.to(step.device) + (step if self._basis is None else self._basis.to(step.device) @ step)
        return project_to_simplex(weights) if self.options.nonnegative else weights - (weights.sum() - 1) / len(weights)

    @property
    def cutoff(self) -> float:
        """A binary decision is 1 where the score exceeds this."""
        return self._fitted().cutoff

    def unfreeze(self, basis: Tensor | None = None) -> Self:
        """Make the weights trainable, from where they are, through the parameter `free_weights`.

        They keep their constraint under any optimizer. `basis`, `(members, k)`, sets the directions they move in.
        """
        state = self.state
        self.adopt(state)
        size = len(state.weights) if basis is None else basis.shape[1]
        self._basis, self.free_weights = (
            basis,
            nn.Parameter(torch.zeros(size, dtype=torch.float64, device=self._device)),
        )
        self._scorer = None
        return self

    def freeze(self) -> Self:
        """Fix the weights where they are."""
        self.adopt(self.state)
        return self

    def summary(self) -> Summary:
        """Each group's rate and error before and after, on the calibration rows."""
        if not self.state.record:
            raise RuntimeError("These weights were trained outside a fit, so there is no summary. Use `audit`.")
        return Summary(self.state.record)

    def combiner(self) -> FairAveragingHead:
        """This head without its models. It takes their raw outputs, as a matrix or a list."""
        return FairAveragingHead.from_state(self.state)

    def predictions(self, inputs: Any) -> tuple[Tensor, list[Tensor]]:
        """Run the models: `(n, backbones, width)` predictions and each corrector's columns, values unchecked."""
        if self.models is None:
            raise ValueError("This head has no `backbones` to run. Build it with them, or use `fit_front`.")
        outputs, correctors = self.models.run(inputs)
        return read_preds(outputs, self.options, self.models.logits), correctors

    def member_inputs(self, inputs: Any, groups: Any = None, *, correctors: Any = None) -> MemberInputs:
        layout = self._fitted().layout
        if layout.coding is not None or correctors is not None or not isinstance(inputs, Tensor):
            require_aligned(inputs=inputs, groups=groups if layout.coding else None, correctors=correctors)
        if self.models is None:
            return read_member_inputs(layout, inputs, correctors, groups)
        if correctors is not None:
            raise ValueError("This head runs its own models, so it takes no `correctors` values. Leave them out.")
        preds, columns = self.predictions(inputs)
        joined = torch.cat([column.to(preds.device) for column in columns], 1) if columns else None
        return check_member_inputs(layout, preds, joined, groups)

    def _scores(self, values: MemberInputs) -> Tensor:
        if self._scorer is not None:
            return self._scorer(values)
        members, device = self._fitted().layout.members, values.preds.device
        return members.features(values).scores(self.weights.to(device)[None] @ members.loading.to(device))[0]

    def _returned(self, values: Tensor, dtype: torch.dtype, inputs: Any) -> Tensor:
        values = values.squeeze(-1) if values.shape[-1] == 1 else values
        if isinstance(inputs, Tensor) and inputs.is_mps:
            return values.to(dtype=dtype).to(inputs.device)
        return (
            values
            if dtype is torch.float32 and self._fitted().layout.members.outgrow_float32
            else values.to(dtype=dtype)
        )

    def score(self, inputs: Any, groups: Any = None, *, correctors: Any = None) -> Tensor:
        """The linear combination of the members, before any clipping or cut-off."""
        values = self.member_inputs(inputs, groups, correctors=correctors)
        return self._returned(self._scores(values), values.preds.dtype, inputs)

    def contributions(self, inputs: Any, groups: Any = None, *, correctors: Any = None) -> Tensor:
        """Each member's part of the score: `(n, members)`, or `(n, members, classes)`."""
        values = self.member_inputs(inputs, groups, correctors=correctors)
        members, device = self._fitted().layout.members, values.preds.device
        alone = members.features(values).scores(members.loading.to(device)).transpose(0, 1)
        return self._returned(alone * self.weights.to(device)[:, None], values.preds.dtype, inputs)

    def forward(self, inputs: Any, groups: Any = None, *, correctors: Any = None) -> Tensor:
        """Decisions (int64), probabilities or scores. `groups` is read only by a group-aware head.

        Unusable rows raise. In a compiled or exported graph they give NaN, or the decision -1.
        """
        values = self.member_inputs(inputs, groups, correctors=correctors)
        scores, decides = self._scores(values), self.options.output == "decision"
        outputs = finish_scores(scores, self.options.output, self.cutoff)
        if decides and scores.shape[-1] > 1:
            outputs = outputs.long().argmax(-1, keepdim=True)
        if torch.compiler.is_compiling():
            unusable = scores.isnan().any(-1, keepdim=True)
            outputs = torch.where(unusable, -1, outputs.long()) if decides else torch.where(unusable, math.nan, outputs)
        return self._returned(outputs, torch.int64 if decides else values.preds.dtype, inputs)

    def get_extra_state(self) -> dict[str, Any] | None:
        return None if self._state is None else self.state.to_dict()

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        if state is None:
            self._state = self._scorer = self.free_weights = None
            return
        restored = HeadState.from_dict(state)
        if restored.layout.options != self.options:
            saved, own = asdict(restored.layout.options), asdict(self.options)
            differences = [f"{name}={value!r}" for name, value in saved.items() if own[name] != value]
            raise ValueError(f"The saved head has {', '.join(differences)}. Build this head with the same options.")
        if self.models is not None:
            self.models.match(restored.layout, self.verify)
        parameter, basis = self.free_weights, self._basis
        self.adopt(restored)
        if parameter is not None:
            # An optimizer may hold the parameter, so it stays, as a step of zero from the loaded weights.
            parameter.data.zero_()
            self.free_weights, self._basis, self._scorer = parameter, basis, None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # The extra state holds the weights themselves, whether or not either head is trainable.
        state_dict.pop(prefix + "free_weights", None)
        if self.free_weights is not None:
            state_dict[prefix + "free_weights"] = self.free_weights.detach()
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow moves and ignore casts: weights such as (37.3, -36.1, -0.2) do not survive half precision.
        # A tensor on another device tells `.cpu()` from a cast; it has no data to copy, so a move raises.
        device = fn(torch.empty(0)).device
        try:
            if fn(torch.empty(0, device="meta")).is_meta:
                return self
        except NotImplementedError:
            pass
        except RuntimeError:  # `share_memory`, which is no move either
            return super()._apply(fn, recurse)
        if self.models is not None:
            self.models.move(device)
        self._device = torch.device("cpu") if device.type == "mps" else device
        if self._scorer is not None:
            self.adopt(self._fitted())
        return super()._apply(lambda tensor: tensor.to(self._device), recurse)

    def extra_repr(self) -> str:
        fitted = f"{len(self.members)} members" if self.is_fitted else "not fitted"
        return f"task={self.options.task!r}, output={self.options.output!r}, {fitted}"
