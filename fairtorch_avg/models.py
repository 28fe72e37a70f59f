"""A head's backbones and correctors, run together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .backbones import Backbone, fingerprint
from .freezing import run_frozen
from .head_state import Layout
from .inputs import list_labels
from .layers import recording
from .options import HeadOptions
from .predictions import read_corrector


def _by_name(models: Any, kind: str) -> dict[str, Backbone]:
    if not isinstance(models, Mapping | Sequence | nn.ModuleDict | nn.ModuleList) or isinstance(models, str):
        raise TypeError(f"`{kind}s` must be a list or a dict of models; got {type(models).__name__}. Put it in a list.")
    if isinstance(models, Mapping | nn.ModuleDict):
        named = list(models.items())
    else:
        named = [(f"{kind} {index}", model) for index, model in enumerate(models)]
    return {str(name): model if isinstance(model, Backbone) else Backbone(model) for name, model in named}


class Models:
    """Not an `nn.Module`, on purpose: a Trainer must not cast, train, wrap or checkpoint the user's models."""

    def __init__(self, backbones: Any, correctors: Any, options: HeadOptions) -> None:
        self.backbones, self.correctors = _by_name(backbones, "backbone"), _by_name(correctors, "corrector")
        if not self.backbones:
            raise ValueError("`backbones` is empty. Pass at least one trained model.")
        self.named = hasattr(backbones, "items")
        self.classifies = options.task != "regression"
        for name, backbone in self.backbones.items():
            if self.classifies:
                backbone.require_classes(name, max(options.width, 2))
            elif backbone.from_logits:
                raise ValueError(
                    f"Backbone {name!r} has from_logits=True, but a regression has no logits. Leave it out."
                )
        self.logits = tuple(backbone.returns_logits(options.from_logits) for backbone in self.backbones.values())
        self.all = [net for model in self._everyone for net in model.nets]
        sources = {index: getattr(c.model, "source", None) for index, c in enumerate(self.correctors.values())}
        self.layers = {index: self._layer(*source) for index, source in sources.items() if isinstance(source, tuple)}

    @property
    def _everyone(self) -> tuple[Backbone, ...]:
        return (*self.backbones.values(), *self.correctors.values())

    def _layer(self, digest: str, name: str) -> nn.Module:
        for backbone in self.backbones.values():
            if fingerprint(backbone) == digest:
                return backbone.layer(name)
        raise ValueError(
            f"A corrector reads layer {name!r} of a model that is not among `backbones`, or has changed since. "
            "Add that model, or train the corrector again."
        )

    def run(self, inputs: Any) -> tuple[list[Tensor], list[Tensor]]:
        """Each backbone's raw output and each corrector's probabilities. Every model runs once."""
        if torch.compiler.is_dynamo_compiling() and (self.layers or self._has_estimator):
            # `torch.compile` can trace neither new hooks nor scikit-learn.
            return torch.compiler.disable(run_frozen)(self.all, self._run, inputs)
        return run_frozen(self.all, self._run, inputs)

    @property
    def _has_estimator(self) -> bool:
        return any(model.is_estimator for model in self._everyone)

    def _run(self, inputs: Any) -> tuple[list[Tensor], list[Tensor]]:
        if self.layers:
            with recording(self.layers) as features:
                outputs = self._run_backbones(inputs)
            if len(features) < len(self.layers):
                raise RuntimeError(
                    "A corrector reads a layer that was not seen to run, as when its backbone is compiled. "
                    "Pass the uncompiled backbone."
                )
        else:
            outputs, features = self._run_backbones(inputs), {}
        return outputs, [
            read_corrector(corrector(features.get(index, inputs)), corrector.returns_logits(False))
            for index, corrector in enumerate(self.correctors.values())
        ]

    def _run_backbones(self, inputs: Any) -> list[Tensor]:
        return [backbone(inputs, self.classifies) for backbone in self.backbones.values()]

    def move(self, device: torch.device) -> None:
        for model in self._everyone:
            if isinstance(model.owner, nn.Module):
                model.owner.to(device)

    def fingerprints(self) -> tuple[str | None, ...]:
        return tuple(map(fingerprint, self._everyone))

    def match(self, layout: Layout, verify: bool) -> None:
        """Take on a saved head's names, and refuse models other than those it was fitted on."""
        names = layout.members.backbones
        if len(self.backbones) != len(names) or bool(self.correctors) != bool(layout.members.correctors):
            raise ValueError(
                f"The head was fitted on {len(names)} `backbones` ({list_labels(names)}) and "
                f"{'some' if layout.members.correctors else 'no'} `correctors`, but got {len(self.backbones)} and "
                f"{len(self.correctors)}. Pass the same models, in the same order."
            )
        if self.named and layout.named and tuple(self.backbones) != names:
            raise ValueError(
                f"`backbones` are {list_labels(list(self.backbones))}; expected {list_labels(names)}, in that order."
            )
        stated = [
            backbone.returns_logits(saved)
            for backbone, saved in zip(self.backbones.values(), layout.logits, strict=True)
        ]
        if tuple(stated) != layout.logits:
            raise ValueError(
                f"The head was fitted with from_logits={list(layout.logits)} for its backbones; got {stated}."
            )
        if verify and layout.fingerprints and (found := self.fingerprints()) != layout.fingerprints:
            pairs = zip((*self.backbones, *self.correctors), found, layout.fingerprints, strict=False)
            changed = [name for name, now, then in pairs if now != then] or ["correctors"]
            cause = "in another order" if set(found) == set(layout.fingerprints) else "missing, retrained or converted"
            raise ValueError(
                f"These are not the models that the head was fitted on: {list_labels(changed)} ({cause}). Its fairness "
                "holds only for those. Fit again, or pass `verify=False` if you know that the outputs are the same."
            )
        self.backbones = dict(zip(names, self.backbones.values(), strict=True))
        self.logits, self.named = layout.logits, layout.named
