"""Run a head's frozen models under a Trainer, which expects to train."""

from __future__ import annotations

from typing import Any, Self

import torch
from lightning.fabric.utilities.apply_func import apply_to_collection, move_data_to_device
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn

from ..head import FairAveragingHead
from . import trainer_control as control
from .batches import Batch, collated_columns, inputs_and_groups
from .passes import Pass


class HeadRunner(LightningModule):
    """All that `FairAveragingModule` needs of Lightning and that has nothing to do with fairness."""

    def __init__(self, head: FairAveragingHead) -> None:
        super().__init__()
        self.head = head
        self.automatic_optimization = False
        self.placeholder = nn.Parameter(torch.zeros(()))  # DDP refuses a module without a trainable parameter
        self._loan: control.Loan | None = None

    def unpack_batch(self, batch: Any) -> Any:
        """Override this to turn any batch into `(inputs, target, groups)`, with `covariates` fourth if there are
        any, or into a mapping with those keys and `sample_weight`."""
        return batch

    def forward(self, inputs: Any, groups: Any = None) -> Tensor:
        return self.head(inputs, groups)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        inputs, groups = inputs_and_groups(batch if isinstance(batch, Tensor) else self.unpack_batch(batch))
        return self.head(self._on_device(inputs), collated_columns(groups))

    def configure_callbacks(self) -> list[Callback]:
        # The last hook before Lightning warns of a `validation_step` that has no loader. Ours is optional.
        self._show_validation_step()
        if self._trainer is not None and control.fits_without_validation(self.trainer):
            vars(self).setdefault("validation_step", None)
        return []

    def _show_validation_step(self) -> None:
        if vars(self).get("validation_step", ...) is None:
            del vars(self)["validation_step"]

    def setup(self, stage: str) -> None:
        assert self.head.models is not None
        self._show_validation_step()
        self._loan = control.Loan(self.trainer, self.head.models.all)

    def on_train_start(self) -> None:
        assert self._loan is not None
        self._loan.restore_log_interval()

    def _end_run(self) -> None:
        """Called after every run, whether it failed or not."""

    def cpu(self) -> Self:
        # A Trainer ends every run with this call, and it is the only one that a failed run makes to its module.
        loan, models = self._loan, self.head.models
        if loan is None:
            return super().cpu()
        self._end_run()
        self._loan = self.head.models = None
        try:
            return super().cpu()
        finally:
            self.head.models = models
            loan.give_back()

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this twice around every hook, and nn.Module's checks would be a tenth of a small batch's time.
        if name == "_current_fx_name":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def configure_optimizers(self) -> list[Any]:
        return []

    def _apply_batch_transfer_handler(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        # MPS cannot hold a float64 target, so there the inputs move alone. Overriding the public hook would
        # bring a warning with every data module.
        device = device or self.device
        device = torch.device("cpu") if device.type == "mps" else device
        return super()._apply_batch_transfer_handler(batch, device, dataloader_idx)

    def _on_device(self, inputs: Any) -> Any:
        if self.device.type != "mps":
            return inputs
        inputs = apply_to_collection(inputs, Tensor, lambda x: x.float() if x.dtype == torch.float64 else x)
        return move_data_to_device(inputs, self.device)

    def _record(self, into: Pass[Any], raw_batch: Any) -> None:
        batch = Batch.read(self.unpack_batch(raw_batch))
        with torch.no_grad():
            into.add(batch, *self.head.predictions(self._on_device(batch.inputs)))
