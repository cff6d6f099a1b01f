"""The one rule that decides when a new task begins."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stabgap_pl.errors import InputError

TaskFn = Callable[[Trainer, LightningModule], Any]


class TaskBoundaries:
    """Asked at the start of every training batch whether it is the first of a task.

    A task begins when `task_fn` changes value; without one, when `current_task` of the datamodule or the
    module does; with neither, at each `fit` that is not a resume.
    """

    def __init__(self) -> None:
        self._task_fn: TaskFn | None = None
        self._started = False
        self._fresh_fit = False
        self._marker: Any = None

    def start_fit(self, trainer: Trainer) -> None:
        self._task_fn = shared_task_fn(trainer)
        self._fresh_fit = trainer.ckpt_path is None

    def is_marked(self, trainer: Trainer, module: LightningModule) -> bool:
        """Whether anything but a new `fit` can begin a task."""
        return self._task_fn is not None or bool(_task_holders(trainer, module))

    def task_begins(self, trainer: Trainer, module: LightningModule) -> bool:
        if self._task_fn is not None:
            marker = [_plain(self._task_fn(trainer, module))]
        else:
            marker = [_plain(holder.current_task) for holder in _task_holders(trainer, module)]
        begins = not self._started or (marker != self._marker if marker else self._fresh_fit)
        self._started, self._fresh_fit, self._marker = True, False, marker
        return begins

    def state_dict(self) -> dict[str, Any]:
        return {"started": self._started, "marker": self._marker}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._started, self._marker = state["started"], state["marker"]


class TaskAwareCallback(Callback):
    """A callback whose `task_fn` serves every stabgap callback on its Trainer."""

    def __init__(self, task_fn: TaskFn | None) -> None:
        self.task_fn = task_fn
        self._only_evaluating = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # `test(ckpt_path=...)` between two tasks loads callback state too, which must not rewind the run.
        self._only_evaluating = stage != "fit"
        if stage == "fit":
            shared_task_fn(trainer)
            self.prepare_fit(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._only_evaluating = False

    def prepare_fit(self, trainer: Trainer, module: LightningModule) -> None:
        """Refuse what cannot work, before training."""


def callbacks_of(trainer: Trainer) -> list[Callback]:
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return callbacks


def shared_task_fn(trainer: Trainer) -> TaskFn | None:
    given = [cb.task_fn for cb in callbacks_of(trainer) if isinstance(cb, TaskAwareCallback) and cb.task_fn]
    if any(task_fn != given[0] for task_fn in given):
        raise InputError("Two callbacks have different task_fn. Give it to one of them: it serves all on the Trainer.")
    return given[0] if given else None


def _task_holders(trainer: Trainer, module: LightningModule) -> list[Any]:
    return [holder for holder in (getattr(trainer, "datamodule", None), module) if hasattr(holder, "current_task")]


def _plain(marker: Any) -> Any:
    """A copy that later changes in place cannot reach, and that a checkpoint can hold."""
    if isinstance(marker, Enum):
        return marker.name
    if hasattr(marker, "tolist"):
        return marker.tolist()
    if isinstance(marker, list | tuple | range):
        return [_plain(item) for item in marker]
    if marker is None or isinstance(marker, int | float | str):
        return marker
    raise InputError(
        f"A task is identified by a number, a string or a list of them, but got a {type(marker).__name__} from "
        "task_fn or current_task. Pass task_fn=lambda trainer, module: <the task's number>."
    )
