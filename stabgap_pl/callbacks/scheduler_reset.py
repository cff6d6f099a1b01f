"""Returning LR schedulers to their initial state when a task begins."""

from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stabgap_pl.callbacks.boundaries import TaskAwareCallback, TaskBoundaries, TaskFn


class _InitialState:
    """A scheduler's state and its optimizer's settings: restoring either alone leaves the LR wrong."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._state = deepcopy(scheduler.state_dict())
        self._groups: list[dict[str, Any]] = []
        self.note_new_groups(scheduler)

    def note_new_groups(self, scheduler: LRScheduler) -> None:
        """Take in parameter groups added since, such as a new head's."""
        known, groups = len(self._groups), scheduler.optimizer.param_groups
        if len(groups) == known:
            return
        self._groups += [deepcopy({k: v for k, v in group.items() if k != "params"}) for group in groups[known:]]
        for key, now in scheduler.state_dict().items():  # lists with an entry for each group, such as base_lrs
            initial = self._state.get(key)
            if isinstance(initial, list) and len(initial) == known and len(now) == len(groups):
                initial += deepcopy(now[known:])

    def restore(self, scheduler: LRScheduler) -> None:
        # Copies, because some schedulers keep or pop from what they load.
        scheduler.load_state_dict(deepcopy(self._state))
        for group, initial in zip(scheduler.optimizer.param_groups, deepcopy(self._groups), strict=False):
            if isinstance(group["lr"], Tensor):  # a captured CUDA graph reads this very tensor
                initial["lr"] = group["lr"].fill_(float(initial["lr"]))
            group.update(initial)


# Kept with the scheduler, not the callback: a module may hand one scheduler to several Trainers,
# each with a new callback.
_INITIAL_STATES: WeakKeyDictionary[LRScheduler, _InitialState] = WeakKeyDictionary()
_INITIAL_OPTIMIZER_STATES: WeakKeyDictionary[Optimizer, dict[Tensor, Any]] = WeakKeyDictionary()


class SchedulerResetCallback(TaskAwareCallback):
    """Start every task with the LR schedule at its beginning.

    Args:
        enabled: Whether to reset; if false, one schedule runs through all tasks.
        optimizer_state: Also return the optimizer's own state, such as momentum, to its start.
        task_fn: `task_fn(trainer, module)` changes value when a task begins.
    """

    def __init__(self, *, enabled: bool = True, optimizer_state: bool = False, task_fn: TaskFn | None = None) -> None:
        super().__init__(task_fn)
        self.enabled = enabled
        self.optimizer_state = optimizer_state
        self.reset()

    def reset(self) -> None:
        """Start another task sequence."""
        self._boundaries = TaskBoundaries()
        self._has_trained = False
        self._unused: list[LRScheduler] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Schedulers are untouched here even on a resume: Lightning loads their state afterwards.
        self._boundaries.start_fit(trainer)
        self._unused = self._remember_new_schedulers(trainer)
        for optimizer in trainer.optimizers if self.optimizer_state else ():  # most start empty; Adagrad does not
            _INITIAL_OPTIMIZER_STATES.setdefault(optimizer, _copied(optimizer.state))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        unused = self._remember_new_schedulers(trainer)
        resumed = trainer.ckpt_path is not None
        if not resumed:
            unused += self._unused
        joined_mid_task = resumed and not self._has_trained  # the checkpoint was made without this callback
        if self._boundaries.task_begins(trainer, pl_module) and not joined_mid_task:
            self._begin_task(trainer, unused)
        self._has_trained, self._unused = True, []

    def state_dict(self) -> dict[str, Any]:
        return self._boundaries.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._only_evaluating:
            self._boundaries.load_state_dict(state_dict)
            self._has_trained = True

    def _begin_task(self, trainer: Trainer, unused: list[LRScheduler]) -> None:
        for config in trainer.lr_scheduler_configs if self.enabled else ():
            if config.scheduler not in unused:
                _INITIAL_STATES[config.scheduler].restore(config.scheduler)
        for optimizer in trainer.optimizers if self.optimizer_state else ():
            optimizer.state.clear()
            optimizer.state.update(_copied(_INITIAL_OPTIMIZER_STATES.get(optimizer, {})))

    def _remember_new_schedulers(self, trainer: Trainer) -> list[LRScheduler]:
        new = []
        for config in trainer.lr_scheduler_configs:
            if config.scheduler in _INITIAL_STATES:
                _INITIAL_STATES[config.scheduler].note_new_groups(config.scheduler)
            else:
                _INITIAL_STATES[config.scheduler] = _InitialState(config.scheduler)
                new.append(config.scheduler)
        return new


def _copied(state: dict[Tensor, Any]) -> dict[Tensor, Any]:
    return {parameter: deepcopy(values) for parameter, values in state.items()}
