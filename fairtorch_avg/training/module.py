"""Fit a head in one pass of `Trainer.fit`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_info

from ..criteria import Criterion
from ..fitting.fit import layout_of
from ..fitting.front import ParetoFront
from ..fitting.recipe import Recipe
from ..fitting.selection import GoalNotReachable
from ..head import FairAveragingHead, ModelList
from ..head_state import HeadState
from ..options import GOALS, Goal
from . import trainer_control as control
from .checkpoints import Source, has_finished, module_state, read_checkpoint, read_fronts, write_state
from .fronts import figures_of, mark_choice
from .passes import UNCERTIFIED, Pass
from .plan import Plan
from .rows import RowStore
from .runner import HeadRunner

_NO_BATCH = "The calibration loader gave this process no batch, so nothing was fitted. Check its length."


@dataclass
class _Fit:
    """What lasts for one call of `Trainer.fit`."""

    head_before: dict[str, Any]
    fronts_before: tuple[ParetoFront | None, ...]
    resumed: bool = False
    solved: bool = False
    settled: bool = False  # the goal, if any, is met
    refusal: GoalNotReachable | None = None


class FairAveragingModule(HeadRunner):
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
        super().__init__(head)
        goals = dict(zip(GOALS, (max_gap, min_ratio, max_error, lam, fairness_weight), strict=True))
        self.plan = Plan.read(head, criterion, Goal.read(goals, allow_trivial), confidence, options)
        self.front: ParetoFront | None = None
        self.validation_front: ParetoFront | None = None
        self.test_front: ParetoFront | None = None
        self._fit: _Fit | None = None
        self._calibration: Pass[Any] | None = None
        self._evaluation: Pass[Any] | None = None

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
        for other in filter(None, (self.validation_front, self.test_front)):
            mark_choice(other, front.chosen)

    def _certified_state(self, goal: Goal) -> HeadState:
        if self.validation_front is None or self.validation_front.problem is None:
            raise RuntimeError(
                "With `confidence`, a goal is certified on validation rows, and this module holds none. "
                "Call `Trainer(devices=1).validate(module, validation_loader)` first."
            )
        assert self.plan.confidence is not None
        return self._require_front().certified_state(self.validation_front.problem, goal, self.plan.confidence)

    # Calibration

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            head = vars(self.head) | {"_parameters": dict(self.head._parameters)}
            self._fit = _Fit(head, (self.front, self.validation_front, self.test_front))

    def _end_run(self) -> None:
        if (fit := self._fit) is not None and self.trainer.interrupted:
            vars(self.head).update(fit.head_before)
            if fit.refusal is None:
                self.front, self.validation_front, self.test_front = fit.fronts_before
        self._fit = self._calibration = self._evaluation = None

    def on_fit_start(self) -> None:
        assert self._fit is not None
        trainer = self.trainer
        if trainer.ckpt_path is None:
            control.rewind_epochs(trainer)
        if self._fit.resumed:
            return
        control.require_a_batch(trainer)
        if self.plan.confidence is not None and self.plan.goal is not None and not trainer.enable_validation:
            raise ValueError(UNCERTIFIED.format("validation is missing or turned off"))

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
        current.warn_unless_whole(trainer.is_last_batch and control.has_no_limit(trainer.limit_train_batches))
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
            raise ValueError(UNCERTIFIED.format("none ran after the calibration pass"))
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
        if name == "validation" and self.plan.confidence is not None:
            current.require_whole(control.has_no_limit(self.trainer.limit_val_batches))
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
        figures = figures_of(self.head, front if self._fit is None or self._fit.settled else None)
        self.log_dict({f"{prefix}/{name}": value for name, value in figures.items()}, sync_dist=True)

    # Checkpoints

    def _is_finished(self) -> bool:
        if self._fit is None:
            return self.plan.goal is None or (self.front is not None and self.front.chosen is not None)
        validated = self.validation_front is not None or not self.trainer.enable_validation
        return self._fit.settled and self._calibration is None and validated

    def get_extra_state(self) -> dict[str, Any]:
        return write_state(self.head, self.plan, self._is_finished(), self.front, self.validation_front)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.front, self.validation_front = read_fronts(state, self.head)
        self.test_front = None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None:
            self._fit.settled = self._fit.resumed = has_finished(module_state(checkpoint), self.plan)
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
