"""The tasks' series, with one value for each count of updates."""

from dataclasses import dataclass

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.storage.importers.columns import is_own_tag
from stabgap_pl.storage.importers.names import OWN_TAG, split_run, words
from stabgap_pl.storage.importers.offsets import evident_offset, in_updates, usual_offset
from stabgap_pl.storage.importers.options import Options
from stabgap_pl.storage.importers.paths import Column
from stabgap_pl.storage.importers.restarts import join_restarts, read_epochs
from stabgap_pl.storage.importers.series import read_filled, read_own
from stabgap_pl.storage.importers.source import Origin, Series


@dataclass(frozen=True)
class Timeline:
    """
    Attributes:
        start_scores: For each series, by switch: the score of a model that was changed between the tasks.
        logged_steps: By switch, the step under which the log has the first task's reference, where that is known.
    """

    series: list[Series]
    offset: int
    start_scores: list[dict[int, float]]
    logged_steps: dict[int, int]


def origin_of(columns: list[Column], options: Options) -> Origin:
    origins = {_origin(column, options) for column in columns}
    if options.step_offset is None and len({usual_offset(columns[0].source, origin) for origin in origins}) > 1:
        raise InputError("These columns number their steps differently. Analyze them apart, or pass --step-offset.")
    return _origin(columns[0], options)


def read_timeline(columns: list[Column], origin: Origin, options: Options, notes: list[str]) -> Timeline:
    source, switches = columns[0].source, options.switches or []
    offset = usual_offset(source, origin) if options.step_offset is None else options.step_offset
    if origin is Origin.STABGAP:
        series = [_from_step_0(read_own(one.source, one.name, offset), one, offset) for one in columns]
        return Timeline(series, offset, [{} for _ in columns], {})
    logged = [read_filled(one.source, one.name) for one in columns]
    series, epochs = _running_on(columns, logged, options, offset, notes)
    if options.switches is None:
        raise InputError(
            f"{source.path} does not say when tasks change. Give the number of updates before each switch, "
            "as in --switches 500 1000."
        )
    if options.step_offset is None:
        offset = evident_offset(source, origin, series, switches)
    if offset == 1 and origin is not Origin.AVALANCHE_TABLE and options.between_tasks != "none":
        counted = in_updates(series, epochs, origin, switches)
        if any((one.steps == before.steps).any() for one, before in zip(counted, series, strict=True)):
            notes.append("Evaluations outside training keep their step, which counts updates already.")
    else:
        counted = [one._replace(steps=one.steps + offset) for one in series]
    settled = [
        _one_per_step(_from_step_0(one, column, offset), column, origin, options)
        for one, column in zip(counted, columns, strict=True)
    ]
    first = settled[0][0].take(np.isin(settled[0][0].steps, switches))
    steps = logged[0].steps[logged[0].rows.searchsorted(first.rows)]
    logged_steps = dict(zip(first.steps.tolist(), steps.tolist(), strict=True))
    return Timeline([one for one, _ in settled], offset, [starts for _, starts in settled], logged_steps)


def _origin(column: Column, options: Options) -> Origin:
    source, step = column.source, words(column.source.step_name)
    if is_own_tag(source, column.name):
        counts_calls = step == ("step",) and (source.is_wandb_chart or source.step_name == "_step")
        if counts_calls and options.step_offset is None:
            raise InputError(
                f"W&B's {source.step_name!r} in {source.path} counts calls to log. Export with trainer/global_step as "
                "the x axis, or pass --step-offset 0 if it does count updates."
            )
        return Origin.STABGAP
    # An export has only the chosen tags, so ours may come without the one that marks them.
    may_be_own = step == ("trainer", "global", "step") and OWN_TAG.fullmatch(split_run(column.name)[1])
    return Origin.PERHAPS_LIGHTNING if may_be_own else source.origin


def _running_on(
    columns: list[Column], logged: list[Series], options: Options, offset: int, notes: list[str]
) -> tuple[list[Series], Series | None]:
    """The series sorted by steps that never restart, and the first log's epochs on those steps."""
    is_one_log = all(one.source is columns[0].source for one in columns)
    groups = [range(len(columns))] if is_one_log else [range(index, index + 1) for index in range(len(columns))]
    series, all_epochs, has_restarts = list[Series](), list[Series | None](), False
    for group in groups:
        source, own = columns[group[0]].source, logged[group.start : group.stop]
        epochs = read_epochs(source)
        if joined := join_restarts(source, own, epochs, options.switches, offset):
            (own, epochs), has_restarts = joined, True
        for index, one in zip(group, own, strict=True):
            # Points out of order no longer show which of a step's values came first.
            if one.by_step() is not one:
                _check_no_conflict(one, columns[index])
        series += [one.by_step() for one in own]
        all_epochs.append(epochs)
    if has_restarts:
        notes.append("The steps begin again with each task, and were counted on from each switch.")
    return series, all_epochs[0]


def _from_step_0(series: Series, column: Column, offset: int) -> Series:
    if series.steps[0] < 0:
        raise InputError(
            f"--step-offset {offset} moves {column.name!r} to step {series.steps[0]}, before training began."
        )
    return series


def _one_per_step(series: Series, column: Column, origin: Origin, options: Options) -> tuple[Series, dict[int, float]]:
    """Of several values where a task ends, the first is its last update's, and the last what the next starts from."""
    steps = series.steps
    is_first = np.append(True, steps[1:] != steps[:-1])
    if is_first.all():
        return series, {}
    at_bound = np.isin(steps, [0, *(options.switches or ()), steps[-1]]) & (origin is not Origin.AVALANCHE_TABLE)
    _check_no_conflict(series.take(~at_bound), column)
    # Avalanche's tags name their data, so only the model can differ.
    meaning = options.between_tasks or ("changed" if origin is Origin.AVALANCHE else None)
    if meaning in (None, "none") and (step := series.first_conflict()) is not None:
        raise InputError(
            f"{column.source.path} has different values of {column.name!r} after {step} updates. "
            "Pass --between-tasks changed if the model was changed between tasks, ignore to keep the first value, or "
            "none if all were logged in training. If they are tasks' rows, pass --task-column."
        )
    later = series.take(at_bound & ~is_first & (meaning == "changed"))
    starts = dict(zip(later.steps.tolist(), later.values.tolist(), strict=True))
    kept = series.take(is_first)
    if 0 in starts:  # training starts from the last
        kept.values[0] = starts.pop(0)
    return kept, starts


def _check_no_conflict(series: Series, column: Column) -> None:
    if (step := series.first_conflict()) is not None:
        raise InputError(
            f"{column.source.path} has different values of {column.name!r} near step {step}. If it has a row for "
            "each task, pass --task-column; if several runs, keep one. Or check --switches and --step-column."
        )
