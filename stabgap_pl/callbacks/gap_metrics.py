"""Measuring the gaps in an evaluation callback's curves."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from stabgap_pl.callbacks.boundaries import TaskAwareCallback, TaskFn, callbacks_of
from stabgap_pl.callbacks.evaluation import PerIterationEvalCallback
from stabgap_pl.callbacks.output import RecordObserver
from stabgap_pl.callbacks.publishing import task_labels
from stabgap_pl.callbacks.record import Record
from stabgap_pl.errors import InputError
from stabgap_pl.metrics.gaps import recovery_by_name
from stabgap_pl.metrics.summary import RUN_METRICS, THESIS_SMOOTHING, check_settings, summarize

_GAP_IDENTITY = ("task", "train_task", "switch_step", "recovery")


class GapMetricsCallback(TaskAwareCallback, RecordObserver):
    """Log every gap metric as each task ends, and write them to metrics.json.

    The evaluation callback calls this one, so their order in `callbacks` cannot matter.

    Args:
        window: Steps after a switch in which the minimum is sought; null for the whole task.
        smoothing: Weight of each new value in the moving average behind smoothed_objective.
        task_fn: `task_fn(trainer, module)` changes value when a task begins.
        evaluation: The callback whose curves to measure, if the Trainer has several.
    """

    def __init__(
        self,
        window: int | None = None,
        *,
        smoothing: float = THESIS_SMOOTHING,
        task_fn: TaskFn | None = None,
        evaluation: PerIterationEvalCallback | None = None,
    ) -> None:
        super().__init__(task_fn)
        check_settings(window, smoothing)
        self.window = None if window is None else int(window)
        self.smoothing = float(smoothing)
        self._chosen = evaluation
        self.reset()

    @property
    def summary(self) -> dict[str, Any]:
        """The content of metrics.json."""
        if self._evaluation is None:
            raise InputError("There is no summary yet: fit a Trainer with this callback first.")
        return self.metrics_of(self._evaluation.record)

    def reset(self) -> None:
        """Follow another evaluation callback from the next fit on."""
        self._evaluation = self._chosen

    def prepare_fit(self, trainer: Trainer, module: LightningModule) -> None:
        others = callbacks_of(trainer)
        found = [cb for cb in others if isinstance(cb, PerIterationEvalCallback) and self._chosen in (None, cb)]
        if len(found) != 1:
            remedy = "add one to callbacks=[...]" if not found else "choose one with evaluation="
            raise InputError(f"GapMetricsCallback needs one PerIterationEvalCallback, found {len(found)}: {remedy}.")
        if self._evaluation not in (None, found[0]):
            raise InputError(
                "GapMetricsCallback followed another PerIterationEvalCallback in the last fit. Use the same one for "
                "all tasks, or call reset() to start another task sequence."
            )
        self._evaluation = found[0]
        if any(cb is not self and isinstance(cb, RecordObserver) and cb.observes(found[0]) for cb in others):
            raise InputError("Two GapMetricsCallbacks would write one metrics.json. `stabgap analyze` gives others.")

    def observes(self, callback: object) -> bool:
        return callback is self._evaluation

    def metrics_of(self, record: Record) -> dict[str, Any]:
        finished = record.status == "finished"
        metrics = summarize(record.curves(), finished=finished, window=self.window, smoothing=self.smoothing)
        return record.description() | metrics

    def log_task(self, loggers: Iterable[Logger], record: Record, train_task: int) -> None:
        curves, labels = record.curves().until_task(train_task), task_labels(record.task_names)
        metrics = summarize(curves, window=self.window, smoothing=self.smoothing)
        values = {f"summary/{name}": metrics[name] for name in RUN_METRICS}
        values |= {f"final/{label}": score for label, score in zip(labels, metrics["final_accuracy"][-1], strict=True)}
        for gap in metrics["gaps"]:
            if gap["train_task"] == train_task:
                measured = {key: value for key, value in gap.items() if key not in _GAP_IDENTITY}
                measured |= recovery_by_name(gap)
                values |= {f"gap/{labels[gap['task'] - 1]}/{key}": value for key, value in measured.items()}
        name = record.measure.name
        for logger in loggers:
            logger.log_metrics({f"{name}_{k}": v for k, v in values.items() if v is not None}, curves.task_ends[-1])
