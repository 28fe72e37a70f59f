"""Call one of the user's models, whatever its kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .digests import digest
from .inputs import as_tensor, in_column_order, list_labels


@dataclass(frozen=True, eq=False)
class Backbone:
    """Adapts a model that differs from the rest.

    Args:
        model: An `nn.Module`, a callable or a fitted scikit-learn estimator.
        inputs: The key or position of this model's part of the head's inputs, or a function that prepares them.
        from_logits: Whether this model returns logits. By default, what the head was told; for estimators and
            correctors, `False`.
    """

    model: Any
    inputs: str | int | Callable[[Any], Any] | None = None
    from_logits: bool | None = None

    def __post_init__(self) -> None:
        if not callable(self.model) and not hasattr(self.model, "predict"):
            raise TypeError(
                f"A backbone must be an nn.Module, a callable or a fitted estimator; got {type(self.model).__name__}. "
                "If you have predictions and no models, use `fit_front`."
            )

    @property
    def is_estimator(self) -> bool:
        return not callable(self.model)

    @property
    def owner(self) -> Any:
        """What holds the learned values: the model, or the object whose method it is."""
        return _owner(self.model)

    @property
    def nets(self) -> list[nn.Module]:
        """The modules that a call can be seen to run: the model, and one that prepares its inputs."""
        found = [_owner(call.func if isinstance(call, partial) else call) for call in (self.model, self.inputs)]
        return [net for net in found if isinstance(net, nn.Module)]

    def layer(self, name: str) -> nn.Module:
        if not isinstance(self.owner, nn.Module):
            raise TypeError(f"`layer` needs a `backbone` that is an nn.Module; got {type(self.owner).__name__}.")
        layers = dict(self.owner.named_modules())
        if name not in layers:
            raise ValueError(f"`layer` is {name!r}, but the backbone's layers are {list_labels([*layers][1:], 30)}.")
        return layers[name]

    def returns_logits(self, default: bool) -> bool:
        return (default and not self.is_estimator) if self.from_logits is None else self.from_logits

    def require_classes(self, name: str, num_classes: int) -> None:
        """Refuse an estimator whose probability columns are not the labels 0, 1, ... in order."""
        if self.is_estimator and not hasattr(self.model, "predict_proba"):
            raise TypeError(
                f"Backbone {name!r} has no `predict_proba`. Pass a function that returns its probabilities or logits."
            )
        classes = np.asarray(getattr(self.model, "classes_", range(num_classes))).tolist()
        if self.is_estimator and classes != list(range(num_classes)):
            raise ValueError(
                f"Backbone {name!r} was fitted on the labels {list_labels(classes)}, not 0 to {num_classes - 1}. "
                "Pass a function that returns its `predict_proba` columns in the order of your target."
            )

    def __call__(self, inputs: Any, probabilities: bool = True) -> Tensor:
        """The model's raw output. `probabilities` chooses an estimator's `predict_proba` over its `predict`."""
        model = self.model
        if self.inputs is not None:
            inputs = self.inputs(inputs) if callable(self.inputs) else _part(inputs, self.inputs)
        if isinstance(model, nn.Module):
            inputs = _cast_for(model, inputs)
        elif self.is_estimator:
            if isinstance(inputs, Tensor):  # NumPy has no bfloat16
                inputs = (inputs.float() if inputs.dtype == torch.bfloat16 else inputs).numpy(force=True)
            return as_tensor(model.predict_proba(inputs) if probabilities else model.predict(inputs), "preds")
        if isinstance(inputs, Tensor):
            output = model(inputs)
        elif isinstance(inputs, Mapping):
            output = model(**inputs)
        elif isinstance(inputs, tuple) or (isinstance(inputs, list) and inputs and isinstance(inputs[0], Tensor)):
            output = model(*inputs)  # a DataLoader turns tuples into lists
        else:
            output = model(inputs)
        if isinstance(output, Tensor):
            return output
        output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        if output is None or isinstance(output, tuple):
            raise TypeError(
                f"{type(self.model).__name__} returned several outputs and no `logits`. "
                "Wrap it in a module or function that returns the prediction alone."
            )
        return as_tensor(output, "a backbone's output")


def _owner(function: Any) -> Any:
    return function.__self__ if isinstance(function, MethodType) else function


def _part(inputs: Any, key: str | int) -> Any:
    if isinstance(inputs, Tensor | np.ndarray):  # indexing would take a row
        raise TypeError(
            f"A Backbone has `inputs={key!r}`, but the head was given a single array. Pass the inputs as a dict or "
            "tuple, or select columns with a function such as `inputs=lambda x: x[:, :3]`."
        )
    try:
        return inputs[key]
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"A Backbone has `inputs={key!r}`, but the {type(inputs).__name__} given to the head has no such entry. "
            "Add it, or change `inputs`."
        ) from error


def _first_float_parameter(module: nn.Module) -> Tensor | None:
    for parameter in module._parameters.values():
        if parameter is not None and parameter.is_floating_point():
            return parameter
    for child in module._modules.values():
        if child is not None and (found := _first_float_parameter(child)) is not None:
            return found
    return None


def _cast_for(model: nn.Module, inputs: Any) -> Any:
    """Numeric inputs as tensors on the model's device, and floats in its precision."""
    if not isinstance(inputs, Tensor):
        if isinstance(inputs, Mapping):
            return {key: _cast_for(model, value) for key, value in inputs.items()}
        if isinstance(inputs, tuple | list):
            return (list if isinstance(inputs, list) else tuple)(_cast_for(model, value) for value in inputs)
        if not hasattr(inputs, "__array__") or np.asarray(inputs).dtype.kind not in "biuf":
            return inputs
        inputs = as_tensor(in_column_order(inputs, getattr(model, "feature_names_in_", None)), "inputs")
    like = _first_float_parameter(model)
    if like is None or (inputs.dtype == like.dtype and inputs.device == like.device):
        return inputs
    casts = inputs.is_floating_point() and not getattr(model, "_reads_any_precision", False)
    return inputs.to(like.device, like.dtype if casts else None)


def fingerprint(model: Any) -> str | None:
    """A digest of what a model has learned, or `None` for a plain function, whose contents cannot be seen."""
    model = (model if isinstance(model, Backbone) else Backbone(model)).owner
    if isinstance(model, nn.Module):
        return digest(list(model.state_dict().values()))
    return None if callable(model) else digest(model)
