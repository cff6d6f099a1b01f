"""From the paths on the command line to the log that holds the tasks' series."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stabgap_pl.errors import InputError
from stabgap_pl.storage.files import CURVES_FILE
from stabgap_pl.storage.importers.columns import choose_columns
from stabgap_pl.storage.importers.delimited import read_delimited
from stabgap_pl.storage.importers.names import counting_order, is_summary, listed, numbering, words
from stabgap_pl.storage.importers.options import Options
from stabgap_pl.storage.importers.restarts import read_epochs
from stabgap_pl.storage.importers.source import EVENT_FILES, Origin, Source, chain
from stabgap_pl.storage.importers.task_rows import split_by_task
from stabgap_pl.storage.importers.trainer_state import STATE_FILE, read_trainer_state

_WHOLE_TABLES = (CURVES_FILE, "metrics.csv")
_PARTIAL_LOGS = ("eval_results.csv", STATE_FILE)


@dataclass(frozen=True)
class Column:
    """One task's series. `label` tells it from those of other files."""

    source: Source
    name: str
    label: str


def open_columns(paths: list[Path], options: Options, notes: list[str]) -> list[Column]:
    """Several paths hold either a task's whole curve each, or a task's stretch of training each."""
    ordered = _as_counted(paths)
    if ordered != paths:
        notes.append("The files were put in the order of their numbers.")
    sources = [_open(path, options) for path in ordered]
    if len(sources) > 1 and sources[0].row_tasks is None and _ends_with_first_task(sources[0], options):
        notes.append(f"The logs were read one after another: {listed(map(str, ordered))}.")
        sources = [chain(sources)]
    chosen = [(split_by_task if one.row_tasks is not None else choose_columns)(one, options) for one in sources]
    if len(chosen) == 1:
        return [Column(chosen[0][0], name, name) for name in chosen[0][1]]
    _check_one_run(ordered, chosen, options)
    _check_no_summary(ordered, options)
    stems = [path.stem for path in ordered]
    labels = stems if len(set(stems)) == len(stems) else map(str, ordered)
    return [
        Column(source, name, f"{label}: {name}")
        for label, (source, names) in zip(labels, chosen, strict=True)
        for name in names
    ]


def _as_counted(paths: list[Path]) -> list[Path]:
    """A shell expands task_*.csv to 1, 10, 2, or in some languages to 10, 1, 2. Any other order is the user's."""
    for spelling in (str, lambda path: "".join(words(str(path)))):
        if paths == sorted(paths, key=spelling):
            return sorted(paths, key=lambda path: counting_order(spelling(path)))
    return paths


def _open(path: Path, options: Options) -> Source:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    log = _log_in(path) if path.is_dir() else path
    if not (log.is_dir() or "tfevents" in log.name or log.suffix.lower() == ".json"):
        return read_delimited(log, options.step_column, options)
    if options.task_column:
        raise InputError(f"--task-column is for tables, which {log} is not. Name each task's series with --columns.")
    if log.is_file() and log.suffix.lower() == ".json":
        return read_trainer_state(log)
    from stabgap_pl.storage.importers.events import read_events  # protobuf is slow to import

    return read_events(log)


def _log_in(folder: Path) -> Path:
    """Events come before Avalanche's table, which has only task ends, and a Trainer's state, which has one train()."""
    if found := _first_file(folder, _WHOLE_TABLES):
        return found
    if any(folder.glob(EVENT_FILES)):
        return folder
    trainers = sorted({file.parent for file in folder.glob(f"runs/*/{EVENT_FILES}")})
    if len(trainers) == 1:
        return trainers[0]
    if not trainers and (found := _first_file(folder, _PARTIAL_LOGS)):
        return found
    names = (*_WHOLE_TABLES, *_PARTIAL_LOGS)
    inner = {file.parent for name in (*names, EVENT_FILES) for file in folder.glob(f"*/{name}")}
    if logs := trainers or sorted(inner, key=counting_order):
        raise InputError(f"{folder} is not one log. Name the log, or one for each task: {listed(map(str, logs))}.")
    raise InputError(f"{folder} has no {', '.join(names)} or TensorBoard event file.")


def _first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _ends_with_first_task(source: Source, options: Options) -> bool:
    """Then it cannot be the first task's whole curve."""
    switch = next(filter(None, options.switches or ()), None)
    clock = [epochs] if (epochs := read_epochs(source)) else []
    with suppress(InputError):  # they are chosen again, and refused then
        own = [name for name in options.columns or () if source.find(name)]
        names = [] if clock else choose_columns(source, replace(options, columns=own))[1]
        clock += map(source.read, names)
    return bool(switch and clock and all(series.steps.max(initial=0) <= switch for series in clock))


def _check_one_run(paths: list[Path], chosen: list[tuple[Source, list[str]]], options: Options) -> None:
    """Whole logs with the same columns are runs, which would pass for each other's later tasks."""
    names = [name for _, own in chosen for name in own]
    are_whole = any(len(own) > 1 or (one.origin is not Origin.OTHER and not options.columns) for one, own in chosen)
    places = [numbering(str(path)) for path in paths]  # which leaves a seed's number in the pattern
    without_numbers = {tuple(word for word in pattern if not word.isdecimal()) for pattern, _ in places}
    are_seeds = len(without_numbers) == 1 and len({numbers for _, numbers in places}) == 1 and not options.columns
    if len(set(names)) < len(names) and (are_whole or are_seeds):
        raise InputError(
            f"{paths[0]} and {paths[1]} look like two runs; analyze them one by one. If each is one task's training, "
            "give --switches the updates before each. If each holds one task's curve, name it with --columns."
        )


def _check_no_summary(paths: list[Path], options: Options) -> None:
    """A shell's `*.csv` takes in the export of an average too."""
    summaries = [path for path in paths if is_summary(path.stem)]
    if 0 < len(summaries) < len(paths) and not options.columns:
        raise InputError(
            f"{summaries[0]} looks like an average over tasks. Leave it out; if it is a task, pass --columns."
        )
