"""The measurement of one run: its tasks, its steps, when to evaluate, and divergence."""

import math
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, SupportsFloat

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stabgap_pl.core import checks
from stabgap_pl.core.averaging import WeightAverage
from stabgap_pl.core.eval_sets import EvalSets, Sampling
from stabgap_pl.core.evaluator import Evaluator, ModelEvaluator
from stabgap_pl.core.host import Host
from stabgap_pl.core.last_update import LastUpdate, LaterLoss, stored
from stabgap_pl.core.markers import Markers, plain_marker, task_of
from stabgap_pl.core.options import Options
from stabgap_pl.core.output import Output
from stabgap_pl.core.probes.moment import Position
from stabgap_pl.core.probes.prober import Prober
from stabgap_pl.core.record import Record
from stabgap_pl.core.run import Run
from stabgap_pl.core.scoring import NOT_FINITE, Scores
from stabgap_pl.core.sharing import Team
from stabgap_pl.core.sinks import monitored_scores
from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves, default_task_names
from stabgap_pl.metrics.summary import THESIS_SMOOTHING
from stabgap_pl.seeding import given_seed
from stabgap_pl.storage import formats
from stabgap_pl.storage.files import RAW
from stabgap_pl.storage.schemas import Averaging, Marker, MonitorState


class GapMonitor:
    """Evaluate every task before the first update and after each one, in any training loop, without changing it.

    Args:
        model: The model being trained.
        eval_sets: Datasets or DataLoaders, as a list in the order the tasks arrive, or by name.
        window: Steps after a switch in which the minimum is sought; None for the whole task.
        smoothing: Weight of each new value in the moving average behind smoothed_objective.
        ema_decay: Score a moving average of the weights, which keeps this share at each update. It is `.average`.
        host: For adapters: how their framework moves batches, predicts and logs.
        evaluator: For engines: where the scores come from, in place of `model` and `eval_sets`.
        **options: Any of `stabgap_pl.Options`, such as `dirpath`, `metric`, `every_n_steps` and `setting`.

    Raises:
        InputError: For anything that would make a curve wrong. The message names the remedy.

    Example::

        with GapMonitor(model, test_sets, dirpath="runs/0") as monitor:
            for loader in train_loaders:
                monitor.begin_task()
                for batch in loader:
                    ...
                    optimizer.step()
                    monitor.step()
        print(monitor.summary["mean_height"])
    """

    def __init__(
        self,
        model: nn.Module,
        eval_sets: EvalSets | None,
        *,
        window: int | None = None,
        smoothing: float = THESIS_SMOOTHING,
        ema_decay: float | None = None,
        host: Host | None = None,
        evaluator: Evaluator | None = None,
        **options: Any,
    ) -> None:
        self.options = Options(**options)
        self.average = None if ema_decay is None else WeightAverage(ema_decay)
        self.output = Output(self.options.dirpath)
        self._parameters: list[nn.Parameter] = []
        self._take(model, host or Host())
        if self.options.record_raw and self._host.average is None:
            raise InputError("record_raw needs weight averaging: pass ema_decay.")
        seed = next((seed for seed in (self.options.seed, given_seed()) if seed is not None), 0)
        sampling = Sampling(self.options.num_samples, self.options.resample, seed)
        self._eval_sets = eval_sets
        self._evaluator = evaluator or ModelEvaluator(eval_sets, self.options, sampling, self._model, self._host)
        measures = {channel: observer.measure for channel, observer in self.options.observers().items()}
        raw = {RAW: measures[""]} if self.options.record_raw else {}
        self.record = Record({"": measures[""]} | raw | measures, self._set_names(), self.options.adaptive)
        environment = checks.describe_environment(self._host.device or self._evaluator.device, self._host.processes)
        self._prober = Prober(self.options.probes_by_name(), self._evaluator)
        self.run = Run(self.record, self.options, sampling, self._averaging(), environment, self._prober)
        self.run.measure_with(window, smoothing)
        self._markers = self._earlier_markers = Markers()
        self._warned: set[str] = set()
        self._is_resumed = True
        self._last = LastUpdate(self.run, self.options, self.warn_once)
        self._last.follow(self._evaluator, self._model, self._host)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        self.output.flush()
        self.output.close()

    @property
    def summary(self) -> dict[str, Any]:
        """The content of metrics.json."""
        return deepcopy(self.run.summary())

    @property
    def curves(self) -> Curves:
        """The curves of the main metric: `steps`, and `scores` with a column for each task."""
        return deepcopy(self.record.curves())

    @property
    def directory(self) -> Path | None:
        """Where curves.csv and metrics.json are, once a task has begun."""
        return self.output.directory

    @property
    def diverged(self) -> bool:
        """Whether the weights or predictions are no longer finite. From then on, nothing more is recorded."""
        return self.run.has_diverged

    def begin_task(self, marker: Any = None) -> None:
        """Call before a task's first update, once the model has been made ready for it.

        Args:
            marker: The name of an evaluation set means that set, and a value given before means that task again.
                None, or any other value, means the next set. Repeating the current task's marker changes nothing.
        """
        marker = plain_marker(marker)
        if self.diverged or (marker is not None and marker == self._markers.current):
            self.continue_task()
            return
        task = self._next_task(marker)
        self._end_stretch()
        if self.diverged:
            return
        self._evaluator.follow(self._model, self._host)
        (self._begin_later_task if len(self.record) else self._begin_first_task)(task)
        self._earlier_markers, self._markers = self._markers, self._markers.after(marker, task)
        self.run.is_closed = False
        self._write_status()

    def step(
        self, loss: SupportsFloat | None = None, lr: SupportsFloat | None = None, *, may_be_last: bool = True
    ) -> None:
        """Call after each optimizer update, once the weights are as that update should leave them.

        Args:
            loss: The update's training loss, for the curves.
            lr: The LR that it used.
            may_be_last: Whether the task may end with this update. If so and it is not evaluated, a copy of the
                weights is kept until the next, so that the task's end is scored even if the model is changed first.
        """
        self.count_update(None if loss is None else self.later(loss), lr, may_be_last)
        self.score_update()

    def end_task(self) -> None:
        """End the task now. `begin_task` and `close` do so too, so you need it only to end a task before a change."""
        self._end_stretch()
        self._write_status()

    def close(self) -> None:
        """End the run, as leaving the `with` block does."""
        self.pause()
        self.output.close()
        if missing := self.run.summary()["unfinished_because"]:
            remedy = "Each task needs a begin_task() with a marker of its own or none; num_tasks= allows fewer tasks."
            self.warn_once(f"The run is unfinished, so it has no overall metrics. {missing} {remedy}")

    def state_dict(self) -> dict[str, Any]:
        """The run so far, as plain data and tensors. It loads with `weights_only=True`."""
        last = self._last
        exact, row, kept = last.ahead_of_time()
        position = self._position() if self.record.task_is_open and not self.diverged else None
        due_scores = (row or exact or {}) if last.lacks_row and last.is_due else self._row_of_this_step()
        state: MonitorState = {
            "run_id": self.run.run_id,
            "diverged": self.diverged,
            "closed": self.run.is_closed,
            "environment": self.run.environment,
            "conditions": self.run.conditions() | {"setting": self.run.setting, "run_seed": self.run.run_seed},
            "set_sizes": list(self._evaluator.sizes.values())[: len(self.record.task_names)],
            "record": self.record.state_dict(),
            "markers": list(self._markers.known),
            "marker": self._markers.current,
            "held_scores": stored(exact),
            "held_row": stored(row),
            "kept": kept,
            "directory": str(self.directory) if self.directory else None,
            "loggers": self.output.known_loggers,
            "probes": self._prober.state_dict(position, self._signed(due_scores), last.may_end_a_task),
        }
        if self.average is not None:
            state["average"] = self.average.state_dict(self._model)
        return formats.MONITOR.stamped(state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Carry on a saved run, in the task that it was in: `step()` goes on with that, `begin_task()` leaves it."""
        state, run = formats.MONITOR.read(state_dict, "The checkpoint"), self.run
        saved = state["conditions"]
        if self.options.seed is None and saved["seed"] != run.sampling.seed:
            run.sampling = replace(run.sampling, seed=saved["seed"])
            self._evaluator = ModelEvaluator(self._eval_sets, self.options, run.sampling, self._model, self._host)
        sets = list(zip(state["record"]["task_names"], state["set_sizes"], strict=True))
        now = list(zip(self._set_names(), self._evaluator.sizes.values(), strict=True))[: len(sets)]
        if changes := checks.changes(run.conditions() | {"eval_sets": now}, saved | {"eval_sets": sets}):
            raise InputError(f"The checkpoint's curves were measured differently: {changes}. Keep its settings.")
        if changes := checks.changes(run.environment, state["environment"]):
            self.warn_once(f"This run goes on in another environment, so its rounding will differ: {changes}.")
        run.restore(state)
        self._prober.load_state_dict(state["probes"], self._evaluator)
        self._markers = Markers(tuple((marker, task) for marker, task in state["markers"]), state["marker"])
        if self.average is not None:
            self.average.load_state_dict(state["average"])
        self.output.restore(state["directory"], state["loggers"])
        self._last.follow(self._evaluator, self._model, self._host)
        self._last.restore(state)
        self._is_resumed = True

    def follow(
        self, model: nn.Module, host: Host | None = None, *, is_resumed: bool = False, is_copy: bool = False
    ) -> None:
        """Go on with a model that has taken the last one's place, or under another host."""
        self._parameters = [] if is_copy else self._parameters
        self._take(model, host or self._host)
        self._last.follow(self._evaluator, self._model, self._host)
        averaging = self._averaging()
        if averaging != self.run.averaging:
            raise InputError(
                f"An average lasts for the whole run, but the averaging was {self.run.averaging} and is {averaging}. "
                "Use the same in every task, or call reset() to start another task sequence."
            )
        self._evaluator.follow(self._model, self._host)
        self.output.close()
        self._is_resumed = is_resumed
        if len(self.record):
            self._open_output()

    # The rest of the public methods are for adapters.

    def continue_task(self) -> None:
        """Take up the last task again, if it has been ended."""
        if self.record.task_order and not (self.record.task_is_open or self.diverged):
            self._open_output()
            self.record.task_ends.pop()
            self.run.is_closed = False
            self._write_status()

    def rename_task(self, marker: Any) -> None:
        """The task that has just begun, and has had no update, turns out to have this marker."""
        self.record.withdraw_stretch()
        self._markers = self._earlier_markers
        self.begin_task(marker)

    def later(self, loss: SupportsFloat) -> Callable[[], float]:
        """Reads a loss along with the next scores, so that a step waits for the device only once."""
        read = self._evaluator.readout.later(loss.detach().clone() if isinstance(loss, Tensor) else float(loss))
        return lambda: float(read())

    def count_update(self, loss: LaterLoss | None, lr: SupportsFloat | None, may_be_last: bool) -> None:
        """The first half of `step`, for when the weights may still change."""
        record = self.record
        if self.diverged:
            return
        if not record.task_is_open:
            raise InputError("step() was called outside a task. Call begin_task() before each task's first update.")
        self._open_output()
        record.step, record.lr, record.loss = record.step + 1, math.nan if lr is None else _as_float(lr), math.nan
        self._last.replace(loss, may_be_last)
        self.run.is_interrupted = False
        self._prober.update_counted()
        if self.average is not None:
            self.average.note_update()

    def score_update(self) -> None:
        """The second half of `step`."""
        if self.diverged:
            return
        if self.average is not None:
            self.average.catch_up(self._model)
        try:
            scores = self._last.scores_for_row() if self._last.is_due else None
        except Exception:
            if not self._last.has_ruined_the_weights():  # a model may refuse weights that are not finite
                raise
        if self._last.has_ruined_the_weights():
            self._add_row({})
            self._diverge()
        elif scores is not None:
            self._add_row(scores)
        if self.options.probes and not self.diverged:
            self._prober.update_scored(self._position(), self._signed(self._row_of_this_step()))
        if self._last.may_be_last:
            self.keep_weights()

    def keep_weights(self) -> None:
        """The task may end on the last update after all."""
        self._prober.keep_weights()
        self._last.keep_weights()

    def offer_scores_now(self, *, is_final: bool) -> None:
        """Show the host the last update's scores although it has no row. Between a step's halves they are not final."""
        if self._last.lacks_row:
            scores = self._last.exact_scores()
            self._last.keep_scores(scores if is_final else None)
            self._host.offer(monitored_scores(self.record, self._host.agreed(scores)))

    def pause(self) -> None:
        """Training has come to a regular end, although more may follow."""
        self._end_stretch()
        self.run.is_closed = bool(self.record.task_order)
        self._write_status()

    def warn_if_one_task(self, remedy: str) -> None:
        """A run that has ended in its first task may have had several that nothing told apart."""
        run, marker = self.run, self._markers.current
        if (
            run.is_closed
            and run.status == "running"
            and len(self.record.task_order) == self.options.pretrained_tasks + 1
        ):
            cause = "Nothing marks the tasks" if marker is None else f"The task marker has always been {marker!r}"
            found = f"all training so far is one task of {run.expected_tasks}, and the run is unfinished"
            self.warn_once(f"{cause}, so {found}. {remedy}")

    def warn_once(self, message: str, kind: str | None = None) -> None:
        if self._host.is_writer and (kind or message) not in self._warned:
            self._warned.add(kind or message)
            warnings.warn(message, stacklevel=1)

    def _take(self, model: nn.Module, host: Host) -> None:
        if isinstance(model, DistributedDataParallel):  # its own forward pass would exchange buffers
            group: Any = model.process_group
            model, host.is_writer, host.processes = model.module, group.rank() == 0, group.size()
            host.team = Team(group) if group.size() > 1 else None
        checks.check_model(model)
        if not self.options.allow_new_module:
            checks.check_same_model(self._parameters, model)
        host.average = self.average or host.average
        self._model, self._host, self._parameters = model, host, list(model.parameters())

    def _averaging(self) -> Averaging | None:
        return None if self._host.average is None else self._host.average.description

    def _set_names(self) -> list[str]:
        return [str(key) for key in self._evaluator.sizes]

    def _follow_sets(self) -> None:
        self.record.follow(self._set_names())
        self.run.set_sizes = list(self._evaluator.sizes.values())

    def _next_task(self, marker: Marker) -> int:
        trained = self.record.task_order or list(range(1, self.options.pretrained_tasks + 1))
        if len(trained) == self.options.num_tasks:
            raise InputError(
                f"num_tasks is {len(trained)}, and another task is beginning. For another run, make a new object or "
                "call reset(); if this one has more tasks, raise num_tasks."
            )
        if self.run.is_interrupted and self.record.task_is_open:
            raise InputError(
                f"Training was interrupted in task {self.record.task}, which would now count as complete. Resume it "
                "from its checkpoint, call reset() to start again, or accept it as it is with .monitor.end_task()."
            )
        keys = list(self._evaluator.sizes)
        may_name_a_new_set = marker is not None and tuple(keys) != default_task_names(len(keys))
        if may_name_a_new_set or task_of(marker, self._markers, keys, trained) > len(keys):
            self._evaluator.take_new_sets()
        if (count := len(self._evaluator.sizes)) < max(1, self.options.pretrained_tasks):
            raise InputError(
                f"There are {count} eval_sets, but one at least is needed, and one for each pretrained task."
            )
        task = task_of(marker, self._markers, list(self._evaluator.sizes), trained)
        if self._markers.looks_like_a_position(marker, keys):
            found = f"The marker {marker} means the next set, which is number {task}, and not a position in eval_sets."
            self.warn_once(f"{found} For tasks in another order, give a dict whose keys are the markers.", "position")
        remedy = "If it belongs to this run, pass num_tasks=. For another run, make a new object or call reset()."
        if self.options.num_tasks is None and task > len(self._evaluator.sizes):
            self.warn_once(f"Task {task} has no evaluation set, so it is not followed. {remedy}", "unfollowed")
        elif self.options.num_tasks is None and task in trained and self.run.status == "finished":
            self.warn_once(f"The run had finished, and now goes on with a return to task {task}. {remedy}", "return")
        return task

    def _begin_first_task(self, task: int) -> None:
        """Nothing is recorded or written until the first evaluation has worked."""
        record, names = self.record, self._set_names()
        pretrained = range(1, self.options.pretrained_tasks + 1)
        if pretrained and self._host.average is not None:
            self._host.average.start_from(self._model)
        scores = self._host.agreed(self._evaluate(self._last.due_tasks([*pretrained, task]), [*pretrained, task]))
        if failed := [one for one in (*pretrained, task) if scores[""].get(one) == NOT_FINITE]:
            raise InputError(f"The predictions for {names[failed[0] - 1]!r} are not finite before any training.")
        self._prober.task_starts(self._position(*pretrained, task), self._signed(scores))
        self._follow_sets()
        for one in pretrained:
            record.begin_stretch(one)
            record.task_ends.append(0)
        if pretrained:  # a row belongs to the task that led to it
            record.add_row()
        record.begin_stretch(task)
        if not pretrained:
            record.add_row()
        record.put_scores(scores)
        record.put_start_scores(scores if pretrained else {})
        self._is_resumed = True
        self._open_output()

    def _begin_later_task(self, task: int) -> None:
        """Score the weights that it starts from. Tasks that the last row skipped may only now have their heads."""
        record, known = self.record, self.record.scores()
        arrived = [*record.seen, task]
        skipped = [one for one in self._last.due_tasks(arrived) if one > len(known) or math.isnan(known[one - 1])]
        started = record.seen
        scores = self._host.agreed(self._evaluate(sorted({*started, *skipped}), arrived))
        self._prober.task_starts(self._position(task), self._signed(scores))
        self._open_output()
        self._follow_sets()
        record.begin_stretch(task)
        record.put_start_scores(_only(scores, started))
        record.put_scores(_only(scores, skipped))
        for sink in self.output.sinks:
            sink.row_extended(skipped)
        self._offer_last_row()
        self._check_finite(scores)

    def _end_stretch(self) -> None:
        record = self.record
        if self.diverged or not record.task_is_open:
            return
        self._open_output()
        if not record.has_row_for_step:
            self._add_row(self._last.exact_scores())
        elif record.estimated_tasks():
            self._make_row_exact()
        elif record.step == record.task_start:
            self._score_task_without_updates()
        self.run.is_interrupted = False
        if not (self.diverged or self._evaluator.weights_are_finite()):
            self._diverge()
        if not self.diverged:
            self._prober.task_ends(self._position())
            record.task_ends.append(record.step)
            for sink in self.output.sinks:
                sink.stretches_ended(range(len(record.task_ends), len(record.task_ends) + 1))

    def _score_task_without_updates(self) -> None:
        """It may have learned all the same, as by collecting class means."""
        record, at_switch = self.record, self.record.scores()
        scores = self._host.agreed(self._evaluate(record.seen, record.seen))
        record.put_start_scores(scores)
        if any(abs(score - at_switch[task - 1]) > 0 for task, score in scores[""].items()):
            found = f"Task {record.task} changed the model's scores, but no update was seen, so it has no gaps."
            self.warn_once(f"{found} Updates that no torch optimizer makes need GapMonitor.step().", "no update")

    def _position(self, *beginning: int) -> Position:
        """For the probes: now, or once the tasks that are `beginning` have begun."""
        record = self.record
        steps_in_task = 0 if beginning else record.step - record.task_start
        return Position(
            record.step, steps_in_task, (*record.task_order, *beginning), len(self._evaluator.sizes), record.lr
        )

    def _signed(self, scores: Scores) -> dict[int, float]:
        """Of the weights being trained if they are scored, and such that less is worse."""
        sign = self.record.measures[""].sign
        return {task: sign * score for task, score in scores.get(RAW, scores.get("", {})).items()}

    def _row_of_this_step(self) -> Scores:
        return self.record.last_row_by_task() if self.record.has_row_for_step else {}

    def _evaluate(self, tasks: list[int], arrived: list[int]) -> Scores:
        return self._evaluator.scores(tasks, self.record.step, arrived)

    def _make_row_exact(self) -> None:
        scores = self._host.agreed(self._last.exact_scores())
        self._last.keep_scores(None)
        self.record.replace_estimates(scores[""])
        for sink in self.output.sinks:
            sink.row_made_exact()
        self._offer_last_row()
        self._check_finite(scores)

    def _add_row(self, scores: Scores) -> None:
        # Processes may differ in BatchNorm statistics; the writer's model is the one that is saved.
        scores = self._host.agreed(scores)
        self._last.read_loss()
        self.record.add_row()
        self.record.put_scores(scores)
        self._last.row_added()
        for sink in self.output.sinks:
            sink.row_added()
        self._offer_last_row()
        self._check_finite(scores)

    def _check_finite(self, scores: Scores) -> None:
        if any(score == NOT_FINITE and task in self.record.task_order for task, score in scores.get("", {}).items()):
            self._diverge()

    def _diverge(self) -> None:
        self.run.has_diverged = True
        self._write_status()
        self.warn_once(f"The run diverged at step {self.record.step}: its weights or predictions are not finite.")

    def _open_output(self) -> None:
        if self.output.is_open:
            if self.output.was_taken_over:
                self.output.open(self.run, self._host, whole_curves=True)
            return
        self.output.open(self.run, self._host, whole_curves=self._is_resumed)
        self._offer_last_row()
        if (held := self._last.held_row) is not None:
            self._add_row(held)

    def _offer_last_row(self) -> None:
        if self._host.offers_scores:
            self._host.offer(monitored_scores(self.record, self.record.last_row_by_task()))

    def _write_status(self) -> None:
        if len(self.record):
            self._open_output()
        for sink in self.output.sinks:
            sink.status_changed()


def _only(scores: Scores, tasks: list[int]) -> Scores:
    return {channel: {task: by_task[task] for task in tasks} for channel, by_task in scores.items()}


def _as_float(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)
