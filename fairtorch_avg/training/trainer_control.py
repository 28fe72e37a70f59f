"""What a one-pass fit needs of a Trainer beyond its hooks. All use of Lightning's loop objects is here."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn


class Loan:
    """The Trainer's settings and the models' devices, which one run changes and `give_back` restores."""

    def __init__(self, trainer: Any, models: list[Any]) -> None:
        strategy = trainer.strategy
        if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or "DeepSpeed" in type(strategy).__name__:
            raise ValueError(
                f"`strategy` is {type(strategy).__name__}, but a head has no large parameters to shard. "
                'Use one device, or strategy="ddp".'
            )
        self._trainer: Any = trainer  # `log_every_n_steps` is set outside the class
        self._precision, self._log_interval = strategy.precision_plugin, self._trainer.log_every_n_steps
        self._homes = [
            (module, tensor.device)
            for model in models
            if isinstance(model, nn.Module)
            for module in model.modules()
            if (tensor := next(chain(module.parameters(), module.buffers()), None)) is not None
        ]
        # A half-precision plugin rounds each batch before any hook sees it.
        strategy.precision_plugin = Precision()
        # Nothing is logged per step, so Lightning's warning about few batches would mislead.
        self._trainer.log_every_n_steps = 1

    def restore_log_interval(self) -> None:
        self._trainer.log_every_n_steps = self._log_interval

    def give_back(self) -> None:
        self._trainer.strategy.precision_plugin = self._precision
        self.restore_log_interval()
        for module, device in self._homes:  # parents come first, so a model that spans devices does so again
            module.to(device)


def fits_without_validation(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()


def require_a_batch(trainer: Trainer) -> None:
    if trainer.limit_train_batches == 0 or trainer.max_epochs == 0 or 0 <= trainer.max_steps <= trainer.global_step:
        raise ValueError(
            "The Trainer's `limit_train_batches`, `max_epochs` or `max_steps` leaves no batch to fit on. "
            "Use a new `Trainer(max_epochs=1)`."
        )


def count_step(trainer: Trainer) -> None:
    """Advance `global_step`, which checkpoints and `max_steps` go by, without the cost of an idle optimizer."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def is_final_batch(trainer: Trainer, batch_index: int) -> bool:
    return (
        trainer.is_last_batch
        or batch_index + 1 >= trainer.num_training_batches
        or 0 <= trainer.max_steps <= trainer.global_step
    )


def remaining_batches(trainer: Trainer) -> Iterator[Any]:
    """Take what is left of this process's epoch. Lightning's loop would hang once another process has left it."""
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    while not fetcher.done:
        yield trainer.strategy.batch_to_device(trainer.lightning_module._on_before_batch_transfer(next(fetcher)[0]))
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def rewind_epochs(trainer: Trainer) -> None:
    """Let a Trainer that has used up its epochs fit again, where it would return in silence."""
    trainer.fit_loop.epoch_progress.reset()
    trainer.should_stop = False


def forget_progress(checkpoint: dict[str, Any]) -> None:
    """Make a resumed run start from the first batch."""
    checkpoint.pop("loops", None)
    checkpoint.update(epoch=0, global_step=0)


def has_no_limit(limit: float) -> bool:
    """As a number of batches, 1 is a limit."""
    return isinstance(limit, float) and limit == 1


def only_loader(loaders: Any, purpose: str) -> Any:
    """Lightning keeps what the user passed: a loader, or a list or dict of them."""
    found = list(loaders.values()) if isinstance(loaders, dict) else getattr(loaders, "flattened", loaders)
    if not isinstance(found, list | tuple) or not all(map(_is_loader, found)):
        return loaders
    if len(found) != 1:
        raise ValueError(f"{len(found)} {purpose} loaders were passed. Pass one; `ConcatDataset` joins data sets.")
    return found[0]


def _is_loader(value: Any) -> bool:
    return hasattr(value, "dataset") or hasattr(value, "splits_itself")
