"""What has been measured so far in one task sequence."""

import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stabgap_pl.metrics.curves import Curves, Measure, Values
from stabgap_pl.run_files import LEADING_COLUMNS, Status, curves_from_rows, describe_run, score_columns

STEP, TRAIN_TASK, LR, LOSS = range(len(LEADING_COLUMNS))
SCORES = len(LEADING_COLUMNS)

_SAVED = ("run_id", "step", "task", "task_ends", "diverged", "lr", "loss", "environment")


class Record:
    """The rows of `curves.csv`, and where the run stands.

    Attributes:
        step: Updates done, over all fits.
        task: The task in training, from 1; 0 before the first batch.
        lr: That of the last update, which may not have a row yet. Likewise `loss`.
    """

    def __init__(
        self, task_names: tuple[str, ...], measure: Measure, environment: dict[str, Any], has_raw: bool
    ) -> None:
        self.score_columns = score_columns(len(task_names), has_raw)
        self.task_names = task_names
        self.measure = measure
        self.environment = environment
        self.run_id = uuid.uuid4().hex
        self.step = 0
        self.task = 0
        self.task_ends: list[int] = []
        self.diverged = False
        self.lr = self.loss = float("nan")
        self._table = np.empty((0, SCORES + len(self.score_columns)))
        self._row_count = 0

    @property
    def rows(self) -> Values:
        return self._table[: self._row_count]

    @property
    def has_row_for_step(self) -> bool:
        return self._row_count > 0 and bool(self.rows[-1, STEP] == self.step)

    @property
    def task_is_open(self) -> bool:
        return len(self.task_ends) < self.task

    @property
    def task_start(self) -> int:
        return self.task_ends[self.task - 2] if self.task > 1 else 0

    @property
    def status(self) -> Status:
        if self.diverged:
            return "diverged"
        return "running" if self.task_is_open or self.task < len(self.task_names) else "finished"

    @property
    def latest_scores(self) -> list[float]:
        scores: list[float] = self.rows[-1, SCORES : SCORES + len(self.task_names)].tolist()
        return scores

    def add_row(self) -> None:
        if self._row_count == len(self._table):
            self._table = np.resize(self._table, (2 * self._row_count + 64, self._table.shape[1]))
        self._table[self._row_count] = (self.step, self.task, self.lr, self.loss, *[np.nan] * len(self.score_columns))
        self._row_count += 1

    def set_scores(self, scores: Mapping[int, float]) -> None:
        for column, score in scores.items():
            self.rows[-1, SCORES + column] = score

    def curves(self) -> Curves:
        return curves_from_rows(self.rows, self.task_ends, self.task_names, self.measure)

    def description(self) -> dict[str, Any]:
        return describe_run(self.curves(), self.run_id, self.status) | {"environment": self.environment}

    def state_dict(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in _SAVED}
        return saved | {"task_ends": list(self.task_ends), "rows": torch.tensor(self.rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, state[name])
        self.task_ends = list(self.task_ends)
        self._table = state["rows"].cpu().numpy().copy()
        self._row_count = len(self._table)
