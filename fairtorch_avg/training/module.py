"""Fit a head in one pass of `Trainer.fit`."""

from __future__ import annotations

import math
import warnings
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from lightning.fabric.utilities.apply_func import apply_to_collection, move_data_to_device
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from ..criteria import Criterion
from ..fitting.fit import layout_of
from ..fitting.front import Chosen, ParetoFront
from ..fitting.recipe import Recipe
from ..fitting.record import FairnessWarning
from ..fitting.selection import GoalNotReachable
from ..head import FairAveragingHead, ModelList
from ..head_state import HeadState
from ..options import GOALS, Goal
from . import trainer_control as control
from .batches import Batch, collated_columns, inputs_and_groups
from .checkpoints import Source, module_state, read_checkpoint
from .passes import Pass
from .plan import Plan
from .rows import RowStore

_FIGURES = ("error", "gap", "ratio")
_NO_BATCH = "The calibration loader gave this process no batch, so nothing was fitted. Check its length."
_RESAMPLED = "loader's `sampler` draws rows unevenly or with replacement. Use a loader without it."
_UNCERTIFIED = (
    "`confidence` needs one whole pass over validation rows, but {}, so nothing was certified. Pass a validation "
    "loader without `drop_last`, and leave `limit_val_batches` and `check_val_every_n_epoch` at their defaults."
)


@dataclass
class _Fit:
    """What lasts for one call of `Trainer.fit`."""

    head_before: dict[str, Any]
    fronts_before: tuple[ParetoFront | None, ...]
    resumed: bool = False
    solved: bool = False
    settled: bool = False  # the goal, if any, is met
    refusal: GoalNotReachable | None = None


class FairAveragingModule(LightningModule):
    """Runs a head's models over the calibration loader once, solves the front, and moves the head to the goal.

    Args:
        head: With its backbones.
        criterion: Such as `DemographicParity()`.
        max_gap, min_ratio, max_error, lam, fairness_weight: One goal at most; see `ParetoFront.select`. Without
            one, the head waits for `select`.
        allow_trivial: Accept a head that is no better than the best constant.
        confidence: Certify `max_gap` or `min_ratio` for the population, on the validation loader.
        **options: The fit options of `fit_front`; `keep_rows=False`, to stream; and `solver="gradient"` with
            `batch_size`, `max_rounds` and `seed`.

    Attributes:
        front: The trade-off on the calibration rows, once fitted.
        validation_front, test_front: The same weights on the last validation and test pass.
    """

    def __init__(
        self,
        head: FairAveragingHead,
        criterion: Criterion,
        *,
        max_gap: float | None = None,
        min_ratio: float | None = None,
        max_error: float | None = None,
        lam: float | None = None,
        fairness_weight: float | None = None,
        allow_trivial: bool = False,
        confidence: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        goals = dict(zip(GOALS, (max_gap, min_ratio, max_error, lam, fairness_weight), strict=True))
        self.plan = Plan.read(head, criterion, Goal.read(goals, allow_trivial), confidence, options)
        self.head = head
        self.front: ParetoFront | None = None
        self.validation_front: ParetoFront | None = None
        self.test_front: ParetoFront | None = None
        self.automatic_optimization = False
        self.placeholder = nn.Parameter(torch.zeros(()))  # DDP refuses a module without a trainable parameter
        self._loan: control.Loan | None = None
        self._fit: _Fit | None = None
        self._calibration: Pass[Any] | None = None
        self._evaluation: Pass[Any] | None = None

    def unpack_batch(self, batch: Any) -> Any:
        """Override this to turn any batch into `(inputs, target, groups)`, with `covariates` fourth if there are
        any, or into a mapping with those keys and `sample_weight`."""
        return batch

    def forward(self, inputs: Any, groups: Any = None) -> Tensor:
        return self.head(inputs, groups)

    def select(
        self,
        *,
        max_gap: float | None = None,
        min_ratio: float | None = None,
        max_error: float | None = None,
        lam: float | None = None,
        fairness_weight: float | None = None,
        allow_trivial: bool = False,
    ) -> FairAveragingHead:
        """Move the head to another goal, and return it. See `ParetoFront.select`; `confidence` still applies."""
        goal = Goal.required((max_gap, min_ratio, max_error, lam, fairness_weight), allow_trivial)
        plan = self.plan.aiming_at(goal, self.head.options)
        self._move_to(goal)
        self.plan = plan
        return self.head

    def _require_front(self) -> ParetoFront:
        if self.front is None:
            raise RuntimeError("This module has no front yet. Call `Trainer.fit(module, calibration_loader)` first.")
        return self.front

    def _move_to(self, goal: Goal) -> None:
        front = self._require_front()
        self.head.adopt(front.state_for(goal) if self.plan.confidence is None else self._certified_state(goal))
        assert front.chosen is not None
        point = front.chosen.point
        for other in filter(None, (self.validation_front, self.test_front)):
            if other.problem is not None:
                other.chosen = Chosen(goal, other.problem.measure(point.weights, point["cutoff"]))
            else:
                same = np.flatnonzero((other.points.weights == point.weights).all(1))
                other.chosen = Chosen(goal, other.points.take(same[0])) if len(same) else None

    def _certified_state(self, goal: Goal) -> HeadState:
        if self.validation_front is None or self.validation_front.problem is None:
            raise RuntimeError(
                "With `confidence`, a goal is certified on validation rows, and this module holds none. "
                "Call `Trainer(devices=1).validate(module, validation_loader)` first."
            )
        assert self.plan.confidence is not None
        return self._require_front().certified_state(self.validation_front.problem, goal, self.plan.confidence)

    # A run of the Trainer

    def setup(self, stage: str) -> None:
        assert self.head.models is not None
        self._loan = control.Loan(self.trainer, self.head.models.all)
        if stage == "fit":
            head = vars(self.head) | {"_parameters": dict(self.head._parameters)}
            self._fit = _Fit(head, (self.front, self.validation_front, self.test_front))

    def cpu(self) -> Self:
        # A Trainer ends every run with this call, and it is the only one that a failed run makes to its module.
        loan, fit, models = self._loan, self._fit, self.head.models
        if loan is None:
            return super().cpu()
        if fit is not None and self.trainer.interrupted:
            vars(self.head).update(fit.head_before)
            if fit.refusal is None:
                self.front, self.validation_front, self.test_front = fit.fronts_before
        self._loan = self._fit = self._calibration = self._evaluation = self.head.models = None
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

    # Calibration

    def on_fit_start(self) -> None:
        assert self._fit is not None
        trainer = self.trainer
        if trainer.ckpt_path is None:
            control.rewind_epochs(trainer)
        if self._fit.resumed:
            return
        if trainer.limit_train_batches == 0 or trainer.max_epochs == 0 or 0 <= trainer.max_steps <= trainer.global_step:
            raise ValueError(
                "The Trainer's `limit_train_batches`, `max_epochs` or `max_steps` leaves no batch to fit on. "
                "Use a new `Trainer(max_epochs=1)`."
            )
        if self.plan.confidence is not None and self.plan.goal is not None and not trainer.enable_validation:
            raise ValueError(_UNCERTIFIED.format("validation is missing or turned off"))

    def on_train_start(self) -> None:
        assert self._loan is not None
        self._loan.restore_log_interval()

    def training_step(self, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        control.count_step(trainer)
        assert self._fit is not None
        if batch_idx == 0 and not self._fit.solved:
            loader = control.only_loader(trainer.train_dataloader, "calibration")
            self._calibration = Pass(trainer, loader, self.plan.store(self.head))
        if (current := self._calibration) is None:
            return  # `min_epochs` or `min_steps` keeps the Trainer going after the fit
        self._record(current, batch)
        final = control.is_final_batch(trainer, batch_idx)
        if not current.shard.is_managed and current.shard.any(final):
            for extra in () if final else control.remaining_batches(trainer):
                self._record(current, extra)
            final = True
        if final:
            self._solve()  # here, because validation and the callbacks come before the module's end of epoch

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.trainer.should_stop:
            self._solve()

    def on_train_epoch_end(self) -> None:
        self._solve()
        assert self._fit is not None
        if self._fit.solved:
            front = self._require_front()
            self._log_figures("calibration", front)
            self.log("calibration/rows", float(front.facts["rows"]), sync_dist=True)
        elif not self._fit.resumed:
            raise ValueError(_NO_BATCH)

    def _solve(self) -> None:
        current, fit, trainer = self._calibration, self._fit, self.trainer
        if current is None or fit is None:
            return
        self._calibration, trainer.should_stop = None, True
        current.finish()
        if current.was_cut_short(trainer.is_last_batch and control.has_no_limit(trainer.limit_train_batches)):
            message = (
                f"The fit used {current.rows:,} rows: `limit_train_batches`, `max_steps`, `drop_last` or an early "
                "stop may have left others out. The goal is met on the rows used."
            )
            warnings.warn(message, FairnessWarning, stacklevel=1)
        if current.shard.resamples:
            message = f"The calibration {_RESAMPLED} The goal is met on that draw, and may not be on the data set."
            warnings.warn(message, FairnessWarning, stacklevel=1)
        recipe = Recipe(layout_of(self.head, current.corrector_widths), self.plan.options, self.plan.criterion)
        self.front = self.plan.solve(*current.store.calibrate(recipe, current.shard))
        self.validation_front = self.test_front = None
        fit.solved, fit.settled, fit.refusal = True, self.plan.goal is None, None
        if self.plan.goal is None:
            self.head.set_extra_state(None)  # weights from an earlier fit are not on this front
        elif self.plan.confidence is None:
            self._settle(fit, self.plan.goal)

    def _settle(self, fit: _Fit, goal: Goal) -> None:
        try:
            self._move_to(goal)
            fit.settled = True
        except GoalNotReachable as refusal:
            fit.refusal = refusal  # raised at the end, once the callbacks have logged the front

    def on_train_end(self) -> None:
        fit = self._fit
        assert fit is not None
        if fit.refusal is not None:
            raise fit.refusal
        if fit.solved and not fit.settled:
            raise ValueError(_UNCERTIFIED.format("none ran after the calibration pass"))
        if self.head.is_fitted:
            rank_zero_info(str(self.head.summary()))
        else:
            rank_zero_info(f"{self.front!r}. Choose a point with `module.select(...)`.")

    def on_fit_end(self) -> None:
        if self.trainer.num_training_batches == 0:
            raise ValueError(_NO_BATCH)

    # Validation, test and prediction

    def on_validation_epoch_start(self) -> None:
        self._evaluation = None
        # Sanity checks and validation within the epoch come before there is a front, and later epochs add nothing.
        if self._fit is None or (self._fit.solved and self.validation_front is None):
            self._start_evaluation(control.only_loader(self.trainer.val_dataloaders, "validation"))

    def on_test_epoch_start(self) -> None:
        self._start_evaluation(control.only_loader(self.trainer.test_dataloaders, "test"))

    def _start_evaluation(self, loader: Any) -> None:
        recipe = self._require_front().recipe
        store = self.plan.store(self.head, recipe) if self.plan.confidence is None else RowStore()
        self._evaluation = Pass(self.trainer, loader, store)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx:
            raise ValueError("Several validation or test loaders were passed. Pass one at a time.")
        if self._evaluation is not None:
            self._record(self._evaluation, batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def _finish_evaluation(self, name: str) -> ParetoFront:
        current, front = self._evaluation, self._require_front()
        assert current is not None
        self._evaluation = None
        current.finish()
        certifies = name == "validation" and self.plan.confidence is not None
        if certifies and current.was_cut_short(control.has_no_limit(self.trainer.limit_val_batches)):
            raise ValueError(_UNCERTIFIED.format(f"the pass was cut short at {current.rows:,} rows"))
        if certifies and current.shard.resamples:
            raise ValueError(f"`confidence` needs each validation row once, but that {_RESAMPLED}")
        with torch.inference_mode(False), torch.no_grad():
            return front.on(current.store.on_fresh(front.recipe, current.shard), name)

    def on_validation_epoch_end(self) -> None:
        if self._evaluation is not None:
            self.validation_front = self._finish_evaluation("validation")
            if self._fit is not None and self.plan.goal is not None and self.plan.confidence is not None:
                self._settle(self._fit, self.plan.goal)
        if not self.trainer.sanity_checking:
            self._log_figures("validation", self.validation_front if self._calibration is None else None)

    def on_test_epoch_end(self) -> None:
        self.test_front = self._finish_evaluation("test")
        self._log_figures("test", self.test_front)

    def _log_figures(self, prefix: str, front: ParetoFront | None) -> None:
        """The head's own figures on the front's rows; NaN while it has no weights for this front."""
        figures = dict.fromkeys(_FIGURES, math.nan)
        if front is not None and self.head.is_fitted and (self._fit is None or self._fit.settled):
            state = self.head.state
            if state.layout == front.recipe.layout and front.problem is not None:
                point = front.problem.measure(np.array([state.weights]), np.array([state.cutoff]))
                figures = {name: float(point[name][0]) for name in _FIGURES}
        self.log_dict({f"{prefix}/{name}": value for name, value in figures.items()}, sync_dist=True)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        inputs, groups = inputs_and_groups(batch if isinstance(batch, Tensor) else self.unpack_batch(batch))
        return self.head(self._on_device(inputs), collated_columns(groups))

    # Checkpoints

    def _is_finished(self) -> bool:
        if self._fit is None:
            return self.plan.goal is None or (self.front is not None and self.front.chosen is not None)
        validated = self.validation_front is not None or not self.trainer.enable_validation
        return self._fit.settled and self._calibration is None and validated

    def get_extra_state(self) -> dict[str, Any]:
        fronts = {"front": self.front, "validation_front": self.validation_front}
        return {
            "head": asdict(self.head.options),
            "plan": self.plan.to_dict(),
            "finished": self._is_finished(),
            **{name: None if front is None else front.to_dict() for name, front in fronts.items()},
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        front, validation = (
            state[name] and ParetoFront.from_dict(state[name]) for name in ("front", "validation_front")
        )
        if front is not None and self.head.models is not None:
            # A head without weights cannot check its own models and options, and `select` would trust them.
            if front.recipe.layout.options != self.head.options:
                raise ValueError(f"The checkpoint's head has other options: {state['head']}. Build this one alike.")
            self.head.models.match(front.recipe.layout, self.head.verify)
        self.front, self.validation_front, self.test_front = front, validation, None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None:
            saved = module_state(checkpoint)
            self._fit.resumed = (
                saved["finished"] and saved["front"] is not None and saved["plan"] == self.plan.to_dict()
            )
            self._fit.settled = self._fit.resumed
            if not self._fit.resumed:
                control.forget_progress(checkpoint)  # a checkpoint holds no rows, so half a pass cannot go on

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Source,
        map_location: Any = None,
        *,
        backbones: ModelList | None = None,
        correctors: ModelList = (),
        verify: bool = True,
        weights_only: bool = True,
        **arguments: Any,
    ) -> Self:
        """Restore the head, its fronts and its options. A checkpoint holds neither the models nor any rows.

        Models other than those of the fit are refused, unless `verify=False`. A goal among `arguments` moves the
        head there; the others go to the constructor.
        """
        if backbones is None:
            raise TypeError("`backbones` is required, since a checkpoint does not hold them. Pass the same models.")
        checkpoint = read_checkpoint(checkpoint_path, weights_only)
        saved = module_state(checkpoint)
        head = FairAveragingHead(backbones, correctors=correctors, **saved["head"])
        head.verify = verify
        goal = {name: arguments.pop(name) for name in (*GOALS, "allow_trivial") if name in arguments}
        module = cls(head, **(Plan.arguments(saved["plan"]) | arguments))
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        if goal:
            module.select(**goal)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module
