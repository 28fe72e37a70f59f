"""Run the user's models frozen, and leave them as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from threading import Lock
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Result = TypeVar("Result")
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")

# How many running calls hold each module in eval mode or parameter without gradients, by id. The last one out
# restores it; otherwise one thread would switch dropout back on in the middle of another's call.
_holds: dict[int, int] = {}
_lock = Lock()


def run_frozen(models: Iterable[Any], call: Callable[[Any], Result], inputs: Any) -> Result:
    """`call(inputs)` with the models in eval mode, without autocast or gradients. Gradients still reach the inputs."""
    modules, had_grad = _submodules(models), torch.is_grad_enabled()
    differentiate = had_grad and _needs_grad(inputs)
    parameters = [p for module in modules for p in module.parameters(recurse=False)] if differentiate else []
    # A graph keeps the mode that it was traced in, and has no lock. Asked once, as a graph may break in between.
    counted = not torch.compiler.is_compiling()
    held = _hold(modules, parameters, counted)
    try:
        torch._C._set_grad_enabled(differentiate)  # the context manager costs as much as a small layer
        if not any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)):
            return call(inputs)
        with ExitStack() as contexts:
            for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
                contexts.enter_context(torch.autocast(device, enabled=False))
            return call(inputs)
    finally:
        torch._C._set_grad_enabled(had_grad)
        if held:
            _release(held, counted)


def _needs_grad(inputs: Any) -> bool:
    return inputs.requires_grad if isinstance(inputs, Tensor) else any(map(_needs_grad, tensors_in(inputs)))


def tensors_in(inputs: Any) -> list[Tensor]:
    if isinstance(inputs, Tensor):
        return [inputs]
    children = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple | list) else ()
    return [leaf for child in children for leaf in tensors_in(child)]


def _submodules(roots: Iterable[Any]) -> list[nn.Module]:
    # Several times faster than `Module.modules()`, which matters when one row is served.
    modules = [root for root in roots if isinstance(root, nn.Module)]
    for module in modules:
        if children := module._modules:
            modules += [child for child in children.values() if child is not None]
    return modules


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
