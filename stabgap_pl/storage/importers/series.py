"""Putting series on one grid of steps, and reading those that stabgap wrote."""

from collections.abc import Callable

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Steps, Values
from stabgap_pl.storage.importers.source import Series, Source


def read_filled(source: Source, name: str) -> Series:
    series = source.read(name)
    if not len(series.steps):
        raise InputError(f"{source.path} has no numbers in {name!r}.")
    return series


def read_own(source: Source, name: str, offset: int = 0) -> Series:
    """One of our series, in order. Where a step has several values, the last is from a resume, and counts."""
    series = read_filled(source, name).by_step()
    is_last = np.append(series.steps[1:] != series.steps[:-1], True)
    series = series if is_last.all() else series.take(is_last)
    return series._replace(steps=series.steps + offset) if offset else series


def on_steps(series: Series, steps: Steps) -> Values:
    """The series' value at each of `steps`, or NaN."""
    if np.array_equal(series.steps, steps):
        return series.values.copy()
    column = np.full(len(steps), np.nan)
    wanted = np.isin(series.steps, steps)
    column[np.searchsorted(steps, series.steps[wanted])] = series.values[wanted]
    return column


def read_own_columns(source: Source) -> tuple[Steps, Callable[[str], Values]]:
    """The steps of one of our tables, and a function that gives a column by name; all NaN if it is empty."""
    if (train_task := source.find("train_task")) is None:
        raise InputError(f"{source.path} has no train_task column, so it is not as stabgap wrote it.")
    steps = read_own(source, train_task).steps

    def read(name: str) -> Values:
        found = source.find(name)
        return np.full(len(steps), np.nan) if found is None else on_steps(read_own(source, found), steps)

    return steps, read
