"""Every private part of Lightning that stabgap cannot do without.

Lightning calls the callbacks before the module's own hooks, and has no callback hook after them. So work that must
follow them rides, once, on the call that Lightning makes next. Neither object is part of a copy of the module.
"""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning_utilities.core.overrides import is_overridden


class _Before:
    """Stands in for a method until its next call, and runs the queued actions first."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name, self._earlier = owner, name, vars(owner).get(name)
        self.actions: list[Callable[[], None]] = []
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.remove()
        for action in self.actions:
            action()
        return getattr(self._owner, self._name)(*args, **kwargs)

    def remove(self) -> None:
        delattr(self._owner, self._name)
        if self._earlier is not None:
            setattr(self._owner, self._name, self._earlier)


def after_batch_start(trainer: Trainer, action: Callable[[], None]) -> None:
    """From a callback's `on_train_batch_start`: run `action` once every hook of that name has run."""
    _queue(trainer.strategy, "on_train_batch_start").append(action)


def after_batch_end(trainer: Trainer, action: Callable[[], None], *, first: bool = False) -> None:
    """Likewise for `on_train_batch_end`. Actions run in the order in which they were given."""
    actions = _queue(trainer._logger_connector, "on_batch_end")
    actions.insert(0 if first else len(actions), action)


def after_step_schedulers(trainer: Trainer, action: Callable[[], None]) -> None:
    """From `on_train_batch_end`: run `action` once plateau schedulers have stepped, which Lightning does last."""
    _queue(trainer.fit_loop.epoch_loop, "_save_loggers_on_train_batch_end").append(action)


def after_epoch_schedulers(trainer: Trainer, action: Callable[[], None]) -> None:
    """Likewise from `on_train_epoch_end`."""
    _queue(trainer.fit_loop.epoch_progress, "increment_completed").append(action)


def before_checkpoints(trainer: Trainer, action: Callable[[], None]) -> None:
    """From `on_train_batch_end`: run `action` after the other callbacks' hooks of that name, but before these."""
    _queue(trainer.checkpoint_callbacks[0], "on_train_batch_end").append(action)


def around_next_fetch(trainer: Trainer, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Run one action just before the next training batch is fetched, and one just after."""
    _queue(trainer.fit_loop.epoch_loop, "advance").append(before)
    _queue(trainer.fit_loop.epoch_loop, "advance").append(
        lambda: _queue(trainer.precision_plugin, "convert_input").append(after)
    )


def drop_queued_actions(trainer: Trainer) -> None:
    owners = trainer.strategy, trainer._logger_connector, trainer.fit_loop.epoch_loop, trainer.precision_plugin
    for owner in (*owners, trainer.fit_loop.epoch_progress, *trainer.checkpoint_callbacks):
        for value in list(vars(owner).values()):
            if isinstance(value, _Before):
                value.remove()


def epoch_counter(trainer: Trainer) -> object:
    """The object whose attributes `current_epoch` reads."""
    return trainer.fit_loop.epoch_progress.current


def is_a(value: object, *class_names: str) -> bool:
    """By name, since each of Lightning's two packages has its own copy of every class."""
    return any(cls.__name__ in class_names and "lightning" in cls.__module__ for cls in type(value).__mro__)


def overrides(owner: object, hook: str) -> bool:
    """Whether a module or a datamodule has its own version of a data hook."""
    parent = next((cls for cls in type(owner).__mro__ if cls.__name__ == "DataHooks"), None)
    return parent is not None and is_overridden(hook, owner, parent)


def is_restoring_after_tuning(trainer: Trainer) -> bool:
    """The LR and batch-size finders undo their trials by loading a checkpoint of their own, which is no resume."""
    return PurePath(str(trainer.ckpt_path)).name.startswith((".lr_find_", ".scale_batch_size_"))


def monitors_due_in_this_batch(trainer: Trainer) -> list[str]:
    """What checkpoint callbacks are about to read in their `on_train_batch_end`."""

    def is_due(callback: Any) -> bool:
        steps = getattr(callback, "_every_n_train_steps", 0)
        return bool(getattr(callback, "_train_time_interval", None) or (steps and trainer.global_step % steps == 0))

    due = filter(is_due, trainer.checkpoint_callbacks)
    return [monitor for callback in due if (monitor := getattr(callback, "monitor", None))]


def monitors_of_callbacks(trainer: Trainer) -> list[str]:
    """What early stopping and checkpoints may read after a validation or an epoch."""
    readers = (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks)
    return [monitor for callback in readers if (monitor := getattr(callback, "monitor", None))]


def _queue(owner: object, name: str) -> list[Callable[[], None]]:
    present = vars(owner).get(name)
    return (present if isinstance(present, _Before) else _Before(owner, name)).actions


def ignore_requeue_checkpoints(trainer: Trainer) -> None:
    """Under Slurm, a Trainer with no `ckpt_path` would resume any `hpc_ckpt_*` in its root folder, whoever left it."""
    trainer._checkpoint_connector = _GivenCheckpointsOnly(trainer)


class _GivenCheckpointsOnly(_CheckpointConnector):
    _hpc_resume_path = None
