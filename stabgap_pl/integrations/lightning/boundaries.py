"""The one rule that decides when a new task begins in a Lightning fit."""

import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from stabgap_pl.core.markers import plain_marker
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

    def start_fit(self, task_fn: TaskFn | None, is_resumed: bool) -> None:
        self._task_fn, self._is_new_fit = task_fn, not is_resumed

    def has_marker(self, trainer: Trainer) -> bool:
        """Whether anything but a new `fit` can begin a task."""
        return self._task_fn is not None or bool(_task_holders(trainer))

    def task_begins(self, trainer: Trainer) -> bool:
        """Asked at the start of every training batch."""
        readings = self._read(trainer)
        is_unmarked = all(reading is None for reading in readings)
        begins = not self.has_started or (self._is_new_fit if is_unmarked else readings != self._readings)
        marker = self._changed(readings) if begins else self.marker
        # The module's marker may only have caught up with the datamodule's.
        begins = begins and (marker is None or marker != self.marker)
        self.has_started, self._is_new_fit, self._readings, self.marker = True, False, readings, marker
        return begins

    def task_began_in_step(self, trainer: Trainer, batch_index: int) -> bool:
        """Asked before an update. A marker that changed during `training_step` may mean this batch or the next."""
        if self._read(trainer) == self._readings or (trainer.is_last_batch and batch_index > 0):
            return False
        is_assigned = self._task_fn is None and not any(map(_computes_its_task, _task_holders(trainer)))
        if is_assigned or (batch_index == 0 and not trainer.is_last_batch):
            return self.task_begins(trainer)
        warnings.warn(
            "The task marker changed during training_step, so the next batch counts as the new task's first. If this "
            "batch was, set the marker in on_train_batch_start.",
            stacklevel=1,
        )
        return False

    def state_dict(self) -> BoundaryState:
        return {"started": self.has_started, "readings": self._readings, "marker": self.marker}

    def load_state_dict(self, state: BoundaryState) -> None:
        self.has_started, self._readings, self.marker = state["started"], state["readings"], state["marker"]

    def _read(self, trainer: Trainer) -> list[Marker]:
        if self._task_fn is not None:
            return [plain_marker(self._task_fn(trainer, trainer.lightning_module))]
        return [plain_marker(holder.current_task) for holder in _task_holders(trainer)]

    def _changed(self, readings: list[Marker]) -> Marker:
        """Of two sources, one may stand still, and one may give a name where the other counts."""
        earlier = self._readings if len(self._readings) == len(readings) else [None] * len(readings)
        changed = [now for now, before in zip(readings, earlier, strict=True) if now not in (before, None)]
        return next((one for one in changed if isinstance(one, str)), next(iter(changed), None))


def _task_holders(trainer: Trainer) -> list[Any]:
    holders = (getattr(trainer, "datamodule", None), trainer.lightning_module)
    return [holder for holder in holders if hasattr(holder, "current_task")]


def _computes_its_task(holder: Any) -> bool:
    return isinstance(getattr(type(holder), "current_task", None), property)
