"""Calling a run's probes when each is due, and keeping what they have recorded."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from stabgap_pl.core.eval_sets import by_name
from stabgap_pl.core.evaluator import Evaluator, ModelEvaluator
from stabgap_pl.core.probes.base import Probe, ProbeError
from stabgap_pl.core.probes.choices import describe
from stabgap_pl.core.probes.isolation import isolated
from stabgap_pl.core.probes.moment import Moment, Position
from stabgap_pl.core.snapshot import Snapshot
from stabgap_pl.errors import InputError
from stabgap_pl.seeding import Purpose, generator
from stabgap_pl.storage.probes import Tables
from stabgap_pl.storage.schemas import ProbeDescription, ProbesState

Hook = Literal["measure", "prepare", "task_ended"]
_PLAIN = (bool, int, float, str, type(None))


@dataclass
class _Progress:
    """
    Attributes:
        ending: The rows that there will be if the task ends on this step; None until they are needed.
        lows: Each old task's lowest score since the switch, signed so that less is worse.
        measured: The probes that have measured `step`.
    """

    tables: Tables = field(default_factory=dict)
    ending: Tables | None = None
    memory: dict[str, dict[str, object]] = field(default_factory=dict)
    lows: list[tuple[int, float]] = field(default_factory=list)
    step: int = 0
    measured: list[str] = field(default_factory=list)


class Prober:
    """Without probes, each method does nothing."""

    def __init__(self, probes: dict[str, Probe], evaluator: Evaluator) -> None:
        self._probes, self._main, self._progress = probes, evaluator, _Progress()
        self._evaluators: dict[tuple[int | None, str], ModelEvaluator] = {}
        self._kept_weights: Snapshot | None = None

    @property
    def descriptions(self) -> dict[str, ProbeDescription]:
        return {name: describe(probe) for name, probe in self._probes.items()}

    def tables(self, task_has_ended: bool) -> Tables:
        progress = self._progress
        return _joined(progress.tables, (progress.ending or {}) if task_has_ended else {})

    def task_starts(self, position: Position, scores: Mapping[int, float]) -> None:
        """If a probe raises, all stays as it was. So this comes before the task is recorded."""
        if not self._probes:
            return
        before, stretch = self._progress, len(position.order)
        tables = _joined(before.tables, before.ending or {})
        for rows in tables.values():
            while rows and rows[-1]["stretch"] == stretch:  # of a task that has turned out to be another
                rows.pop()
        progress = _Progress(tables, memory=deepcopy(before.memory))
        for evaluator in self._evaluators.values():
            evaluator.forget_trials()
        self._probe(progress, position, scores)
        self._progress, self._kept_weights = progress, None

    def update_counted(self) -> None:
        self._progress.ending = self._kept_weights = None

    def update_scored(self, position: Position, scores: Mapping[int, float]) -> None:
        if self._probes:
            self._probe(self._progress, position, scores)

    def keep_weights(self) -> None:
        """The task may end on this step, and the model may be changed before that is known."""
        if self._probes and self._kept_weights is None and self._progress.ending is None:
            self._kept_weights = self._main.keep_weights()

    def task_ends(self, position: Position) -> None:
        if self._probes and self._progress.ending is None:
            self._progress.ending = self._ending(self._progress, position)

    def state_dict(self, position: Position | None, scores: Mapping[int, float], may_end: bool) -> ProbesState:
        """With a `position`, what is due there is measured ahead of time, since the weights will be gone."""
        own = self._progress
        progress = replace(own, tables=_joined(own.tables, {}), memory=deepcopy(own.memory))
        if self._probes and position is not None:
            if progress.step < position.step:
                self._probe(progress, position, scores)
            if may_end and progress.ending is None:
                progress.ending = self._ending(progress, position)
        return {
            "tables": msgspec.json.encode(progress.tables).decode(),
            "ending": msgspec.json.encode(progress.ending).decode(),
            "memory": apply_to_collection(progress.memory, Tensor, lambda tensor: tensor.detach().cpu()),
            "lows": progress.lows,
            "step": progress.step,
            "measured": progress.measured,
        }

    def load_state_dict(self, state: ProbesState, evaluator: Evaluator) -> None:
        self._main, self._evaluators, self._kept_weights = evaluator, {}, None
        tables, ending = msgspec.json.decode(state["tables"]), msgspec.json.decode(state["ending"])
        lows = [(task, low) for task, low in state["lows"]]
        self._progress = _Progress(tables, ending, deepcopy(state["memory"]), lows, state["step"], state["measured"])

    def _probe(self, progress: _Progress, position: Position, scores: Mapping[int, float]) -> None:
        lows, has_old_tasks = dict(progress.lows), bool(position.old_tasks)
        new_lows = {
            task: scores[task] for task in position.old_tasks if scores.get(task, math.nan) < lows.get(task, math.inf)
        }
        progress.lows, progress.step, progress.measured = [*(lows | new_lows).items()], position.step, []
        for name, probe in self._probes.items():
            steps = position.steps_in_task
            if not steps or probe.is_due(steps, has_old_tasks) or (probe.at_lows and new_lows):
                self._call(name, "measure", position, progress.memory, progress.tables)
                progress.measured.append(name)
            if type(probe).prepare is not Probe.prepare and probe.is_due(steps + 1, has_old_tasks):
                self._call(name, "prepare", position, progress.memory, progress.tables)

    def _ending(self, progress: _Progress, position: Position) -> Tables:
        tables, memory, kept = Tables(), deepcopy(progress.memory), self._kept_weights
        with kept.applied() if kept else nullcontext():
            for name in self._probes:
                if name not in progress.measured:
                    self._call(name, "measure", position, memory, tables, kept)
                self._call(name, "task_ended", position, memory, tables, kept)
        return tables

    def _call(
        self,
        name: str,
        hook: Hook,
        position: Position,
        memory: dict[str, dict[str, object]],
        tables: Tables,
        kept: Snapshot | None = None,
    ) -> None:
        with _naming_the_probe(name):
            evaluator = self._evaluator_for(name, kept)
            now = Moment(position, evaluator, memory.setdefault(name, {}))
            seed = int(generator(evaluator.seed, Purpose.PROBES, position.step).integers(2**32))
            try:
                with isolated(now.model, evaluator.host, evaluator.device, seed):
                    getattr(self._probes[name], hook)(now)
            except Exception:
                if evaluator.weights_are_finite():  # else the run is about to be found diverged
                    raise
            _check_plain(now.memory)
        for table, row in now.rows:
            tables.setdefault(f"{name}.{table}" if table else name, []).append(row)

    def _evaluator_for(self, name: str, kept: Snapshot | None) -> ModelEvaluator:
        """Not that of the curves, whose choice of engine must not depend on the probes."""
        probe, main = self._probes[name], self._main
        assert isinstance(main, ModelEvaluator)
        key = probe.num_samples, "" if probe.samples is None else name
        if key not in self._evaluators:
            self._evaluators[key] = main.with_other_samples(probe.num_samples, of_other_sets=probe.samples is not None)
        evaluator, model = self._evaluators[key], kept.model if kept else main.model
        if evaluator.model is not model or evaluator.host is not main.host:
            evaluator.follow(model, main.host)
        if len(evaluator.sizes) < len(main.sizes):
            evaluator.take_sets(_sets_for([*main.sizes], probe.samples))
        return evaluator


def _sets_for(keys: list[Any], samples: Any) -> dict[Any, Any]:
    """A mapping goes by the evaluation sets' names, and a list by their order."""
    given = by_name(samples)
    sets = given if isinstance(samples, Mapping) else dict(zip(keys, given.values(), strict=False))
    if missing := [key for key in keys if key not in sets]:
        raise InputError(f"its samples= has no set for {missing[0]!r}")
    return {key: sets[key] for key in keys}


@contextmanager
def _naming_the_probe(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {str(error)[:300]}"
        refusal = ProbeError(f"The probe {name} cannot measure: {cause.rstrip('.')}.")
        refusal.name = name
        raise refusal from error


def _check_plain(value: object) -> None:
    """A checkpoint that held anything else would not load."""
    if isinstance(value, dict | list | tuple):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_plain(item)
    elif type(value) not in _PLAIN and not isinstance(value, Tensor):
        raise InputError(f"now.memory takes tensors, numbers, text, lists and dicts, not a {type(value).__name__}")


def _joined(first: Tables, second: Tables) -> Tables:
    return {name: [*first.get(name, ()), *second.get(name, ())] for name in {**first, **second}}
