"""The one rule that decides when a new task begins in a Lightning fit."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from stabgap_pl.core.markers import plain_marker
from stabgap_pl.integrations.lightning import internals
from stabgap_pl.storage.schemas import BoundaryState, Marker

TaskFn = Callable[[Trainer, LightningModule], Any]


class TaskBoundaries:
    """A task begins when `task_fn` changes value; without one, when `current_task` of the datamodule or the
    module does; with neither, at each `fit` that is not a resume.

    Attributes:
        marker: That of the task in training.
    """

    def __init__(self) -> None:
        self.marker: Marker = None
        self.has_started = False
        self._task_fn: TaskFn | None = None
        self._is_new_fit = False
        self._readings: list[Marker] = []
        self._after_batch: list[Marker] = []
        # Readings that say nothing of the batch: the constructor's on a resume, and what validation has left.
        self._unrestored: list[Marker] | None = None
        self._left_by_validation: list[Marker] | None = None
        self._is_a_batch_ahead = False

    def start_fit(self, trainer: Trainer, task_fn: TaskFn | None, is_resumed: bool) -> None:
        self._task_fn, self._is_new_fit, self._unrestored = task_fn, not is_resumed, None
        self._left_by_validation, self._is_a_batch_ahead = None, False
        self._holders = getattr(trainer, "datamodule", None), trainer.lightning_module
        if is_resumed and self.has_started:
            with suppress(AttributeError):  # a hook that has yet to run may be what sets it
                readings = self._read(trainer)
                self._unrestored = None if readings in (self._readings, self._after_batch) else readings

    def has_marker(self) -> bool:
        """Whether anything but a new `fit` can begin a task."""
        return self._task_fn is not None or bool(self._readings)

    def may_change_in_step(self, trainer: Trainer, batch_index: int) -> bool:
        """Whether a change of the marker during `training_step` would count for this very batch."""
        if not self._readings or self._is_a_batch_ahead:
            return False
        if self._left_by_validation is not None:
            return True
        is_assigned = self._task_fn is None and not any(map(_computes_its_task, self._holders))
        if batch_index == 0:
            return is_assigned or not trainer.is_last_batch
        return is_assigned and not trainer.is_last_batch

    def task_begins(self, trainer: Trainer, batch_index: int = 0) -> bool:
        """Asked at the start of every training batch."""
        readings = self._read(trainer)
        # In the middle of an epoch, a resume skips the hooks that set a marker at its start.
        if readings != self._unrestored or batch_index == 0:
            self._unrestored = None
        if readings != self._left_by_validation or not self.has_started:
            self._left_by_validation = None
        if self._is_a_batch_ahead or readings in (self._unrestored, self._left_by_validation):
            return False
        return self._take(readings)

    def task_began_in_step(self, trainer: Trainer, batch_index: int) -> bool:
        """Asked before an update. A marker that changed during `training_step` may mean this batch or the next."""
        if not self._readings and batch_index > 0:
            return False
        readings = self._read(trainer)
        if readings in (self._readings, self._unrestored):
            self._left_by_validation = None
            return False
        counts_now = not self._readings or self.may_change_in_step(trainer, batch_index)  # it may be set only now
        self._left_by_validation = None
        if not (counts_now or trainer.is_last_batch or self._is_a_batch_ahead):
            warnings.warn(
                "The task marker changed during training_step, so the next batch counts as the new task's first. If "
                "this batch was, set the marker in on_train_batch_start.",
                stacklevel=1,
            )
        return counts_now and self._take(readings)

    def batch_ended(self, trainer: Trainer) -> None:
        if not self._readings:
            return
        self._after_batch, self._is_a_batch_ahead = self._read(trainer), False
        if trainer.num_training_batches == math.inf and not trainer.is_last_batch:
            # From a loader with no length, Lightning fetches a batch ahead, and the stream may be what sets the marker.
            before: list[Marker] = []

            def compare() -> None:
                self._is_a_batch_ahead = self._read(trainer) != before

            internals.around_next_fetch(trainer, lambda: before.extend(self._read(trainer)), compare)

    def validation_batch_starts(self, trainer: Trainer) -> None:
        self._before_validation = self._read(trainer)

    def validation_batch_ended(self, trainer: Trainer) -> None:
        if (readings := self._read(trainer)) != self._before_validation:
            self._left_by_validation = readings

    def _take(self, readings: list[Marker]) -> bool:
        is_unmarked = all(reading is None for reading in readings)
        begins = not self.has_started or (self._is_new_fit if is_unmarked else readings != self._readings)
        marker = self._changed(readings) if begins else self.marker
        # The module's marker may only have caught up with the datamodule's.
        begins = begins and (marker is None or marker != self.marker)
        self.has_started, self._is_new_fit, self._readings, self.marker = True, False, readings, marker
        return begins

    def state_dict(self) -> BoundaryState:
        return {
            "started": self.has_started,
            "readings": self._readings,
            "after_batch": self._after_batch,
            "marker": self.marker,
        }

    def load_state_dict(self, state: BoundaryState) -> None:
        self.has_started, self._readings, self.marker = state["started"], state["readings"], state["marker"]
        self._after_batch = state["after_batch"]

    def _read(self, trainer: Trainer) -> list[Marker]:
        if self._task_fn is not None:
            return [plain_marker(self._task_fn(trainer, trainer.lightning_module))]
        values = [getattr(holder, "current_task", self) for holder in self._holders]
        return [plain_marker(value) for value in values if value is not self]

    def _changed(self, readings: list[Marker]) -> Marker:
        """Of two sources, one may stand still, and one may give a name where the other counts."""
        earlier = self._readings if len(self._readings) == len(readings) else [None] * len(readings)
        changed = [now for now, before in zip(readings, earlier, strict=True) if now not in (before, None)]
        return next((one for one in changed if isinstance(one, str)), next(iter(changed), None))


def _computes_its_task(holder: Any) -> bool:
    return isinstance(getattr(type(holder), "current_task", None), property)
