"""Choosing how an evaluation callback's gaps are measured, and reading the result."""

from typing import Any

from lightning.pytorch import Trainer

from stabgap_pl.errors import InputError
from stabgap_pl.integrations.lightning.base import StabgapCallback, callbacks_of
from stabgap_pl.integrations.lightning.boundaries import TaskFn
from stabgap_pl.integrations.lightning.evaluation import PerIterationEvalCallback
from stabgap_pl.metrics.summary import THESIS_SMOOTHING, check_settings


class GapMetricsCallback(StabgapCallback):
    """Set how the gaps are measured, and give the metrics as `summary`.

    Args:
        window: Steps after a switch in which the minimum is sought; null for the whole task.
        smoothing: Weight of each new value in the moving average behind smoothed_objective.
        task_fn: `task_fn(trainer, module)` changes value when a task begins.
        evaluation: The callback whose curves to measure, if the Trainer has several.

    Raises:
        InputError: If the Trainer does not have exactly one evaluation callback for it.

    Example::

        gaps = GapMetricsCallback(window=100)
        Trainer(callbacks=[PerIterationEvalCallback(), gaps]).fit(model, datamodule)
        print(gaps.summary["mean_height"])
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
        self.window, self.smoothing = window, smoothing
        self._chosen = evaluation
        self.reset()

    @property
    def summary(self) -> dict[str, Any]:
        """The content of metrics.json."""
        if self._evaluation is None:
            raise InputError("There is no summary yet: fit a Trainer with this callback first.")
        self._evaluation.warn_if_tasks_merged()
        return self._evaluation.monitor.summary

    def reset(self) -> None:
        """Follow another evaluation callback from the next fit on."""
        self._evaluation = self._chosen

    def prepare_fit(self, trainer: Trainer) -> None:
        found = [cb for cb in callbacks_of(trainer, PerIterationEvalCallback) if self._chosen in (None, cb)]
        if len(found) != 1:
            remedy = "add one to callbacks=[...]" if not found else "choose one with evaluation="
            raise InputError(f"GapMetricsCallback needs one PerIterationEvalCallback, found {len(found)}: {remedy}.")
        if self._evaluation not in (None, found[0]):
            raise InputError(
                "GapMetricsCallback followed another PerIterationEvalCallback in the last fit. Use the same one for "
                "all tasks, or call reset() to start another task sequence."
            )
        self._evaluation = found[0]
        if any(cb is not self and cb._evaluation is found[0] for cb in callbacks_of(trainer, GapMetricsCallback)):
            raise InputError("Two GapMetricsCallbacks would write one metrics.json. `stabgap analyze` gives others.")
        self._evaluation.gap_settings = self.window, self.smoothing
