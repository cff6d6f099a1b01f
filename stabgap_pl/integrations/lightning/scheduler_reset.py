"""Returning LR schedulers to their initial state when a task begins."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import LRScheduler

from stabgap_pl.core import optimizer_reset, scheduler_reset
from stabgap_pl.integrations.lightning.base import TaskCallback, shared_task_fn
from stabgap_pl.integrations.lightning.boundaries import TaskBoundaries, TaskFn
from stabgap_pl.integrations.lightning.host import is_smoke_test
from stabgap_pl.storage import formats


class SchedulerResetCallback(TaskCallback):
    """Start every task with the LR schedule at its beginning.

    Args:
        enabled: Whether to reset; if false, one schedule runs through all tasks.
        optimizer_state: Also return the optimizer's own state, such as momentum, to its start.
        task_fn: `task_fn(trainer, module)` changes value when a task begins.

    Example::

        reset = SchedulerResetCallback(task_fn=lambda trainer, module: trainer.current_epoch // 5)
        Trainer(max_epochs=15, callbacks=[reset]).fit(model, datamodule)
    """

    def __init__(self, *, enabled: bool = True, optimizer_state: bool = False, task_fn: TaskFn | None = None) -> None:
        super().__init__(task_fn)
        self.enabled = enabled
        self.optimizer_state = optimizer_state
        self.reset()

    def reset(self) -> None:
        """Start another task sequence."""
        self._boundaries = self._run_boundaries = TaskBoundaries()
        self._at_start: list[LRScheduler] = []

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._boundaries = TaskBoundaries() if is_smoke_test(trainer) else self._run_boundaries
        self._joins_mid_task = self._is_resumed and not self._boundaries.has_started  # saved without this callback
        self._boundaries.start_fit(trainer, shared_task_fn(trainer), self._is_resumed)
        # Schedulers are untouched here even on a resume: Lightning loads their state afterwards.
        new = self._remember_schedulers(trainer)
        self._at_start = [] if self._is_resumed else new
        for optimizer in trainer.optimizers if self.optimizer_state else ():
            optimizer_reset.remember_optimizer(optimizer)

    def batch_starts(self, trainer: Trainer, task_begins: bool) -> None:
        self._at_start += self._remember_schedulers(trainer)
        if task_begins and not self._joins_mid_task:
            self._restart(trainer)
        self._joins_mid_task = False

    def task_began_in_step(self, trainer: Trainer) -> None:
        self._restart(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._at_start = []
        self._note_lrs(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._note_lrs(trainer)

    def state_dict(self) -> dict[str, Any]:
        return formats.BOUNDARIES.stamped(self._run_boundaries.state_dict())

    def restore(self, state: Mapping[str, Any]) -> None:
        self._run_boundaries.load_state_dict(formats.BOUNDARIES.read(state, "The checkpoint"))

    def _restart(self, trainer: Trainer) -> None:
        for scheduler in _schedulers(trainer) if self.enabled else ():
            if scheduler not in self._at_start:
                scheduler_reset.restart_scheduler(scheduler)
        for optimizer in trainer.optimizers if self.optimizer_state else ():
            optimizer_reset.restart_optimizer(optimizer)

    def _remember_schedulers(self, trainer: Trainer) -> list[LRScheduler]:
        return [scheduler for scheduler in _schedulers(trainer) if scheduler_reset.remember_scheduler(scheduler)]

    def _note_lrs(self, trainer: Trainer) -> None:
        for scheduler in _schedulers(trainer):
            scheduler_reset.note_lrs(scheduler)


def _schedulers(trainer: Trainer) -> list[LRScheduler]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]
