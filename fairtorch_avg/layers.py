"""Read the output of a layer inside a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import Lock, get_ident
from typing import Any

from torch import Tensor, nn

from .backbones import Backbone
from .freezing import run_frozen, tensors_in

_lock = Lock()


@contextmanager
def recording(layers: Mapping[int, nn.Module]) -> Iterator[dict[int, Tensor]]:
    """Collect each layer's output, under its key, while models run in this thread."""
    outputs: dict[int, Tensor] = {}
    thread = get_ident()

    def recorder(key: int) -> Callable[..., None]:
        def record(module: nn.Module, arguments: Any, output: Any) -> None:
            if thread == get_ident():
                # The copy survives an in-place activation that follows the layer.
                outputs[key] = tensors_in(output)[0].clone()

        return record

    with ExitStack() as hooks:
        for key, layer in layers.items():
            with _lock:  # torch numbers its hooks without a lock
                hooks.enter_context(layer.register_forward_hook(recorder(key)))
        yield outputs


def layer_output(model: Any, layer: str, inputs: Any) -> Tensor:
    """What the named layer returns when the frozen model runs on `inputs`."""
    backbone = model if isinstance(model, Backbone) else Backbone(model)
    with recording({0: backbone.layer(layer)}) as outputs:
        run_frozen(backbone.nets, backbone, inputs)
    if not outputs:
        raise ValueError(f"`layer` {layer!r} did not run in the backbone's forward. Name one that does.")
    return outputs[0]
