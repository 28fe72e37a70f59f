"""Call the user's models and leave them as they were."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .inputs import as_tensor, list_labels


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
        if callable(self.inputs):
            inputs = self.inputs(inputs)
        elif self.inputs is not None:
            inputs = inputs[self.inputs]
        if self.is_estimator:
            rows = inputs.detach().cpu().numpy() if isinstance(inputs, Tensor) else inputs
            return as_tensor(self.model.predict_proba(rows) if probabilities else self.model.predict(rows), "preds")
        if isinstance(self.model, nn.Module):
            inputs = _cast_for(self.model, inputs)
        if isinstance(inputs, Mapping):
            output = self.model(**inputs)
        elif isinstance(inputs, tuple) or (isinstance(inputs, list) and inputs and isinstance(inputs[0], Tensor)):
            output = self.model(*inputs)  # a DataLoader turns tuples into lists
        else:
            output = self.model(inputs)
        if isinstance(output, Tensor):
            return output
        output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        if output is None or isinstance(output, tuple):
            raise TypeError(
                f"{type(self.model).__name__} returned several outputs and no `logits`. "
                "Wrap it in a module or function that returns the prediction alone."
            )
        return as_tensor(output, "a backbone's output")


def _submodules(roots: Iterable[Any]) -> list[nn.Module]:
    # Several times faster than `Module.modules()`, which matters when one row is served.
    modules = [root for root in roots if isinstance(root, nn.Module)]
    for module in modules:
        if module._modules:
            modules.extend(child for child in module._modules.values() if child is not None)
    return modules


def _leaves(inputs: Any) -> list[Tensor]:
    if isinstance(inputs, Tensor):
        return [inputs]
    children = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple | list) else ()
    return [leaf for child in children for leaf in _leaves(child)]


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
        inputs = as_tensor(inputs, "inputs")
    like = _first_float_parameter(model)
    if like is None or (inputs.dtype == like.dtype and inputs.device == like.device):
        return inputs
    return inputs.to(like.device, like.dtype if inputs.is_floating_point() else None)


@contextmanager
def frozen(models: Iterable[Any], inputs: Any) -> Iterator[None]:
    """Eval mode, no autocast and no gradients for the models. Inputs that require gradients still get them."""
    modules = _submodules(models)
    training = [module for module in modules if module.training]
    tensors = _leaves(inputs)
    differentiate = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    thawed = [p for m in modules for p in m.parameters(recurse=False) if p.requires_grad] if differentiate else []
    try:
        _set_thawed(training, thawed, False)
        with torch.set_grad_enabled(differentiate):
            if tensors and torch.is_autocast_enabled(device := tensors[0].device.type):
                with torch.autocast(device, enabled=False):
                    yield
            else:
                yield
    finally:
        _set_thawed(training, thawed, True)


def _set_thawed(modules: list[nn.Module], parameters: list[nn.Parameter], thawed: bool) -> None:
    for module in modules:
        object.__setattr__(module, "training", thawed)  # nn.Module.__setattr__ is slow
    for parameter in parameters:
        parameter.requires_grad_(thawed)


@contextmanager
def recording(layers: Mapping[int, nn.Module]) -> Iterator[dict[int, Tensor]]:
    """Collect each layer's output, under its key, while models run in this thread."""
    outputs: dict[int, Tensor] = {}
    thread = None if torch.compiler.is_compiling() else get_ident()

    def recorder(key: int) -> Callable[..., None]:
        def record(module: nn.Module, arguments: Any, output: Any) -> None:
            if thread is None or thread == get_ident():
                # The copy survives an in-place activation that follows the layer.
                outputs[key] = _leaves(output)[0].clone()

        return record

    with ExitStack() as hooks:
        for key, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(recorder(key)))
        yield outputs


def layer_output(model: Any, layer: str, inputs: Any) -> Tensor:
    """What the named layer returns when the frozen model runs on `inputs`."""
    backbone = model if isinstance(model, Backbone) else Backbone(model)
    names = dict(backbone.model.named_modules())
    if layer not in names:
        raise ValueError(f"`layer` is {layer!r}, but the backbone's layers are {list_labels([*names][1:], 30)}.")
    with frozen([backbone.model], inputs), recording({0: names[layer]}) as outputs:
        backbone(inputs)
    if not outputs:
        raise ValueError(f"`layer` {layer!r} did not run in the backbone's forward. Name one that does.")
    return outputs[0]


def fingerprint(model: Any) -> str | None:
    """A digest of what a model has learned, or `None` for a plain function, whose contents cannot be seen."""
    model = model.model if isinstance(model, Backbone) else model
    if isinstance(model, nn.Module):
        return digest(list(model.state_dict().values()))
    return None if callable(model) else digest(model)


def digest(value: Any) -> str:
    """SHA-256 of the numbers and text in a tensor, an array, an estimator or a container of them."""
    hasher = hashlib.sha256()
    for content in _contents(value, {}):
        hasher.update(content)
    return hasher.hexdigest()


def _contents(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, Tensor):
        plain = value.dequantize() if value.is_quantized else value.detach().to_dense()
        yield plain.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray) and value.dtype.names:
        # Field by field, since the padding between fields is arbitrary.
        yield from _contents([value[name] for name in value.dtype.names], seen)
    elif isinstance(value, np.ndarray | np.generic):
        yield from _contents(value.tolist(), seen) if value.dtype.hasobject else [value.tobytes()]
    elif isinstance(value, bytes | bytearray):
        yield value
    elif isinstance(value, str | int | float):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _contents([value[key] for key in sorted(value, key=str) if key != "_sklearn_version"], seen)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _contents(item, seen)
    elif value is not None and not callable(value) and id(value) not in seen:
        seen[id(value)] = value  # kept alive, so that its id is not reused
        yield from _contents(value.__getstate__(), seen)
