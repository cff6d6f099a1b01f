"""Tables with a row for each task, turned into a series for each task."""

from dataclasses import replace

import pandas as pd

from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_TASKS, check_count
from stabgap_pl.storage.importers.columns import choose_columns, numbered_in_order
from stabgap_pl.storage.importers.names import listed
from stabgap_pl.storage.importers.options import Options
from stabgap_pl.storage.importers.source import Series, Source


def split_by_task(source: Source, options: Options) -> tuple[Source, list[str]]:
    """The tasks' series, named `column/task`. `--columns` may name the score's column, the tasks in order, or both."""
    assert source.row_tasks is not None
    codes, found = pd.factorize(source.row_tasks)
    labels, given = list(map(str, found)), options.columns or []
    columns = [name for name in given if name not in labels]
    if len(columns) > 1 or not all(map(source.find, columns)):
        raise InputError(
            f"{source.path} has a row for each task, so --columns takes one of {listed(source.names, 200)}, "
            f"the tasks in their order ({listed(labels, 200)}), or both."
        )
    _, columns = choose_columns(source, replace(options, columns=columns))
    if len(columns) > 1:
        raise InputError(f"{source.path} has several scores for each task. Give --columns one of {listed(columns)}.")
    scores = source.read(columns[0])
    tasks = [name for name in given if name in labels] or numbered_in_order(labels) or labels * (len(labels) == 1)
    if not tasks:
        raise InputError(
            f"{source.path} does not say in which order its tasks come. List them with --columns, first task first; "
            f"it has {listed(labels)}."
        )
    check_count("The number of tasks", len(tasks), most=MAX_TASKS)
    names = [f"{columns[0]}/{task}" for task in tasks]
    scored = codes[scores.rows]
    if (scored < 0).any() and len(options.switches or ()) >= len(tasks) and set(given).isdisjoint(labels):
        raise InputError(
            f"{source.path} has more tasks than names for them, and scores whose task is empty. Fill those cells, "
            f"or list the tasks with --columns to leave those rows out; it has {listed(labels)}."
        )

    def read(name: str) -> Series:
        return scores.take(scored == labels.index(tasks[names.index(name)])) if name in names else source.read(name)

    return replace(source, names=[*source.names, *names], read=read, row_tasks=None), names
