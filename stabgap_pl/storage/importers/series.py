"""One column, put in order, numbered by updates and scaled to percent."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Steps, Values
from stabgap_pl.storage.importers.columns import find_column, is_own_tag
from stabgap_pl.storage.importers.source import Origin, Series, Source

Scale = Literal["fraction", "percent", "raw"]


def origin_of(source: Source, name: str) -> Origin:
    return Origin.STABGAP if is_own_tag(source, name) else source.origin


def step_offset(source: Source, name: str, given: int | None) -> int:
    """What to add to the source's steps to count updates. Lightning logs the state after update n as step n - 1."""
    origin = origin_of(source, name)
    if given is None and origin is Origin.PERHAPS_LIGHTNING:
        raise InputError(
            f"{source.path} may be from Lightning, which labels the state after update n as step n - 1. "
            "Pass --step-offset 1 if it is, or --step-offset 0 if its steps count updates."
        )
    return int(origin is Origin.LIGHTNING) if given is None else given


def read_in_order(source: Source, name: str, offset: int, origin: Origin) -> Series:
    steps, values = source.read(name)
    if not len(steps):
        raise InputError(f"{source.path} has no numbers in {name!r}.")
    steps = steps + offset
    if offset == 1 and steps[:2].tolist() == [1, 1]:  # `validate` before `fit` is logged as step 0 too
        steps[0] = 0
    if steps.min() < 0:
        raise InputError(f"--step-offset {offset} moves {name!r} to step {steps.min()}, before training began.")
    order = np.argsort(steps, kind="stable")
    steps, values = steps[order], values[order]
    repeated = steps[1:] == steps[:-1]
    conflicting = repeated & (values[1:] != values[:-1])
    if conflicting.any() and origin is not Origin.STABGAP:  # whose later value is from a resume
        raise InputError(
            f"{source.path} has different values of {name!r} at step {steps[1:][conflicting][0] - offset}. It may hold "
            "several runs, or steps that restart with each task: keep one run, or count updates with --step-column."
        )
    last_of_step = np.append(~repeated, True)
    return steps[last_of_step], values[last_of_step]


def on_steps(series: Series, steps: Steps) -> Values:
    """The series' value at each of `steps`, or NaN."""
    column = np.full(len(steps), np.nan)
    wanted = np.isin(series[0], steps)
    column[np.searchsorted(steps, series[0][wanted])] = series[1][wanted]
    return column


def read_own_columns(source: Source) -> tuple[Steps, Callable[[str], Values]]:
    """The steps of one of our tables, and a function that gives a column by name; all NaN if it is empty."""
    if (train_task := find_column(source, "train_task")) is None:
        raise InputError(f"{source.path} has no train_task column, so it is not as stabgap wrote it.")
    steps, _ = read_in_order(source, train_task, 0, Origin.STABGAP)

    def read(name: str) -> Values:
        if (found := find_column(source, name)) is None:
            return np.full(len(steps), np.nan)
        return on_steps(read_in_order(source, found, 0, Origin.STABGAP), steps)

    return steps, read


def detect_scale(columns: dict[str, Values]) -> Scale:
    """Whether accuracies are fractions or percent."""
    for name, values in columns.items():
        if values.min() < 0 or values.max() > 100:
            raise InputError(f"{name!r} has values outside 0..100. If it is no accuracy, pass --scale raw.")
    above_one = [name for name, values in columns.items() if values.max() > 1]
    up_to_one = [name for name, values in columns.items() if 0 < values.max() <= 1]
    if above_one and up_to_one:
        raise InputError(
            f"{above_one[0]!r} looks like percent and {up_to_one[0]!r} like fractions. "
            "Pass --scale percent if both are percent, or leave one out with --columns."
        )
    return "percent" if above_one else "fraction"
