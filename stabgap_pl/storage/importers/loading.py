"""From the paths and options of `stabgap analyze` to curves."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_CURVE_CELLS, MAX_TASKS, check_count
from stabgap_pl.metrics.curves import Curves, Steps, Values
from stabgap_pl.storage.files import CURVES_FILE, ESTIMATE, OWN_TAG_PREFIX, RAW, SHARE, SHARE_TAG, column_name
from stabgap_pl.storage.identity import with_setting
from stabgap_pl.storage.importers.columns import check_task_order
from stabgap_pl.storage.importers.measures import check_is_accuracy, find_measure, restated
from stabgap_pl.storage.importers.names import is_alike, split_run
from stabgap_pl.storage.importers.options import Options
from stabgap_pl.storage.importers.paths import Column, open_columns
from stabgap_pl.storage.importers.series import on_steps, read_filled, read_own
from stabgap_pl.storage.importers.source import Origin
from stabgap_pl.storage.importers.stretches import find_stretches
from stabgap_pl.storage.importers.timeline import Timeline, origin_of, read_timeline
from stabgap_pl.storage.runs import read_curves, read_metrics, with_results
from stabgap_pl.storage.schemas import Status


@dataclass(frozen=True)
class Loaded:
    """Curves and how they were read.

    Attributes:
        stored: The run's metrics.json, if it has one.
        logged_steps: By switch, the log's own step of the reference, where `step_offset` may not give it.
    """

    curves: Curves
    status: Status
    columns: list[str]
    step_offset: int
    stored: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    logged_steps: dict[int, int] = field(default_factory=dict)
    forward_share: float = 1.0


def load(paths: list[Path], options: Options) -> Loaded:
    _check_switches(options.switches or [])
    folder = paths[0].parent if paths[0].name == CURVES_FILE else paths[0]
    stored = (read_metrics(folder) if len(paths) == 1 else None) or {}
    if stored:
        stored = with_setting(folder, with_results(folder, stored))
        if _agrees(options, stored):
            return _load_run(folder, stored, options)
    notes: list[str] = []
    columns = open_columns(paths, options, notes)
    check_count("The number of task columns", len(columns), most=MAX_TASKS)
    first, origin = columns[0], origin_of(columns, options)
    if origin is Origin.STABGAP and options.switches is None:
        check_task_order(first.source, [column.name for column in columns])
    if origin is Origin.AVALANCHE_TABLE:
        options = _with_a_switch_for_each_experience(columns, options)
        notes.append("A step here is a whole experience, so a height shows what was forgotten, not the gap on the way.")
    timeline = read_timeline(columns, origin, options, notes)
    measure, factor = find_measure(columns, timeline.series, stored, options)
    steps = np.unique(np.concatenate([one.steps for one in timeline.series]))
    check_count("The number of rows times task columns", len(steps) * len(columns), most=MAX_CURVE_CELLS)
    scores = _scaled(np.column_stack([on_steps(one, steps) for one in timeline.series]), factor)
    if factor != 1:
        notes.append("Values were read as fractions and are shown in percent.")
    task_ends, order, status = find_stretches(first, timeline, origin, stored, options, notes)
    labels = [column.label for column in columns]
    names = {column_name("", task): name for task, name in enumerate(stored.get("task_names", ()), 1)}
    lr = _learning_rate(first, steps, timeline.offset) if origin is Origin.STABGAP else None
    curves = Curves(steps, scores, task_ends, tuple(names.get(one, one) for one in labels), measure, lr, None, order)
    share = stored["forward_share"] if stored.get("adaptive") else _forward_share(columns)
    curves = replace(curves, start_scores=_start_scores(curves, columns, timeline, factor), is_estimate=bool(share))
    if not stored:
        check_is_accuracy(curves, columns, options)
    return Loaded(curves, status, labels, timeline.offset, stored, notes, timeline.logged_steps, share or 1.0)


def _check_switches(switches: list[int]) -> None:
    if any(earlier >= later and (earlier, later) != (0, 0) for earlier, later in pairwise([0, *switches])):
        raise InputError(
            "--switches must be increasing step counts, after a 0 for each pretrained task; "
            f"got {' '.join(map(str, switches))}."
        )


def _agrees(options: Options, stored: dict[str, Any]) -> bool:
    """Whether the options say nothing about steps that the run does not say itself."""
    recorded = stored["task_ends"][: len(stored["task_order"]) - 1]
    without_empty_tasks = list(dict.fromkeys(filter(None, recorded)))
    same_switches = options.switches in (None, recorded, without_empty_tasks)
    same_rows = is_alike(options.step_column or "step", "step") and not options.task_column
    return same_switches and same_rows and not options.step_offset


def _load_run(folder: Path, stored: dict[str, Any], options: Options) -> Loaded:
    """A run folder says what its columns are. `--columns` may choose another channel, or the first tasks only."""
    tasks = range(1, len(stored["task_names"]) + 1)
    channels = {name: [column_name(name, t) for t in tasks] for name in ("", RAW, *stored.get("other_metrics", ()))}
    wanted = options.columns or channels[""]
    fitting = (name for name, own in channels.items() if _begins_with(own, wanted))
    if (channel := next(fitting, None)) is None:
        firsts = ", ".join(own[0] for own in channels.values())
        raise InputError(f"--columns must list one metric's tasks from the first on, beginning with one of {firsts}.")
    curves, kept = read_curves(folder, stored, channel), slice(len(wanted))
    if np.isnan(curves.scores[:, kept]).all():
        raise InputError(f"{folder / CURVES_FILE} has no numbers in {wanted[0]!r}.")
    measure, factor = restated(curves.measure, options)
    scores, starts = (x if x is None else factor * x[:, kept] for x in (curves.scores, curves.start_scores))
    assert scores is not None
    names = curves.task_names[kept]
    curves = replace(curves, scores=scores, start_scores=starts, raw_scores=None, task_names=names, measure=measure)
    return Loaded(curves, stored["status"], channels[channel][kept], 0, stored, forward_share=stored["forward_share"])


def _begins_with(names: list[str], wanted: list[str]) -> bool:
    return len(wanted) <= len(names) and all(map(is_alike, names, wanted, strict=False))


def _with_a_switch_for_each_experience(columns: list[Column], options: Options) -> Options:
    last = max(int(read_filled(one.source, one.name).steps.max()) for one in columns)
    check_count("The number of experiences", last + 1, most=MAX_TASKS)
    offset = 1 if options.step_offset is None else options.step_offset
    return replace(options, switches=[*range(offset, last + offset)]) if options.switches is None else options


def _scaled(values: Values, factor: int) -> Values:
    return values if factor == 1 else np.round(factor * values, 11)  # 0.9415 is 94.15, not 94.15000000000001


def _start_scores(curves: Curves, columns: list[Column], timeline: Timeline, factor: int) -> Values | None:
    """From evaluations between tasks; or from the boundary_change that the callbacks log where a stretch ends."""
    switches = [0, *curves.task_ends[:-1]][: len(curves.task_ends)]
    between = [[own.get(switch, np.nan) for own in timeline.start_scores] for switch in switches]
    starts = _scaled(np.array(between).reshape(len(switches), len(columns)), factor)
    for index, column in enumerate(columns):
        run, key = split_run(column.name)
        metric, _, label = key.partition("/")
        if (tag := f"{run}{metric}_gap/{label}/boundary_change") in column.source.names:
            changes = read_own(column.source, tag, timeline.offset)
            for end, change in zip(changes.steps, changes.values, strict=True):
                if end in curves.task_ends:
                    row = curves.task_ends.index(end)
                    _, at_switch = curves.between(index + 1, switches[row], switches[row])
                    starts[row, index] = at_switch[0] + factor * change if len(at_switch) else np.nan
    return None if np.isnan(starts).all() else starts


def _forward_share(columns: list[Column]) -> float | None:
    """None unless the log is that of an adaptive run."""
    source = columns[0].source
    tasks = range(1, len(columns) + 1) if source.find(column_name(ESTIMATE, 1)) else ()
    names = [source.find(SHARE_TAG, beside=columns[0].name), *(source.find(column_name(SHARE, task)) for task in tasks)]
    shares = [source.read(name).values for name in names if name]
    return float(np.nanmean(np.concatenate(shares))) if shares else None


def _learning_rate(column: Column, steps: Steps, offset: int) -> Values | None:
    name = column.source.find(f"{OWN_TAG_PREFIX}lr", "lr", beside=column.name)
    return None if name is None else on_steps(read_own(column.source, name, offset), steps)
