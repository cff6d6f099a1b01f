"""One progress bar for the whole run."""

import math
import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from stabgap_pl.integrations.lightning.evaluation import PerIterationEvalCallback
from stabgap_pl.integrations.lightning.internals import after_batch_end

_WITH_TOTAL = "{desc}|{bar}| {n_fmt}/{total_fmt}, {remaining} left"
_WITHOUT_TOTAL = "{desc} step {n_fmt}, {elapsed}"
_MOST_ACCURACIES = 4
_SECONDS_BETWEEN_LINES_IN_A_LOG = 10


class RunProgressBar(ProgressBar):
    """Shows the task, the LR, each task's accuracy and the time left."""

    def __init__(self, evaluation: PerIterationEvalCallback) -> None:
        super().__init__()
        self._evaluation = evaluation
        self._enabled = True
        self._bar: tqdm[Any] | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._enabled:
            self._bar = tqdm(
                total=trainer.max_steps if trainer.max_steps > 0 else None,
                initial=trainer.global_step,
                bar_format=_WITH_TOTAL if trainer.max_steps > 0 else _WITHOUT_TOTAL,
                dynamic_ncols=True,
                mininterval=0.2 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES_IN_A_LOG,
            )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        after_batch_end(trainer, lambda: self._advance(trainer))

    def on_train_end(self, *_: Any) -> None:
        self._close()

    def on_exception(self, *_: Any) -> None:
        self._close()

    def _advance(self, trainer: Trainer) -> None:
        if self._bar is not None:
            self._bar.set_description_str(self._status(), refresh=False)
            self._bar.update(trainer.global_step - self._bar.n)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _status(self) -> str:
        record = self._evaluation.monitor.record
        scores, measure = record.scores(), record.measures[""]
        cells = [
            "   -" if math.isnan(score) else format(score, "4.1f" if measure.percent else ".3g") for score in scores
        ]
        if len(cells) > _MOST_ACCURACIES:  # the first task and the latest ones
            last = max(record.task, _MOST_ACCURACIES)
            cells = [cells[0], "..", *cells[last - _MOST_ACCURACIES + 1 : last]]
        name = "acc" if measure.name == "accuracy" else measure.name
        return f"task {record.task}/{len(scores)}  lr {record.lr:<6.3g} {name} {' '.join(cells)} "
