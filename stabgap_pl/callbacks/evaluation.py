"""Evaluating every task after every optimizer update."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer
from torchmetrics import Metric

from stabgap_pl import random_state
from stabgap_pl.callbacks import checks
from stabgap_pl.callbacks.boundaries import TaskAwareCallback, TaskBoundaries, TaskFn, callbacks_of
from stabgap_pl.callbacks.eval_batches import Sampling
from stabgap_pl.callbacks.eval_sets import EvalSets, open_eval_sets
from stabgap_pl.callbacks.evaluator import Evaluator
from stabgap_pl.callbacks.handover import ContinuingCallback
from stabgap_pl.callbacks.output import RecordObserver, RunOutput
from stabgap_pl.callbacks.publishing import Publisher
from stabgap_pl.callbacks.record import SCORES, Record
from stabgap_pl.callbacks.scoring import PredictFn, Scorer, describe_measure
from stabgap_pl.callbacks.updates import Update, UpdateWatcher, has_diverged
from stabgap_pl.callbacks.weight_average import weight_average_of
from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_EVAL_SAMPLES, check_count
from stabgap_pl.metrics.curves import Curves
from stabgap_pl.run_files import FORMAT_VERSION, check_format
from stabgap_pl.seeding import global_seed


class PerIterationEvalCallback(TaskAwareCallback, ContinuingCallback):
    """Evaluate every task before the first update and after each one, without changing training.

    Args:
        eval_sets: Datasets or DataLoaders, as a list or by name, in the order the tasks arrive.
            Default: the datamodule's test loaders, else its validation loaders.
        num_samples: Size of the random subset of each set that is scored; null for all of it.
        resample: Draw a new subset at every step, as the thesis did. The noise deepens gaps a little.
        every_n_steps: Evaluate this often, and always where a task ends. Above 1, heights are lower bounds.
        dense_steps: Evaluate each of this many steps after a switch, whatever every_n_steps is.
        seen_only: Evaluate a task only from the step at which it arrives.
        predict_fn: `predict_fn(module, batch, task_index)` returns `(predictions, targets)`.
        metric: Any torchmetrics metric that gives one number. Default: the share of correct samples.
        task_fn: `task_fn(trainer, module)` changes value when a task begins.
        seed: Decides which samples are drawn. Default: the global seed, else 0.
        dirpath: Folder for curves.csv and metrics.json. Default: the first Trainer's log directory.
        batch_size: Samples in a forward pass. Default: a DataLoader's own, or 250 for a Dataset.
        name: Prefix of the logged tags. Two of these callbacks on one Trainer need different names.
        higher_is_better: Overrides what the metric says of itself.
        percent: Whether to multiply the metric by 100. Default: for classification metrics from 0 to 1.
        record_raw: With weight averaging, also score the weights being trained, as raw_task_1, ...
        allow_new_module: Go on with a module that shares no parameter with the last one, such as a copy.
    """

    _record: Record | None
    _loaded: dict[str, Any] | None
    _parameters: list[torch.nn.Parameter]
    _interrupted: bool

    def __init__(
        self,
        eval_sets: EvalSets | None = None,
        *,
        num_samples: int | None = 2000,
        resample: bool = False,
        every_n_steps: int = 1,
        dense_steps: int = 0,
        seen_only: bool = False,
        predict_fn: PredictFn | None = None,
        metric: Metric | None = None,
        task_fn: TaskFn | None = None,
        seed: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        name: str | None = None,
        higher_is_better: bool | None = None,
        percent: bool | None = None,
        record_raw: bool = False,
        allow_new_module: bool = False,
    ) -> None:
        super().__init__(task_fn)
        check_count("every_n_steps", every_n_steps)
        check_count("dense_steps", dense_steps, least=0)
        for label, count in (("num_samples", num_samples), ("batch_size", batch_size)):
            if count is not None:
                check_count(label, count, most=MAX_EVAL_SAMPLES)
        if seed is not None:
            check_count("seed", seed, least=0)
        self.eval_sets = eval_sets
        self.num_samples = None if num_samples is None else int(num_samples)
        self.resample = bool(resample)
        self.every_n_steps = every_n_steps
        self.dense_steps = dense_steps
        self.seen_only = seen_only
        self.seed = None if seed is None else int(seed)
        self.dirpath = dirpath
        self.batch_size = batch_size
        self.record_raw = record_raw
        self.allow_new_module = allow_new_module
        self.measure = describe_measure(metric, name, higher_is_better, percent)
        self._scorer = Scorer(predict_fn, metric, self.measure.percent)
        self._start_sequence(dirpath_may_be_taken=False)

    @property
    def record(self) -> Record:
        if self._record is None:
            raise InputError("Nothing has been evaluated yet: fit a Trainer with this callback first.")
        return self._record

    @property
    def curves(self) -> Curves:
        return self.record.curves()

    @property
    def directory(self) -> Path | None:
        """Where curves.csv and metrics.json are, once a fit has started."""
        return self._output.directory

    @property
    def state_key(self) -> str:
        return f"PerIterationEvalCallback[{self.measure.name}]"

    def reset(self) -> None:
        """Start another task sequence. The files of this one stay."""
        self._start_sequence(dirpath_may_be_taken=True)

    def prepare_fit(self, trainer: Trainer, module: LightningModule) -> None:
        checks.check_strategy(trainer)
        if self.record_raw and weight_average_of(trainer) is None:
            raise InputError("record_raw needs weight averaging: add a WeightAverageCallback, or set ema.decay.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checks.check_trainer_can_train(trainer)
        checks.check_initialised(pl_module)
        if not self.allow_new_module:
            checks.check_same_module(self._parameters, pl_module)
        self._parameters = list(pl_module.parameters())
        self._open_record(trainer, pl_module)
        self._boundaries.start_fit(trainer)
        if self._interrupted and not self._boundaries.is_marked(trainer, pl_module):
            raise InputError(
                f"The last fit was interrupted in task {self.record.task}, which a new fit would count as complete. "
                "Resume it with fit(ckpt_path=...), or call reset() to start again."
            )
        self._interrupted = False
        self._updates, self._first_batch = UpdateWatcher(), True
        self._planned_updates = getattr(getattr(trainer, "datamodule", None), "planned_updates", None)
        others = callbacks_of(trainer)
        is_first = self is next(cb for cb in others if isinstance(cb, PerIterationEvalCallback))
        observer = next((cb for cb in others if isinstance(cb, RecordObserver) and cb.observes(self)), None)
        publisher = Publisher(self.record, logs_training=is_first)
        dirpath = None if self.dirpath is None else os.fspath(self.dirpath)
        self._output.start_fit(trainer, self.record, publisher, observer, dirpath)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._first_batch and self.record.task == 1:
            self._warn_if_unmarked(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.record.diverged:
            trainer.should_stop = True
            return
        if self._boundaries.task_begins(trainer, pl_module):
            self._begin_task(trainer)
        elif not self.record.task_is_open:  # a further fit on the same task
            self.record.task_ends.pop()
            self._output.write_metrics()
        self._first_batch = False
        self._updates.start_batch(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._updates.note_step(optimizer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        update = self._updates.update_of(trainer, outputs)
        if update is not None and not self.record.diverged:
            self._record_update(trainer, update)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_fit(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_fit(trainer)  # a resume with nothing left to train skips `on_train_end`

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._updates.end_batch()
        self._interrupted = self._record is not None and self._record.task_is_open

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None or self._record is None:
            return self._loaded or {}
        return {
            "format_version": FORMAT_VERSION,
            "conditions": self._conditions(),
            "record": self._record.state_dict(),
            "boundaries": self._boundaries.state_dict(),
            "output": self._output.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict and not self._only_evaluating:
            check_format(state_dict.get("format_version"), "The checkpoint")
            # Applied when the fit starts, once the evaluation sets are known.
            self._loaded, self._parameters, self._interrupted = state_dict, [], False

    def _start_sequence(self, dirpath_may_be_taken: bool) -> None:
        self._output = RunOutput(dirpath_may_be_taken)
        self._boundaries = TaskBoundaries()
        self._updates = UpdateWatcher()
        self._record = None
        self._loaded = None
        self._parameters = []
        self._warned_unmarked = False
        self._interrupted = False

    def _open_record(self, trainer: Trainer, module: LightningModule) -> None:
        loaded = self._loaded
        if self._record is not None and loaded is None:
            return
        default_seed = global_seed() if loaded is None else loaded["conditions"]["seed"]
        sampling = Sampling(self.num_samples, self.resample, default_seed if self.seed is None else self.seed)
        with random_state.preserved(module.device):
            random_state.seed_cpu(sampling.seed % 2**32)  # a sampler or an iterable set may draw
            eval_sets = open_eval_sets(self.eval_sets, trainer, self.batch_size)
        self._evaluator = Evaluator(eval_sets, sampling, self._scorer, self.record_raw)
        environment = checks.describe_environment(module.device, trainer.world_size)
        record = Record(tuple(one.name for one in eval_sets), self.measure, environment, self.record_raw)
        if loaded is not None:
            checks.check_same_conditions(self._conditions(), loaded["conditions"])
            record.load_state_dict(loaded["record"])
            checks.warn_of_other_environment(environment, record.environment)
            self._boundaries.load_state_dict(loaded["boundaries"])
            self._output.load_state_dict(loaded["output"])
        self._record, self._loaded = record, None

    def _conditions(self) -> dict[str, Any]:
        """What must stay the same along a curve, or a change of it would look like a change of the model."""
        sizes = [[one.name, len(one)] for one in self._evaluator.eval_sets]
        return (
            asdict(self._evaluator.sampling)
            | asdict(self.measure)
            | {"eval_sets": sizes, "record_raw": self.record_raw}
        )

    def _warn_if_unmarked(self, trainer: Trainer, module: LightningModule) -> None:
        if len(self.record.task_names) > 1 and not (
            self._warned_unmarked or self._boundaries.is_marked(trainer, module)
        ):
            self._warned_unmarked = True
            rank_zero_warn(
                "All epochs of this fit count as one task. That is right if each task has its own fit. If tasks "
                "change within a fit, mark the boundary: pass task_fn=lambda trainer, module: trainer.current_epoch, "
                "or keep a `current_task` attribute on the module or datamodule."
            )

    def _begin_task(self, trainer: Trainer) -> None:
        record = self.record
        if record.task_is_open and record.step == record.task_start:
            raise InputError(f"Task {record.task} ended without one optimizer update. Check task_fn or current_task.")
        self._end_task(trainer)
        if record.diverged:
            return
        record.task += 1
        if record.task == 1:
            self._add_row(trainer)
        elif record.task <= len(record.task_names) and math.isnan(record.rows[-1, SCORES + record.task - 1]):
            self._score(trainer, [record.task - 1])  # skipped so far; its head may exist only now
            self._output.row_extended(trainer, record.task - 1)
        self._output.write_metrics()

    def _record_update(self, trainer: Trainer, update: Update) -> None:
        record = self.record
        record.step += 1
        record.lr, record.loss = update.lr, math.nan if update.loss is None else update.loss
        is_dense = record.task > 1 and record.step - record.task_start <= self.dense_steps
        if has_diverged(trainer, update):
            record.add_row()
            self._output.row_added(trainer)
            self._mark_diverged(trainer)
        elif is_dense or record.step % self.every_n_steps == 0:
            self._add_row(trainer)

    def _end_fit(self, trainer: Trainer) -> None:
        record = self.record
        stopped_short = self._planned_updates is not None and record.step < self._planned_updates
        if record.task_is_open and record.step > record.task_start and not stopped_short:
            self._end_task(trainer)
            self._output.write_metrics()

    def _end_task(self, trainer: Trainer) -> None:
        record = self.record
        if record.task_is_open and not record.has_row_for_step:
            self._add_row(trainer)
        if record.task_is_open and not record.diverged:
            record.task_ends.append(record.step)
            self._output.task_ended(trainer)

    def _add_row(self, trainer: Trainer) -> None:
        record = self.record
        followed = len(record.task_names)
        self._score(trainer, range(min(record.task, followed) if self.seen_only else followed))
        self._output.row_added(trainer)

    def _score(self, trainer: Trainer, task_indices: Sequence[int]) -> None:
        record = self.record
        scores = self._evaluator.scores(trainer, task_indices, record.step)
        arrived = range(min(record.task, len(record.task_names)))
        failed = [record.task_names[index] for index, score in scores.items() if math.isnan(score) and index in arrived]
        if failed and record.step == 0:
            raise InputError(f"The {self.measure.name} of {failed[0]!r} is not finite before any training.")
        if not record.has_row_for_step:
            record.add_row()
        record.set_scores(scores)
        if failed:
            self._mark_diverged(trainer)

    def _mark_diverged(self, trainer: Trainer) -> None:
        self.record.diverged = trainer.should_stop = True
        self._output.write_metrics()
        rank_zero_warn(f"The run diverged at step {self.record.step}: its loss or predictions are not finite.")
