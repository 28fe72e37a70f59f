"""Show a fit's front in TensorBoard, and leave it on disk."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from fairtorch_avg.fitting.extra_metrics import Metrics
from fairtorch_avg.fitting.front import ParetoFront
from fairtorch_avg.fitting.record import FairnessWarning
from fairtorch_avg.training.module import FairAveragingModule

from .pair_metrics import METRICS, describe_absent, pair_metrics, read_pair

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SCALARS = ("error", "gap", "ratio", "decision_gap")


class ParetoFrontLogger(Callback):
    """At the end of a fit, even one whose goal is refused, logs the front and the weights along it.

    Every logger gets each point's error, gap, DI, MLF and DMR as scalars, with the point's index as the step.
    TensorBoard also gets the figures and the head's summary. `pareto_front.csv`, `pareto_front.png` and
    `pareto_weights.png` go beside the logs.

    Args:
        metrics: More columns; see `ParetoFront.to_frame`.
        pair: The labels of the two groups that DI, MLF and DMR compare. With more groups and no pair they are left
            out, as they are for overlapping groups and for `keep_rows=False`.
        directory: Where the files go instead. Without it, a Trainer that has no logger writes none.
    """

    def __init__(
        self,
        metrics: Metrics | None = None,
        *,
        pair: Sequence[Any] | None = None,
        directory: str | PurePath | None = None,
    ) -> None:
        if metrics is not None and not hasattr(metrics, "items") and not isinstance(metrics, Collection):
            raise TypeError(f"`metrics` must be a list or a dict; got {type(metrics).__name__}. Put it in a list.")
        self.metrics, self.pair, self.directory = metrics, read_pair(pair), directory

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, FairAveragingModule):
            raise TypeError(
                f"ParetoFrontLogger needs a FairAveragingModule; got {type(pl_module).__name__}. "
                "Use FairnessMonitor for other modules."
            )
        if self.metrics is not None and not pl_module.plan.options.keep_rows:
            raise ValueError("`metrics` need the rows, but the module has `keep_rows=False`. Leave one of them out.")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FairAveragingModule)
        front, validation = pl_module.front, pl_module.validation_front
        loggers = [logger for logger in trainer.loggers if type(logger).__name__ != "DummyLogger"]
        if front is None or not trainer.is_global_zero or not (loggers or self.directory):
            return
        frames = {shown.rows_name: self._frame(shown) for shown in (front, validation) if shown is not None}
        figures = {"front": front.plot(validation), "weights": front.plot_weights()}
        self._write_files(str(self.directory or _folder_of(loggers[0], trainer)), frames, figures)
        for logger in loggers:
            for name, frame in frames.items():
                self._log_scalars(logger, name, frame)
            if isinstance(logger, TensorBoardLogger):
                for name, figure in figures.items():
                    logger.experiment.add_figure(f"pareto/{name}", figure, trainer.global_step, close=False)
                if front.chosen is not None and pl_module.head.is_fitted:
                    # Indented lines are a code block, so no name is read as Markdown or HTML.
                    text = "\n".join(f"    {line}" for line in str(pl_module.head.summary()).splitlines())
                    logger.experiment.add_text("pareto/summary", text, trainer.global_step)
            logger.save()

    def _frame(self, front: ParetoFront) -> pd.DataFrame:
        problem = front.problem
        if problem is None or problem.inputs is None:
            return front.to_frame()
        frame, attribute = front.to_frame(self.metrics), problem.parts[0].attribute
        if absent := describe_absent(self.pair, attribute.labels):
            warnings.warn(f"{absent} DI, MLF and DMR are left out.", FairnessWarning, stacklevel=1)
        paper = pair_metrics(problem.head.task, attribute.labels, self.pair) if attribute.codes.shape[1] == 1 else {}
        if names := [name for name in paper if name not in frame]:
            frame[names] = front.to_frame(paper)[names]
        return frame

    def _log_scalars(self, logger: Logger, rows_name: str, frame: pd.DataFrame) -> None:
        metrics: Any = self.metrics or ()
        own = (
            metrics.keys() if hasattr(metrics, "keys") else (getattr(m, "__name__", type(m).__name__) for m in metrics)
        )
        names = [name for name in dict.fromkeys((*_SCALARS, *METRICS, *own)) if name in frame]
        for index, row in enumerate(frame[names].to_dict("records")):
            defined = {name: float(value) for name, value in row.items() if math.isfinite(value)}
            logger.log_metrics({f"front_{rows_name}/{name}": value for name, value in defined.items()}, step=index)

    def _write_files(self, folder: str, frames: dict[str, pd.DataFrame], figures: dict[str, Figure]) -> None:
        import pandas as pd

        table = pd.concat(frames, names=["rows", "point"]).rename(columns=as_text)
        contents = {"pareto_front.csv": table.to_csv(lineterminator="\r\n").encode()}
        for name, figure in figures.items():
            figure.savefig(picture := io.BytesIO(), format="png")
            contents[f"pareto_{name}.png"] = picture.getvalue()
        filesystem = get_filesystem(folder)
        filesystem.makedirs(folder, exist_ok=True)
        for name, content in contents.items():
            with filesystem.open(f"{folder}/{name}", "wb") as file:
                file.write(content)


def _folder_of(logger: Logger, trainer: Trainer) -> str:
    # `trainer.log_dir` waits for all processes, and only the first is here.
    return logger.log_dir or logger.save_dir or trainer.default_root_dir


def as_text(name: str) -> str:
    """A header that a spreadsheet will not run as a formula, even if it splits cells at semicolons or tabs."""
    for separator in ";\t\r\n":
        name = separator.join(
            f"'{piece}" if piece.lstrip(' "').startswith(("=", "+", "-", "@")) else piece
            for piece in name.split(separator)
        )
    return name
