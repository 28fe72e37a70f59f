"""Log how fair any LightningModule's predictions are."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from fairtorch_avg.backbones import Backbone
from fairtorch_avg.criteria import Criterion, DemographicParity
from fairtorch_avg.fitting.recipe import Data
from fairtorch_avg.fitting.record import FairnessWarning
from fairtorch_avg.freezing import run_frozen
from fairtorch_avg.inputs import Task, as_tensor
from fairtorch_avg.members import finish_scores
from fairtorch_avg.metrics.functional import fairness_gap
from fairtorch_avg.options import HeadOptions, Output
from fairtorch_avg.predictions import read_preds, require_usable
from fairtorch_avg.sample import Sample
from fairtorch_avg.solvers.errors import row_errors
from fairtorch_avg.training.batches import Batch
from fairtorch_avg.training.module import FairAveragingModule
from fairtorch_avg.training.passes import Pass
from fairtorch_avg.training.rows import RowStore
from fairtorch_avg.training.trainer_control import only_loader

from .pair_metrics import METRICS, describe_absent, pair_metrics, read_pair


class FairnessMonitor(Callback):
    """After each validation and test pass, logs `<validation or test>_fairness/` `error`, `gap`, `DI`, `MLF`, `DMR`.

    A Trainer's second monitor logs under `..._fairness_2/`, and so on.

    It takes the `"preds"` entry of what the step returns. Without one it calls the module on the batch's inputs,
    which costs a second forward pass. A figure that is undefined is NaN.

    Args:
        task, num_classes, threshold, from_logits: As for `FairAveragingHead`.
        output: What is measured for a classifier: its `"decision"` (the default) or its `"probability"`.
        criterion: Whose gap is logged; `DemographicParity()` by default.
        pair: The labels of the two groups that DI, MLF and DMR compare. With more groups and no pair they are NaN.
        unpack_batch: Turns a batch into `(inputs, target, groups)` or another form that `FairAveragingModule` takes.
    """

    def __init__(
        self,
        *,
        task: Task,
        from_logits: bool = False,
        output: Output | None = None,
        num_classes: int | None = None,
        threshold: float = 0.5,
        criterion: Criterion | None = None,
        pair: Sequence[Any] | None = None,
        unpack_batch: Callable[[Any], Any] | None = None,
    ) -> None:
        output = output or (None if task == "regression" else "decision")
        self.options = HeadOptions(
            task=task, output=output, num_classes=num_classes, threshold=threshold, from_logits=from_logits
        )
        self.criterion = (criterion or DemographicParity()).for_head(task, self.options.output)
        self.pair, self.unpack_batch = read_pair(pair), unpack_batch
        self._pass: Pass[RowStore] | None = None

    @property
    def state_key(self) -> str:
        return self._generate_state_key(options=self.options, criterion=self.criterion)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(pl_module, FairAveragingModule):
            raise TypeError(
                "A FairAveragingModule logs its own error and gap, so it needs no FairnessMonitor. "
                "Use ParetoFrontLogger for DI, MLF and DMR."
            )

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = only_loader(trainer.val_dataloaders, "validation")
        self._pass = None if trainer.sanity_checking else Pass(trainer, loader, RowStore())

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass = Pass(trainer, only_loader(trainer.test_dataloaders, "test"), RowStore())

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx:
            raise ValueError("FairnessMonitor got several validation or test loaders. Pass one at a time.")
        if self._pass is None:
            return
        rows = Batch.read(batch if self.unpack_batch is None else self.unpack_batch(batch))
        if isinstance(outputs, Mapping) and "preds" in outputs:
            raw = as_tensor(outputs["preds"], "preds")
        else:

            def forward(inputs: Any) -> Tensor:
                with trainer.precision_plugin.forward_context():
                    return Backbone(pl_module)(inputs)

            raw = run_frozen([pl_module], forward, rows.inputs)
        preds = read_preds([raw.detach()], self.options, [self.options.from_logits])
        self._pass.add(rows, preds, [])

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, pl_module, "validation")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, pl_module, "test")

    def _log(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        current, self._pass = self._pass, None
        if current is not None:
            current.finish()
            figures = self._figures(current.store.gather(current.shard))
            # Lightning would average the figures that two monitors log under one name.
            earlier = [callback for callback in trainer.callbacks if isinstance(callback, FairnessMonitor)].index(self)
            prefix = f"{stage}_fairness_{earlier + 1}" if earlier else f"{stage}_fairness"
            pl_module.log_dict({f"{prefix}/{name}": value for name, value in figures.items()}, sync_dist=True)

    def _figures(self, data: Data) -> dict[str, float]:
        options, figures = self.options, dict.fromkeys(("error", "gap", *METRICS), math.nan)
        if not data.preds.isfinite().all():
            return figures  # a diverged step is no reason for a monitor to end the training
        scores = require_usable(data.preds, "preds", options.task != "regression")[:, 0].double()
        outputs = finish_scores(scores, options.output, options.threshold).double()
        sample = Sample.read(outputs, data.target, data.groups, None, data.sample_weight, task=options.task)
        figures["error"] = float(sample.mean(row_errors(outputs, sample.outcomes(), options, "squared")))
        covariates = data.covariates if any(notion.given for _, notion in self.criterion.terms) else None
        columns = (sample.target, data.groups, covariates, sample.weight)
        figures["gap"] = float(fairness_gap(outputs, *columns, criterion=self.criterion))
        attribute = sample.attributes(self.criterion.terms[0][1].grouping)[0]
        if absent := describe_absent(self.pair, attribute.labels):
            warnings.warn(f"{absent} DI, MLF and DMR are NaN.", FairnessWarning, stacklevel=1)
        if attribute.complete:
            for name, metric in pair_metrics(options.task, attribute.labels, self.pair).items():
                figures[name] = metric(outputs, sample.target, attribute.codes[:, 0], sample.weight)
        return figures
