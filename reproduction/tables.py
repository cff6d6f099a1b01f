"""The comparison's tables, as Markdown."""

import re
from collections.abc import Iterable
from itertools import groupby, product

import pandas as pd

from reproduction.cells import THESIS_RUNS, TITLES, Cell, Comparison, Sample, compare, pool, values_of
from reproduction.runs import GRID_RANKINGS, POOLED_METRICS, constant_runs, finished, of_schedule, table_1_rows
from stabgap_pl.report import cells
from stabgap_pl.report.table import Table

_SUMMARY = {
    "Mean final accuracy": "mean_final_accuracy",
    "Mean height, 100 steps": "mean_height_first_100",
    "Mean height, whole task": "mean_height",
}
_LEAST_POOLED_LR = 0.1  # below it, many runs never recover
_CELL_HEADERS = ["Setting", "Cell", "Thesis", "stabgap", "Seeds", "Difference [95%]", "Within 2 SD"]


def make_tables(comparison: Comparison) -> dict[str, str]:
    runs, fresh_runs, cells = comparison.runs, comparison.fresh_runs, comparison.cells
    return {
        "table_1": _table_1(runs, cells),
        "agreement": _agreement(cells),
        "misses": _markdown(_CELL_HEADERS, [_cell_row(cell) for cell in cells if not cell.agrees], left=2),
        "pooled": _pooled(runs, cells),
        "fresh_seeds": _pooled(fresh_runs, compare(fresh_runs)),
        "constant_lrs": _constant_lrs(runs),
        "grids": _grids(runs),
        "runs": _runs(comparison.all_runs),
        "cells": _cells(cells),
    }


def _table_1(runs: pd.DataFrame, cells: list[Cell]) -> str:
    printed = {(cell.schedule, cell.metric): cell for cell in cells if cell.table == 1}
    rows = []
    for schedule, (name, own) in table_1_rows(runs).items():
        rows.append([name, _count(own), *_summary(own), _mean(own, "mean_lr")])
        published = [printed.get((schedule, metric)) for metric in _SUMMARY.values()]
        if any(published):
            figures = [f"*{_sample(cell.thesis, cell.decimals)}*" if cell else "" for cell in published]
            rows.append(["*in the thesis*", f"*{THESIS_RUNS}*", *figures, ""])
    return _markdown(["Setting", "Seeds", *_SUMMARY, "Mean LR"], rows)


def _agreement(cells: list[Cell]) -> str:
    def row(name: str, own: list[Cell]) -> list[str]:
        agreeing, tested = sum(cell.agrees for cell in own), [cell for cell in own if cell.difference]
        differing = f"{sum(cell.differs for cell in tested)} of {len(tested)}"
        return [name, str(len(own)), f"{agreeing} ({agreeing / len(own):.1%})", differing]

    rows = [row(TITLES[table], own) for table, own in _by_table(cells)]
    if constant := [cell for cell in cells if cell.table != 1]:
        rows.append([f"**{text}**" for text in row("Constant LRs: Tables 5 to 10", constant)])
    return _markdown(["Thesis table", "Cells", "Within 2 SD", "Intervals that exclude 0"], rows)


def _pooled(runs: pd.DataFrame, cells: list[Cell]) -> str:
    rows = []
    for train_task, metric in product((2, 3), POOLED_METRICS):
        own = [c for c in cells if (c.metric, c.gap) == (metric, (1, train_task)) and (c.lr or 0) >= _LEAST_POOLED_LR]
        if own:
            plain, earlier = (pool(own, runs, f"{metric}_1_{train_task}{suffix}") for suffix in ("", "_earlier"))
            assert plain.thesis is not None
            rows.append([plain.name, f"{plain.thesis.mean:.1f}", _difference(plain), _difference(earlier)])
    return _markdown(["Mean over LRs", "Thesis", "Difference [95%]", "From earlier references"], rows)


def _constant_lrs(runs: pd.DataFrame) -> str:
    rows = [
        [f"{lr:g}", _count(own), *_summary(own), _mean(own, "objective"), _mean(own, "smoothed_objective")]
        for lr, own in constant_runs(runs).groupby("constant_lr")
    ]
    return _markdown(["LR", "Seeds", *_SUMMARY, "Objective", "Smoothed objective"], rows)


def _grids(runs: pd.DataFrame) -> str:
    rows = []
    for schedule, ranking in GRID_RANKINGS.items():
        own = runs[runs["part"] == schedule]
        grid, rerun = own[own["stage"] == "grid"], own[own["stage"] == "rerun"]
        named = [(f"Best of {grid['setting'].nunique():,}: {name}", one) for name, one in rerun.groupby("setting")]
        for name, one in [*named, ("The thesis's choice", of_schedule(runs, schedule))]:
            rows.append([schedule, name, _count(one), *_summary(one), _mean(one, ranking)])
    return _markdown(["Grid", "Setting", "Seeds", *_SUMMARY, "Smoothed objective"], rows, left=2)


def _runs(runs: pd.DataFrame) -> str:
    rows = [
        [f"`{part}`", f"{own['setting'].nunique():,}", _count(own)] for part, own in runs.groupby("part", sort=False)
    ]
    environments = "; ".join(runs["environment"].unique())
    return f"{_markdown(['Part', 'Settings', 'Runs'], rows)}\n\nRun with: {environments}."


def _cells(cells: list[Cell]) -> str:
    return "\n\n".join(
        f"<details><summary>{TITLES[table]}</summary>\n\n"
        f"{_markdown(_CELL_HEADERS, map(_cell_row, own), left=2)}\n\n</details>"
        for table, own in _by_table(cells)
    )


def _cell_row(cell: Cell) -> list[str]:
    recovered = sum(value is not None for value in cell.values)
    return [
        cell.setting,
        cell.name,
        _sample(cell.thesis, cell.decimals),
        _sample(cell.ours, _digits(cell)),
        str(recovered) if recovered == len(cell.values) else f"{recovered} of {len(cell.values)}",
        _difference(cell),
        "yes" if cell.agrees else "**no**",
    ]


def _difference(cell: Cell) -> str:
    if cell.difference is None:
        return ""
    mean, low, high = (f"{value:+z.{_digits(cell)}f}" for value in cell.difference)
    return f"**{mean} [{low}, {high}]**" if cell.differs else f"{mean} [{low}, {high}]"


def _digits(cell: Cell) -> int:
    return cell.decimals + (cell.table in (9, 10))  # two decimals leave those tables one digit or none


def _by_table(cells: list[Cell]) -> list[tuple[int, list[Cell]]]:
    in_order = sorted(cells, key=lambda cell: cell.table)
    return [(table, list(own)) for table, own in groupby(in_order, lambda cell: cell.table)]


def _summary(runs: pd.DataFrame) -> list[str]:
    return [_mean(runs, column) for column in _SUMMARY.values()]


def _mean(runs: pd.DataFrame, column: str) -> str:
    return cells.Cell(values_of(finished(runs), column)).text


def _count(runs: pd.DataFrame) -> str:
    diverged = len(runs) - len(finished(runs))
    return f"{len(finished(runs)):,}" + (f", and {diverged} diverged" if diverged else "")


def _sample(sample: Sample | None, digits: int) -> str:
    if sample is None:
        return "-"
    return f"{sample.mean:z.{digits}f}" + (f" ± {sample.deviation:.{digits}f}" if sample.count > 1 else "")


def _markdown(headers: list[str], rows: Iterable[list[str]], left: int = 1) -> str:
    """Unpadded, so that one changed figure changes one line."""
    padded = Table(headers, list(rows), text_columns=left).as_markdown(has_markup=True)
    return re.sub(r"( |---)(?<=(.))\2+", r"\1", padded).strip()
