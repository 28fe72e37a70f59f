"""Call the user's models and leave them as they were."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Lock, get_ident
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .inputs import as_tensor, in_column_order, list_labels

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
# Estimator attributes that differ between machines or calls and never change a prediction.
_NOT_LEARNED = frozenset({"_sklearn_version", "_stop_words_id", "n_jobs", "verbose"})

# How many running calls hold each module in eval mode or parameter without gradients, by id. The last one out
# restores it; otherwise one thread would switch dropout back on in the middle of another's call.
_holds: dict[int, int] = {}
_lock = Lock()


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
        return self.model.__self__ if isinstance(self.model, MethodType) else self.model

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


def _submodules(roots: Iterable[Any]) -> list[nn.Module]:
    # Several times faster than `Module.modules()`, which matters when one row is served.
    modules = [root for root in roots if isinstance(root, nn.Module)]
    for module in modules:
        if children := module._modules:
            modules += [child for child in children.values() if child is not None]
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
        inputs = as_tensor(in_column_order(inputs, getattr(model, "feature_names_in_", None)), "inputs")
    like = _first_float_parameter(model)
    if like is None or (inputs.dtype == like.dtype and inputs.device == like.device):
        return inputs
    return inputs.to(like.device, like.dtype if inputs.is_floating_point() else None)


@contextmanager
def frozen(models: Iterable[Any], inputs: Any) -> Iterator[None]:
    """Eval mode, no autocast and no gradients for the models. Inputs that require gradients still get them."""
    modules = _submodules(models)
    differentiate = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _leaves(inputs))
    parameters = [p for module in modules for p in module.parameters(recurse=False)] if differentiate else []
    casting = [device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]
    # A graph keeps the mode that it was traced in, and has no lock. Asked once, as a graph may break in between.
    counted = not torch.compiler.is_compiling()
    held = _hold(modules, parameters, counted)
    try:
        with torch.set_grad_enabled(differentiate):
            if casting:
                with ExitStack() as contexts:
                    for device in casting:
                        contexts.enter_context(torch.autocast(device, enabled=False))
                    yield
            else:
                yield
    finally:
        if held:
            _release(held, counted)


def _hold(modules: list[nn.Module], parameters: list[nn.Parameter], counted: bool) -> list[Any]:
    """Switch off training and gradients, and return what `_release` must switch on again."""
    held: list[Any]
    if not counted:
        held = [m for m in modules if m.training] + [p for p in parameters if p.requires_grad]
        for item in held:
            _set_thawed(item, False)
        return held
    with _lock:
        held = [m for m in modules if m.training or (_holds and id(m) in _holds)]
        held += [p for p in parameters if p.requires_grad or id(p) in _holds]
        for item in held:
            _holds[id(item)] = _holds.get(id(item), 0) + 1
            _set_thawed(item, False)
    return held


def _release(held: list[Any], counted: bool) -> None:
    if not counted:
        for item in held:
            _set_thawed(item, True)
        return
    with _lock:
        for item in held:
            if others := _holds.pop(id(item)) - 1:
                _holds[id(item)] = others
            else:
                _set_thawed(item, True)


def _set_thawed(item: Any, thawed: bool) -> None:
    if "training" in item.__dict__ and not torch.compiler.is_compiling():
        item.__dict__["training"] = thawed  # nn.Module.__setattr__ is slow
    elif isinstance(item, nn.Module):
        item.training = thawed  # scripted and compiled modules keep their mode elsewhere
    else:
        item.requires_grad_(thawed)


@contextmanager
def recording(layers: Mapping[int, nn.Module]) -> Iterator[dict[int, Tensor]]:
    """Collect each layer's output, under its key, while models run in this thread."""
    outputs: dict[int, Tensor] = {}
    thread = get_ident()

    def recorder(key: int) -> Callable[..., None]:
        def record(module: nn.Module, arguments: Any, output: Any) -> None:
            if thread == get_ident():
                # The copy survives an in-place activation that follows the layer.
                outputs[key] = _leaves(output)[0].clone()

        return record

    with ExitStack() as hooks:
        for key, layer in layers.items():
            with _lock:  # torch numbers its hooks without a lock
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
    model = (model if isinstance(model, Backbone) else Backbone(model)).owner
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
        yield from _contents([value[key] for key in sorted(value, key=str) if key not in _NOT_LEARNED], seen)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _contents(item, seen)
    elif type(value).__name__ in ("KDTree", "BallTree"):
        yield from _contents(np.asarray(value.data), seen)  # the rest of its state counts the queries
    elif value is not None and not callable(value) and id(value) not in seen:
        seen[id(value)] = value  # kept alive, so that its id is not reused
        yield from _contents(value.__getstate__(), seen)
