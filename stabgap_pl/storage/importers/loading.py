"""From the paths and options of `stabgap analyze` to curves."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_CURVE_CELLS, MAX_TASKS, check_count
from stabgap_pl.metrics.curves import Curves, Measure, Steps, Values
from stabgap_pl.storage.files import CURVES_FILE, OWN_TAG_PREFIX, RAW, column_name
from stabgap_pl.storage.importers.columns import check_task_order, choose_columns, find_column, is_own_tag
from stabgap_pl.storage.importers.delimited import read_delimited
from stabgap_pl.storage.importers.series import Scale, detect_scale, on_steps, origin_of, read_in_order, step_offset
from stabgap_pl.storage.importers.source import Origin, Series, Source, words
from stabgap_pl.storage.runs import read_curves, read_metrics
from stabgap_pl.storage.schemas import Status


@dataclass(frozen=True)
class Options:
    """None leaves a choice to the file."""

    switches: list[int] | None = None
    columns: list[str] | None = None
    step_column: str | None = None
    step_offset: int | None = None
    scale: Scale | None = None
    lower_is_better: bool = False


@dataclass(frozen=True)
class Loaded:
    """Curves and how they were read. `stored` is the run's metrics.json, if it has one."""

    curves: Curves
    status: Status
    columns: list[str]
    step_offset: int
    stored: dict[str, Any]
    notes: list[str] = field(default_factory=list)


def load(paths: list[Path], options: Options) -> Loaded:
    folder = paths[0].parent if paths[0].name == CURVES_FILE else paths[0]
    stored = (read_metrics(folder) if len(paths) == 1 else None) or {}
    if stored and _agrees(options, stored):
        return _load_run(folder, stored, options)
    sources = [open_source(path, options.step_column) for path in paths]
    first = sources[0]
    chosen = [(one, name) for one in sources for name in choose_columns(one, options.columns, options.lower_is_better)]
    check_count("The number of task columns", len(chosen), most=MAX_TASKS)
    offsets = {step_offset(one, name, options.step_offset) for one, name in chosen}
    if len(offsets) > 1:
        raise InputError("These columns number their steps differently. Analyze them apart, or pass --step-offset.")
    (offset,), origin = offsets, origin_of(*chosen[0])
    if origin is Origin.STABGAP and options.switches is None:
        check_task_order(first, [name for _, name in chosen])
    series = [read_in_order(one, name, offset, origin) for one, name in chosen]
    columns = [name if len(sources) == 1 else f"{one.path.stem}: {name}" for one, name in chosen]

    notes: list[str] = []
    values = dict(zip(columns, (values for _, values in series), strict=True))
    measure, factor = _measure(values, options, _stated_measure(*chosen[0], stored, options))
    steps = np.unique(np.concatenate([steps for steps, _ in series]))
    check_count("The number of rows times task columns", len(steps) * len(series), most=MAX_CURVE_CELLS)
    scores = np.column_stack([on_steps(one, steps) for one in series])
    if factor != 1:
        scores = np.round(factor * scores, 11)  # 0.9415 is 94.15, not 94.15000000000001
        notes.append("Values were read as fractions and are shown in percent.")
    task_ends, order, status = _stretches(first, series, options, stored, offset, origin, notes)
    names = dict(zip((f"task_{n}" for n in range(1, MAX_TASKS + 1)), stored.get("task_names", ()), strict=False))
    task_names = tuple(names.get(column, column) for column in columns)
    lr = _learning_rate(first, steps, offset) if origin is Origin.STABGAP else None
    curves = Curves(steps, scores, task_ends, task_names, measure, lr, task_order=order)
    curves = replace(curves, start_scores=_logged_start_scores(curves, chosen, offset, factor))
    return Loaded(curves, status, columns, offset, stored, notes)


def _agrees(options: Options, stored: dict[str, Any]) -> bool:
    """Whether the options say nothing about steps that the run does not say itself."""
    ends = stored["task_ends"][: len(stored["task_order"]) - 1]
    same_switches = options.switches is None or set(options.switches) - {0} == set(ends) - {0}
    return same_switches and not options.step_offset and words(options.step_column or "step") == ["step"]


def _load_run(folder: Path, stored: dict[str, Any], options: Options) -> Loaded:
    """A run folder says what its columns are. `--columns` may choose another channel, or the first tasks only."""
    tasks = range(1, len(stored["task_names"]) + 1)
    channels = {name: [column_name(name, t) for t in tasks] for name in ("", RAW, *stored.get("other_metrics", ()))}
    wanted = options.columns or channels[""]
    fitting = (name for name, own in channels.items() if [*map(words, own[: len(wanted)])] == [*map(words, wanted)])
    if (channel := next(fitting, None)) is None:
        firsts = ", ".join(own[0] for own in channels.values())
        raise InputError(f"--columns must list one metric's tasks from the first on, beginning with one of {firsts}.")
    curves, kept = read_curves(folder, stored, channel), slice(len(wanted))
    if np.isnan(curves.scores[:, kept]).all():
        raise InputError(f"{folder / CURVES_FILE} has no numbers in {wanted[0]!r}.")
    measure, factor = _measure({}, options, curves.measure)
    scores, starts = (x if x is None else factor * x[:, kept] for x in (curves.scores, curves.start_scores))
    assert scores is not None
    names = curves.task_names[kept]
    curves = replace(curves, scores=scores, start_scores=starts, raw_scores=None, task_names=names, measure=measure)
    return Loaded(curves, stored["status"], channels[channel][kept], 0, stored)


def open_source(path: Path, step_column: str | None) -> Source:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    tables = [path / CURVES_FILE, path / "metrics.csv"] if path.is_dir() else [path] * ("tfevents" not in path.name)
    for table in tables:
        if table.is_file():
            return read_delimited(table, step_column)
    if "tfevents" in path.name or any(path.glob("*tfevents*")):
        from stabgap_pl.storage.importers.events import read_events  # protobuf is slow to import

        return read_events(path)
    inner = next(path.glob("version_*"), None)
    hint = f" Name one run's folder, such as {inner}." if inner else ""
    raise InputError(f"{path} has no {CURVES_FILE}, metrics.csv or TensorBoard event file.{hint}")


def _stated_measure(source: Source, name: str, stored: dict[str, Any], options: Options) -> Measure | None:
    """What a column measures, if its run says so."""
    if stored:
        channel = name.lower().rpartition("_task_")[0]
        others = {key.lower(): results for key, results in stored.get("other_metrics", {}).items()}
        return Measure(**others.get(channel, stored)["measure"])
    is_other_metric = is_own_tag(source, name) and "acc" not in name.partition("/")[0].lower()
    if (is_other_metric or "loss" in words(name)) and not (options.lower_is_better or options.scale):
        raise InputError(
            f"{name!r} is no accuracy, and a log does not say which way is better. Analyze the run's folder, or pass "
            "--lower-is-better, or --scale if higher is better."
        )
    return None


def _measure(columns: dict[str, Values], options: Options, stated: Measure | None) -> tuple[Measure, int]:
    """What the columns measure, and the factor that brings them to its unit."""
    if stated is not None:
        percent = stated.percent if options.scale is None else options.scale != "raw"
        measure = Measure(stated.name, stated.higher_is_better and not options.lower_is_better, percent)
        return measure, 100 if options.scale == "fraction" else 1
    scale = options.scale or ("raw" if options.lower_is_better else detect_scale(columns))
    name = "score" if scale == "raw" or options.lower_is_better else "accuracy"
    return Measure(name, not options.lower_is_better, scale != "raw"), 100 if scale == "fraction" else 1


def _logged_start_scores(curves: Curves, chosen: list[tuple[Source, str]], offset: int, factor: int) -> Values | None:
    """The callbacks log each gap's boundary_change at the step at which its stretch ends."""
    starts = np.full((len(curves.task_ends), len(chosen)), np.nan)
    for column, (source, name) in enumerate(chosen):
        metric, _, label = name.partition("/")
        if (tag := f"{metric}_gap/{label}/boundary_change") in source.names:
            at_switches = dict(zip(curves.steps.tolist(), curves.scores[:, column], strict=True))
            for end, change in zip(*read_in_order(source, tag, offset, Origin.STABGAP), strict=True):
                if end in curves.task_ends:
                    row = curves.task_ends.index(end)
                    starts[row, column] = at_switches.get(curves.start_of(row + 1), np.nan) + factor * change
    return None if np.isnan(starts).all() else starts


def _learning_rate(source: Source, steps: Steps, offset: int) -> Values | None:
    name = find_column(source, f"{OWN_TAG_PREFIX}lr", "lr")
    return None if name is None else on_steps(read_in_order(source, name, offset, Origin.STABGAP), steps)


def _stretches(
    source: Source,
    series: list[Series],
    options: Options,
    stored: dict[str, Any],
    offset: int,
    origin: Origin,
    notes: list[str],
) -> tuple[tuple[int, ...], tuple[int, ...], Status]:
    """Where each stretch of training ends, which task each trains, and how the run ended."""
    if stored and options.switches is None:
        return tuple(end + offset for end in stored["task_ends"]), tuple(stored["task_order"]), stored["status"]
    if options.switches is None:
        switches, order = _recorded_switches(source, offset, origin)
    else:
        switches, order = options.switches, tuple(range(1, len(options.switches) + 2))
        if any(earlier >= later for earlier, later in pairwise([0, *switches])):
            raise InputError(f"--switches must be increasing step counts above 0, got {' '.join(map(str, switches))}.")
    check_count("The number of tasks", max(order), most=MAX_TASKS)
    last_steps = [int(steps[-1]) for task, (steps, _) in enumerate(series, 1) if task in order]
    if not last_steps:
        raise InputError(f"{source.path} has no column for task {order[0]}, which it trains first.")
    status: Status = stored.get("status", "finished")
    if source.diverged_column:
        status = "diverged"
        notes.append(f"{source.diverged_column!r} shows that the run diverged.")
    elif origin is Origin.STABGAP and options.switches is None and len(last_steps) < len(series):
        status = "running"
    if status != "finished":
        return tuple(switches), order, status
    if switches and switches[-1] >= min(last_steps):
        raise InputError(f"--switches {switches[-1]} is not before the end of the curves, step {min(last_steps)}.")
    if min(last_steps) < max(last_steps):
        notes.append(f"Some columns stop at step {min(last_steps)}, which is taken as the run's end.")
    if len(series) > len(last_steps):
        notes.append(f"Only the first {len(last_steps)} columns count: the others' tasks never arrive.")
    return (*switches, min(last_steps)), order, status


def _recorded_switches(source: Source, offset: int, origin: Origin) -> tuple[list[int], tuple[int, ...]]:
    name = find_column(source, f"{OWN_TAG_PREFIX}train_task", "train_task")
    if name is None or origin is not Origin.STABGAP:
        raise InputError(
            f"{source.path} does not say when tasks change. Give the number of updates before each switch, "
            "as in --switches 500 1000."
        )
    steps, tasks = read_in_order(source, name, offset, origin)
    changes = np.flatnonzero(tasks[1:] != tasks[:-1])
    switches, order = steps[changes].tolist(), tasks[[0, *changes + 1]].astype(int).tolist()
    if switches[:1] == [0]:  # step 0 names the last pretrained task, and the sets before it were pretrained too
        return [0] * (order[0] - 1) + switches, (*range(1, order[0]), *order)
    return switches, tuple(order)
