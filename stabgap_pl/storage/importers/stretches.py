"""Where each stretch of training ends, which task each trains, and how the run ended."""

from typing import Any

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_TASKS, check_count
from stabgap_pl.storage.files import OWN_TAG_PREFIX
from stabgap_pl.storage.importers.options import Options
from stabgap_pl.storage.importers.paths import Column
from stabgap_pl.storage.importers.series import read_own
from stabgap_pl.storage.importers.source import Origin
from stabgap_pl.storage.importers.timeline import Timeline
from stabgap_pl.storage.schemas import Status


def find_stretches(
    first: Column, timeline: Timeline, origin: Origin, stored: dict[str, Any], options: Options, notes: list[str]
) -> tuple[tuple[int, ...], tuple[int, ...], Status]:
    source, series, offset = first.source, timeline.series, timeline.offset
    if stored and options.switches is None:
        return tuple(end + offset for end in stored["task_ends"]), tuple(stored["task_order"]), stored["status"]
    switches = options.switches or []
    order = tuple(range(1, len(switches) + 2))
    if origin is Origin.STABGAP and (options.switches is None or not options.columns):
        recorded, recorded_order = _recorded_switches(first, offset, options)
        # Given switches may only place the recorded ones exactly. Then the log still says which tasks they are.
        placed = switches if 0 in switches else [0] * recorded.count(0) + switches
        if options.switches is None or (len(placed), placed.count(0)) == (len(recorded), recorded.count(0)):
            switches, order = placed if switches else recorded, recorded_order
    check_count("The number of tasks", max(order), most=MAX_TASKS)
    last_steps = [int(one.steps[-1]) for task, one in enumerate(series, 1) if task in order]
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


def _recorded_switches(column: Column, offset: int, options: Options) -> tuple[list[int], tuple[int, ...]]:
    source = column.source
    name = source.find(f"{OWN_TAG_PREFIX}train_task", "train_task", beside=column.name)
    if name is None:
        if options.switches is None:
            raise InputError(f"{source.path} does not say when tasks change. Give them with --switches.")
        return [], (1,)
    _, steps, tasks, _ = read_own(source, name, offset)
    changes = np.flatnonzero(tasks[1:] != tasks[:-1])
    skips = changes[steps[changes + 1] - steps[changes] > 1]
    if len(skips) and options.switches is None and source.may_be_sampled:  # a task's last row may be missing
        raise InputError(
            f"{source.path} changes task somewhere between steps {steps[skips[0]]} and {steps[skips[0] + 1]}. "
            "Give the number of updates before each switch with --switches."
        )
    switches, order = steps[changes].tolist(), tasks[[0, *changes + 1]].astype(int).tolist()
    if switches[:1] == [0]:  # step 0 names the last pretrained task, and the sets before it were pretrained too
        return [0] * (order[0] - 1) + switches, (*range(1, order[0]), *order)
    return switches, tuple(order)
