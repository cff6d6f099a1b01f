"""Logs whose steps begin again with each task, as they do with a new Trainer."""

from contextlib import suppress
from itertools import pairwise

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_TASKS
from stabgap_pl.storage.importers.source import Origin, Series, Source, concatenate


def read_epochs(source: Source) -> Series | None:
    """Lightning and Hugging Face log the epoch with every entry, so it shows steps that no score does."""
    name = None if source.origin is Origin.OTHER else source.find("epoch", "train/epoch")
    with suppress(InputError):  # someone's own epochs may be text
        return source.read(name) if name else None
    return None


def join_restarts(
    source: Source, series: list[Series], epochs: Series | None, switches: list[int] | None, offset: int
) -> tuple[list[Series], Series | None] | None:
    """The series and epochs with steps that run on through all tasks, or None if they do already."""
    every = series if epochs is None else [*series, epochs]
    if not source.file_starts and not any(map(_falls, every)):
        return None
    parts = _parts(source, every, epochs)
    starts = [0, *filter(None, switches or ())]
    has_conflicts = any(one.first_conflict() is not None for one in series)
    is_repetition = not has_conflicts and any(map(_repeats_a_curve, series))
    if len(parts) < 2 or is_repetition:
        return None
    if not _fit(parts, starts, offset):
        is_plain = source.origin is Origin.OTHER or (source.origin is Origin.PERHAPS_LIGHTNING and offset == 0)
        if is_plain and not has_conflicts:
            return None  # a table's rows may come in any order
        ends = ", ".join(str(part.steps.max()) for part in parts[:10])
        raise InputError(
            f"The steps of {source.path} run through {len(parts)} times, up to {ends}. If each time is a task, give "
            "--switches all the updates before each. If they are runs, keep one; if tasks' rows, pass --task-column."
        )
    first_rows, last_row = [part.rows[0] for part in parts], parts[-1].rows[-1]

    def joined(one: Series) -> Series:
        one = one.take(one.rows <= last_row)
        return one._replace(steps=one.steps + np.array(starts)[np.searchsorted(first_rows, one.rows, "right") - 1])

    return list(map(joined, series)), None if epochs is None else joined(epochs)


def _falls(series: Series) -> bool:
    return bool((series.steps[1:] < series.steps[:-1]).any())


def _repeats_a_curve(series: Series) -> bool:
    """As a later checkpoint's history repeats an earlier one's. A flat curve could be a second task's too."""
    _, steps, values, _ = series.by_step()
    return len(np.unique(values[1:][steps[1:] == steps[:-1]])) > 1


def _parts(source: Source, every: list[Series], epochs: Series | None) -> list[Series]:
    """The log's rows, cut where the steps begin again. Empty if they also go back otherwise, as for a resume."""
    clock = concatenate(every)
    clock = clock.take(np.unique(clock.rows, return_index=True)[1])
    falls = set((np.flatnonzero(clock.steps[1:] < clock.steps[:-1]) + 1).tolist())
    if len(falls) > MAX_TASKS:
        return []
    cuts = sorted({0, *falls, *clock.rows.searchsorted(source.file_starts).tolist(), len(clock.rows)})
    starts, stop = [0], len(clock.rows)
    for start, end in pairwise(cuts[1:]):
        part = clock.take(np.arange(start, end))
        if end == stop and not part.steps.any():  # a new Trainer that only evaluates, after the last task
            stop = start
        elif _is_new_training(part, clock, epochs):
            starts += [start] * bool(clock.steps[starts[-1] : start].any())
        elif start in falls:
            return []
    return [clock.take(np.arange(start, end)) for start, end in pairwise([*starts, stop])]


def _is_new_training(part: Series, log: Series, epochs: Series | None) -> bool:
    """Whether the part's first evaluation in training comes as early as one can."""
    own, first = part.take(part.steps > 0), int((log.steps > 0).argmax())
    if not len(own.steps) or own.steps[0] <= max(np.diff(own.steps).max(initial=0), log.steps[first]):
        return True
    if epochs is None or len(np.unique(own.steps)) > 2:
        return False
    at = epochs.rows.searchsorted([own.rows[0], log.rows[first]]).clip(max=len(epochs.rows) - 1)
    return bool(epochs.values[at[0]] <= epochs.values[at[1]])


def _fit(parts: list[Series], starts: list[int], offset: int) -> bool:
    """Whether each part is as long as its task. Lightning need not log anything at a task's last step."""
    lasts, lengths = np.array([part.steps.max() for part in parts[:-1]]), np.diff(starts)
    return len(parts) == len(starts) and bool((lasts <= lengths if offset == 1 else lasts + offset == lengths).all())
