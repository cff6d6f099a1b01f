"""`GapMonitor` as a Lightning callback."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from stabgap_pl.core.eval_sets import EvalSets
from stabgap_pl.core.last_update import LaterLoss
from stabgap_pl.core.model_state import ALWAYS_GUARDED_BYTES, TensorCopies, size_of
from stabgap_pl.core.monitor import GapMonitor
from stabgap_pl.core.options import Options
from stabgap_pl.errors import InputError
from stabgap_pl.integrations.lightning import checks, internals
from stabgap_pl.integrations.lightning.base import ContinuingCallback, TaskCallback, callbacks_of, shared_task_fn
from stabgap_pl.integrations.lightning.boundaries import TaskBoundaries, TaskFn
from stabgap_pl.integrations.lightning.host import LightningHost, is_smoke_test
from stabgap_pl.integrations.lightning.weight_average import WeightAverageCallback, average_of
from stabgap_pl.metrics.curves import Curves
from stabgap_pl.metrics.summary import THESIS_SMOOTHING
from stabgap_pl.storage import formats
from stabgap_pl.storage.schemas import BoundaryState

_HOW_TO_MARK = (
    "If tasks change within a fit, mark the boundary: pass task_fn=lambda trainer, module: trainer.current_epoch, "
    "or keep a `current_task` attribute on the module or datamodule."
)


class PerIterationEvalCallback(TaskCallback, ContinuingCallback):
    """Evaluate every task before the first update and after each one, without changing training.

    Args:
        eval_sets: Datasets or DataLoaders, as a list in the order the tasks arrive, or by name.
            Default: the datamodule's `eval_dataloader()`, else its test loaders, else its validation loaders.
        task_fn: `task_fn(trainer, module)` changes value when a task begins.
        **options: Any of `stabgap_pl.Options`, such as `num_samples`, `metric`, `predict_fn` and `every_n_steps`.
            The default `dirpath` is the first Trainer's log directory.

    Raises:
        InputError: For anything that would make a curve wrong. The message names the remedy.

    Example::

        evaluate, gaps = PerIterationEvalCallback(test_sets), GapMetricsCallback()
        for loader in train_loaders:
            Trainer(max_epochs=1, callbacks=[evaluate, gaps]).fit(model, loader)
    """

    def __init__(self, eval_sets: EvalSets | None = None, *, task_fn: TaskFn | None = None, **options: Any) -> None:
        super().__init__(task_fn)
        self.eval_sets = eval_sets
        self.options = Options(**options)
        self.gap_settings: tuple[int | None, float] = None, THESIS_SMOOTHING
        self._has_had_batch = False
        self._names = [observer.measure.name for observer in self.options.observers().values()]
        self.reset()
        self._may_move = False

    @property
    def monitor(self) -> GapMonitor:
        """The `GapMonitor` that measures the run. A `fast_dev_run` has one of its own."""
        if self._active is None:
            raise InputError("Nothing has been evaluated yet: fit a Trainer with this callback first.")
        return self._active

    @property
    def curves(self) -> Curves:
        return self.monitor.curves

    @property
    def directory(self) -> Path | None:
        """Where curves.csv and metrics.json are, once training has started."""
        return None if self._active is None else self._active.directory

    @property
    def state_key(self) -> str:
        return f"PerIterationEvalCallback[{self._names[0]}]"

    def reset(self) -> None:
        """Start another task sequence. The files of this one stay."""
        self._run: GapMonitor | None = None
        self._active: GapMonitor | None = None
        self._boundaries = self._run_boundaries = TaskBoundaries()
        self._average: WeightAverageCallback | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._may_move = True
        self._rounds = 0  # the fits, and the epochs with new loaders, in which a task could have begun

    def warn_if_tasks_merged(self) -> None:
        self.monitor.warn_if_one_task(_HOW_TO_MARK)

    def prepare_fit(self, trainer: Trainer) -> None:
        self._has_had_batch = False
        checks.check_strategy(trainer)
        if self.options.record_raw and average_of(trainer) is None:
            raise InputError("record_raw needs weight averaging: add a WeightAverageCallback, or set ema.decay.")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._boundaries = TaskBoundaries() if is_smoke_test(trainer) else self._run_boundaries
        self._boundaries.start_fit(trainer, shared_task_fn(trainer), self._is_resumed)
        self._losses: list[LaterLoss] = []
        self._is_open = False
        if not self._is_resumed:  # a resume's sets may depend on its epoch, which is restored later
            checks.check_trainer_can_train(trainer)
            self._open(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._open(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._has_had_batch:
            return
        self._rounds += trainer.reload_dataloaders_every_n_epochs > 0
        is_first_task = len(self.monitor.record.task_order) == self.options.pretrained_tasks + 1
        expects_more = self.monitor.run.expected_tasks > self.options.pretrained_tasks + 1
        if is_first_task and expects_more and not self._boundaries.has_marker():
            reading = "All epochs of this fit count as one task. That is right if each task has its own fit."
            self.monitor.warn_once(f"{reading} {_HOW_TO_MARK}")

    def batch_starts(self, trainer: Trainer, task_begins: bool) -> None:
        monitor, begun = self.monitor, len(self.monitor.record.task_order)
        if task_begins or self._boundaries.marker is not None:  # the monitor may have refused this one before
            monitor.begin_task(self._boundaries.marker)
        else:
            monitor.continue_task()
        self._began_with_batch = len(monitor.record.task_order) > begun
        self._rounds += not self._has_had_batch
        self._has_had_batch = True
        trainer.should_stop |= monitor.diverged
        may_begin_late = self._boundaries.may_change_in_step(trainer, self._unchecked_batch or 0)
        buffers = trainer.lightning_module.buffers() if may_begin_late else ()
        self._buffers = TensorCopies([buffer for buffer in buffers if size_of(buffer) <= ALWAYS_GUARDED_BYTES])

    def task_began_in_step(self, trainer: Trainer) -> None:
        with self._buffers.applied():  # the new task's forward pass has moved BatchNorm's statistics
            (self.monitor.rename_task if self._began_with_batch else self.monitor.begin_task)(self._boundaries.marker)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(self.monitor.later(loss))
        if self.update_lr is None:
            return
        losses, self._losses = self._losses, []
        self.monitor.count_update(_mean_over_processes(trainer, losses), self.update_lr, self._may_be_last(trainer))
        if self._is_among(internals.monitors_due_in_this_batch(trainer)):
            internals.before_checkpoints(trainer, lambda: self.monitor.offer_scores_now(is_final=False))
        internals.after_batch_end(trainer, lambda: self._score_update(trainer))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_fitting and not trainer.sanity_checking:
            self._before_decisions(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._before_decisions(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_fit(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_fit(trainer)  # a fit with nothing to train skips `on_train_end`

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        if self._is_fitting and self._run is not None and self._run is self._active:
            self._run.run.is_interrupted |= self._has_had_batch
            self._run.output.flush()
            if not len(self._run.record):  # it was refused before it began
                self._run, self._run_boundaries = None, TaskBoundaries()

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None or self._run is None or not len(self._run.record):
            return dict(self._loaded or {})
        return self._run.state_dict() | {"boundaries": self._run_boundaries.state_dict()}

    def restore(self, state: Mapping[str, Any]) -> None:
        # Applied when the fit starts, once the model and the evaluation sets are known.
        saved = formats.MONITOR.read(state, "The checkpoint")
        self._loaded, self._run_boundaries = formats.MONITOR.stamped(saved), TaskBoundaries()
        unknown: BoundaryState = {"started": True, "readings": [], "after_batch": [], "marker": saved["marker"]}
        self._run_boundaries.load_state_dict(saved.get("boundaries", unknown))

    def _open(self, trainer: Trainer) -> None:
        if self._is_open:
            return
        is_first = self is callbacks_of(trainer, PerIterationEvalCallback)[0]
        host = LightningHost(trainer, average_of(trainer), logs_training=is_first)
        # A smoke test evaluates, so that errors show, but it is no part of the run.
        self._active = self._new_monitor(trainer, host) if is_smoke_test(trainer) else self._open_run(trainer, host)
        self._active.run.measure_with(*self.gap_settings)
        self._is_open = True

    def _new_monitor(self, trainer: Trainer, host: LightningHost) -> GapMonitor:
        window, smoothing = self.gap_settings
        given: dict[str, Any] = vars(self.options) | {"window": window, "smoothing": smoothing}
        return GapMonitor(trainer.lightning_module, self.eval_sets, host=host, **given)

    def _open_run(self, trainer: Trainer, host: LightningHost) -> GapMonitor:
        run = self._run
        if run is None or self._loaded is not None:
            run, self._average = self._new_monitor(trainer, host), None
            run.output.may_move = self._may_move
            if self._loaded is not None:
                run.load_state_dict(self._loaded)
        self._hand_on_average(trainer, run)
        run.follow(trainer.lightning_module, host, is_resumed=self._is_resumed)
        self._run, self._loaded = run, None
        return run

    def _hand_on_average(self, trainer: Trainer, run: GapMonitor) -> None:
        """An average lasts for the run, also where each Trainer is given a new callback."""
        now = next((cb for cb in callbacks_of(trainer, WeightAverageCallback) if cb.decay is not None), None)
        if now is not None and run.record.step > 0 and now.description == run.run.averaging:
            now.carry_on(self._average)
        self._average = now

    def _score_update(self, trainer: Trainer) -> None:
        self.monitor.score_update()
        trainer.should_stop |= self.monitor.diverged
        if trainer.should_stop:  # a later callback has decided so
            self.monitor.keep_weights()

    def _before_decisions(self, trainer: Trainer) -> None:
        """Checkpoints and early stopping need this very step's scores, and the second may end the task on it."""
        if self._is_among(internals.monitors_of_callbacks(trainer)):
            self.monitor.offer_scores_now(is_final=True)
        if self._planned(trainer, "planned_task_ends") is None:
            self.monitor.keep_weights()

    def _is_among(self, monitored: list[str]) -> bool:
        return any(tag.partition("/")[0] in self._names for tag in monitored)

    def _may_be_last(self, trainer: Trainer) -> bool:
        if (ends := self._planned(trainer, "planned_task_ends")) is not None:
            return self.monitor.record.step + 1 in ends
        is_ending = trainer.is_last_batch or trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        return is_ending or self._boundaries.has_marker()

    def _end_fit(self, trainer: Trainer) -> None:
        self._open(trainer)
        if not (self._has_had_batch or self._is_resumed):  # a fit without a batch is a task without an update
            self.batch_starts(trainer, self._boundaries.task_begins(trainer))
        monitor = self.monitor
        if monitor.record.step >= (self._planned(trainer, "planned_updates") or 0) and not monitor.run.is_closed:
            monitor.pause()
            if self._rounds >= monitor.run.expected_tasks - self.options.pretrained_tasks:
                self.warn_if_tasks_merged()

    def _planned(self, trainer: Trainer, name: str) -> Any:
        return getattr(getattr(trainer, "datamodule", None), name, None)


def _mean_over_processes(trainer: Trainer, losses: list[LaterLoss]) -> LaterLoss | None:
    def summed() -> float:
        return sum(loss() * trainer.accumulate_grad_batches for loss in losses)  # Lightning has divided each

    if trainer.world_size == 1:
        return (lambda: summed() / len(losses)) if losses else None
    local = torch.tensor([summed(), len(losses)], device=trainer.strategy.root_device, dtype=torch.float32)
    total, count = trainer.strategy.reduce(local, reduce_op="sum").tolist()
    return (lambda: total / count) if count else None
