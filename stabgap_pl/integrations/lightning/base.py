"""What the callbacks share: Lightning's hooks, turned into the events that they care about."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from stabgap_pl.errors import InputError
from stabgap_pl.integrations.lightning import internals
from stabgap_pl.integrations.lightning.boundaries import TaskBoundaries, TaskFn

if TYPE_CHECKING:  # the two packages' hooks differ only in the copies of the classes that they name

    class OtherPackagesCallback: ...

else:
    from pytorch_lightning import Callback as OtherPackagesCallback


class StabgapCallback(Callback, OtherPackagesCallback):
    """Tells a resume from other loads of a checkpoint.

    Attributes:
        task_fn: Serves every stabgap callback on the Trainer.
    """

    def __init__(self, task_fn: TaskFn | None = None) -> None:
        self.task_fn = task_fn
        self._is_fitting = self._is_resumed = self._ignores_state = False

    def prepare_fit(self, trainer: Trainer) -> None:
        """Refuse what cannot work, before training."""

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take up a state that `state_dict` gave."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._is_fitting, self._is_resumed, self._ignores_state = stage == "fit", False, False
        if self._is_fitting:
            shared_task_fn(trainer)
            self.prepare_fit(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._ignores_state = False

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # `test(ckpt_path=...)` between two tasks loads callback state too, which must not rewind the run.
        self._ignores_state = not self._is_fitting or internals.is_restoring_after_tuning(trainer)
        self._is_resumed |= not self._ignores_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict and not self._ignores_state:
            self.restore(state_dict)


class UpdateCallback(StabgapCallback):
    """Also tells an optimizer update from a batch.

    `global_step` cannot serve: it counts twice with two optimizers, and restarts with a new Trainer.

    Attributes:
        update_lr: The LR of this batch's update, or None if it has had none.
    """

    def __init__(self, task_fn: TaskFn | None = None) -> None:
        super().__init__(task_fn)
        self.update_lr: float | None = None
        self._hooks: list[RemovableHandle] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._task_callbacks = callbacks_of(trainer, TaskCallback)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._remove_hooks()
        internals.drop_queued_actions(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.update_lr = None
        self._remove_hooks()
        if not pl_module.automatic_optimization:
            # Lightning does not hear of steps taken on `use_pl_optimizer=False`, or on an optimizer that it lacks.
            self._hooks = [register_optimizer_step_pre_hook(partial(self._before_any_optimizer_steps, trainer))]

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        self._before_update(trainer, optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._remove_hooks()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._remove_hooks()  # a batch that the module skipped has no end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._remove_hooks()
        internals.drop_queued_actions(trainer)

    def _before_any_optimizer_steps(self, trainer: Trainer, optimizer: Optimizer, *_: Any) -> None:
        if self.update_lr is None:
            own = set(map(id, trainer.lightning_module.parameters()))  # an inner loop may train a copy
            stepped = (parameter for group in optimizer.param_groups for parameter in group["params"])
            if optimizer in trainer.optimizers or not own.isdisjoint(map(id, stepped)):
                self._before_update(trainer, optimizer)

    def _before_update(self, trainer: Trainer, optimizer: Optimizer) -> None:
        if self.update_lr is None:
            for callback in self._task_callbacks:  # all of them, since one may reset the LR
                callback.check_for_late_task(trainer)
            self.update_lr = float(optimizer.param_groups[0]["lr"])  # by the batch's end the scheduler has moved on

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class TaskCallback(UpdateCallback):
    """Also follows the sequence of tasks."""

    def __init__(self, task_fn: TaskFn | None) -> None:
        super().__init__(task_fn)
        self._boundaries = TaskBoundaries()
        self._unchecked_batch: int | None = None

    def batch_starts(self, trainer: Trainer, task_begins: bool) -> None:
        """After every `on_train_batch_start`, the module's own included."""

    def task_began_in_step(self, trainer: Trainer) -> None:
        """Before the batch's update, if only `training_step` told that a task has begun."""

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._unchecked_batch = batch_idx
        internals.after_batch_start(
            trainer, lambda: self.batch_starts(trainer, self._boundaries.task_begins(trainer, batch_idx))
        )

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._boundaries.batch_ended(trainer)

    def on_validation_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._is_fitting and self._boundaries.has_started and not trainer.sanity_checking:
            self._boundaries.validation_batch_starts(trainer)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._is_fitting and self._boundaries.has_started and not trainer.sanity_checking:
            self._boundaries.validation_batch_ended(trainer)

    def check_for_late_task(self, trainer: Trainer) -> None:
        batch_index, self._unchecked_batch = self._unchecked_batch, None
        if batch_index is not None and self._boundaries.task_began_in_step(trainer, batch_index):
            self.task_began_in_step(trainer)


class ContinuingCallback(UpdateCallback):
    """A callback whose task sequence can go on in another process."""

    def continue_from(self, checkpoint: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        """Carry on from the Lightning checkpoint of an earlier task, given by its path or already loaded."""
        loaded = checkpoint if isinstance(checkpoint, Mapping) else torch.load(checkpoint, "cpu", weights_only=True)
        states = loaded.get("callbacks", {})
        if not states.get(self.state_key):
            raise InputError(f"The checkpoint has no state of {self.state_key}; it has {', '.join(states) or 'none'}.")
        self.restore(states[self.state_key])


def callbacks_of[Kind](trainer: Trainer, kind: type[Kind]) -> list[Kind]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def shared_task_fn(trainer: Trainer) -> TaskFn | None:
    given = [callback.task_fn for callback in callbacks_of(trainer, StabgapCallback) if callback.task_fn]
    if any(task_fn != given[0] for task_fn in given):
        raise InputError("Two callbacks have different task_fn. Give it to one of them: it serves all on the Trainer.")
    return given[0] if given else None
