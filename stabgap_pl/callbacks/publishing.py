"""Showing a record's rows to the Trainer's loggers and to whatever monitors a metric."""

import math
import re
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from stabgap_pl.callbacks.record import LOSS, LR, SCORES, STEP, TRAIN_TASK, Record
from stabgap_pl.run_files import OWN_TAG_PREFIX


def task_labels(task_names: Iterable[str]) -> list[str]:
    """`task_1`, or `task_1_<name>`, cut down to what every logger accepts in a tag and a folder name."""
    labels = []
    for task, name in enumerate(task_names, 1):
        plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:40]
        labels.append(f"task_{task}" if plain in ("", f"task_{task}") else f"task_{task}_{plain}")
    return labels


def logger_identity(logger: Logger) -> str:
    return f"{type(logger).__name__} {logger.log_dir or logger.save_dir} {logger.name} {logger.version}"


class Publisher:
    """Rows go straight to `log_metrics`: `self.log` keeps one point in 50, and labels update n as step n - 1."""

    def __init__(self, record: Record, logs_training: bool) -> None:
        self._name = record.measure.name
        self._labels = task_labels(record.task_names)
        self._columns = [*self._labels, *(f"raw_{label}" for label in self._labels)][: len(record.score_columns)]
        self._logs_training = logs_training

    def log_row(self, loggers: Iterable[Logger], row: Sequence[float], only_task: int | None = None) -> None:
        """Log a row, or just the scores of the task at index `only_task`, which were added to it later."""
        columns = slice(None) if only_task is None else slice(only_task, None, len(self._labels))
        scores = _finite(dict(zip(self._columns[columns], row[SCORES:][columns], strict=True)))
        values = {f"{self._name}/{label}": score for label, score in scores.items()}
        if self._logs_training and only_task is None:
            training = {"train_task": row[TRAIN_TASK], "lr": row[LR], "loss": row[LOSS]}
            values |= {OWN_TAG_PREFIX + key: value for key, value in _finite(training).items()}
        for logger in loggers:
            # A nested dict is how TensorBoard gets several curves, each in its own colour, on one chart.
            one_chart: dict[str, Any] = {self._name: scores} if isinstance(logger, TensorBoardLogger) else {}
            logger.log_metrics(values | one_chart, step=int(row[STEP]))

    def offer_to_monitors(self, trainer: Trainer, row: Sequence[float]) -> None:
        """Let schedulers, early stopping and checkpoints monitor the latest scores."""
        scores, task = row[SCORES : SCORES + len(self._labels)], int(row[TRAIN_TASK])
        values = dict(zip(self._labels, scores, strict=True)) | {"seen_tasks": fmean(scores[:task])}
        if task <= len(scores):
            values["current_task"] = scores[task - 1]
        trainer.callback_metrics.update(
            {f"{self._name}/{key}": torch.tensor(value) for key, value in _finite(values).items()}
        )


def _finite(values: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in values.items() if math.isfinite(value)}
