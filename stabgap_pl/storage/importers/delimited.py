"""CSV and TSV files, as loggers export them and as people save them."""

import re
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Steps, Values
from stabgap_pl.storage.files import DIVERGED_TAG
from stabgap_pl.storage.importers.cells import Cells, decimal_mark
from stabgap_pl.storage.importers.names import is_alike, listed, split_run, words
from stabgap_pl.storage.importers.options import Options
from stabgap_pl.storage.importers.source import Origin, Series, Source, check_size
from stabgap_pl.storage.importers.table_origin import AVALANCHE_STEP, AVALANCHE_TASK, table_origin

# In order of preference: W&B's own `Step` counts calls to log, not updates.
_STEP_COLUMNS = (
    *("trainer global step", "train global step", "global step"),
    *("step", "steps", "iteration", "iterations", "iter", "update"),
)
_SEPARATORS = ("\t", ";", ",", "|", r"\s+")
_HEAD_CHARACTERS = 1_000_000
_MOST_TITLE_LINES = 50
_NO_OPTIONS = Options()


def read_delimited(path: Path, step_column: str | None, options: Options = _NO_OPTIONS) -> Source:
    check_size([path], path)
    try:
        table, step_name, cells = _parse(path, step_column, options)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise InputError(
            f"{path} has rows that do not fit its header, as when commas are both separator and decimal mark: "
            + str(error).strip()
        ) from error
    if table.empty:
        raise InputError(f"{path} has a header but no rows.")
    steps = cells.steps(table[step_name])
    origin = table_origin(path, table, step_name, steps, options)
    usual_task_column = AVALANCHE_TASK if origin is Origin.AVALANCHE_TABLE else None
    task_name = _task_column(path, table, options.task_column or usual_task_column)
    first_step = 0
    if origin is Origin.AVALANCHE_TABLE:
        steps, first_step = _experiences(path, steps, table[task_name].notna().to_numpy()), -1

    def read(name: str) -> Series:
        values, has_percent_signs = cells.scores(table[name])
        rows = np.flatnonzero(np.isfinite(values))
        return Series(rows, _whole_steps(steps[rows], first_step, step_name, path), values[rows], has_percent_signs)

    # An empty column number 0 stays, to be refused: without it the other tasks would all move up by one.
    names = [
        n for n in table.columns if n not in (step_name, task_name) and (table[n].notna().any() or "0" in words(n))
    ]
    tasks = None if task_name is None else _labels(table[task_name])
    return Source(path, names, read, origin, _diverged_column(table, names, steps, origin), step_name, tasks)


def _parse(path: Path, step_column: str | None, options: Options) -> tuple[pd.DataFrame, str, Cells]:
    with path.open(encoding="utf-8-sig") as file:
        head = file.read(_HEAD_CHARACTERS).split("\n", _MOST_TITLE_LINES)
    header_row, separator, step_index = _find_header(head, step_column, path)

    @cache
    def mark() -> str | None:
        if options.decimal:
            return "." if options.decimal == "point" else ","
        body = "\n".join(head[header_row + 1 :])
        if separator == ",":  # only those between quotes are in numbers
            body = " ".join(part if index % 2 else part.replace(",", " ") for index, part in enumerate(body.split('"')))
        return decimal_mark(body)

    def read(**arguments: Any) -> Any:
        with path.open(encoding="utf-8-sig") as file, warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # it would drop the cells beyond the header
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            for _ in range(header_row):
                file.readline()
            return pd.read_csv(
                file,
                sep=separator,
                index_col=False,
                skipinitialspace=True,
                keep_default_na=False,  # "nan" is kept, since in a loss it means divergence
                na_values=[""],
                **arguments,
            )

    table = read(decimal="," if (separator != "," or options.decimal) and mark() == "," else ".")
    if not pd.api.types.is_integer_dtype(table.dtypes.iloc[step_index]):  # as a number, 1.000 has lost its zeros
        table.isetitem(step_index, read(usecols=[step_index], dtype=str).iloc[:, 0])
    names = [str(name).strip() for name in table.columns]
    repeated = [name for name in names if names.count(name) > 1 or f"{name}.1" in names]
    if repeated:
        raise InputError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    cells = Cells(path, mark, separator, may_be_large=options.lower_is_better or options.scale == "raw")
    return table.set_axis(names, axis="columns"), names[step_index], cells


def _find_header(lines: list[str], step_column: str | None, path: Path) -> tuple[int, str, int]:
    """The header's line, its separator, and the position of the step column."""
    wanted = [step_column] if step_column else _STEP_COLUMNS
    for separators in (_SEPARATORS[:-1], _SEPARATORS[-1:]):  # spaces last: a title may have the word "step"
        for row, line in enumerate(lines[:_MOST_TITLE_LINES]):
            for separator in separators:
                cells = _split(line, separator)
                is_avalanche = not step_column and any(is_alike(cell, AVALANCHE_TASK) for cell in cells)
                names = [*wanted, AVALANCHE_STEP] if is_avalanche else wanted
                found = [index for name in names for index, cell in enumerate(cells) if is_alike(cell, name)]
                if found and sum(bool(words(cell)) for cell in cells) > 1:
                    return row, separator, found[0]
    missing = f"column {step_column!r}" if step_column else "header with a `step` column"
    raise InputError(f"{path} has no {missing}. Name the column that counts updates with --step-column.")


def _split(line: str, separator: str) -> list[str]:
    if separator == r"\s+":
        return line.split()
    return re.sub(r'"[^"]*"', lambda quoted: quoted[0].replace(separator, " "), line).split(separator)


def _task_column(path: Path, table: pd.DataFrame, wanted: str | None) -> str | None:
    if wanted is None:
        return None
    if (found := next((name for name in table.columns if is_alike(name, wanted)), None)) is None:
        raise InputError(f"{path} has no column {wanted!r} for --task-column; it has {listed(table.columns)}.")
    return found


def _labels(column: pd.Series[Any]) -> NDArray[np.object_]:
    """Each cell as text, or None. One empty cell makes pandas read task 1 as 1.0."""
    codes, cells = pd.factorize(column)
    return np.array([*(str(cell).strip().removesuffix(".0") for cell in cells), None], object)[codes]


def _experiences(path: Path, trained: Values, is_row: NDArray[np.bool_]) -> Values:
    """Avalanche writes None for the experience of an evaluation before training."""
    trained = np.nan_to_num(trained, nan=-1)
    if (np.diff(trained[is_row]) < 0).any():
        raise InputError(f"{path} does not train its experiences in order. Analyze the run's TensorBoard events.")
    return trained


def _whole_steps(steps: Values, first: int, name: str, path: Path) -> Steps:
    wrong = ~((steps >= first) & (steps < 2**53) & (steps == np.floor(steps)))
    if wrong.any():
        found = "an empty cell" if np.isnan(steps[wrong][0]) else f"{steps[wrong][0]:g}"
        raise InputError(
            f"{path}: column {name!r} has {found} beside a score. Steps are whole numbers from 0; "
            "--step-column chooses another column."
        )
    return steps.astype(np.int64)


def _diverged_column(table: pd.DataFrame, names: list[str], steps: Values, origin: Origin) -> str | None:
    if marked := next((name for name in names if name.endswith(DIVERGED_TAG)), None):
        return marked
    in_order = np.argsort(steps, kind="stable")[: np.isfinite(steps).sum()]
    tasks = [name for name in names if origin is Origin.STABGAP and words(name)[:-1] == ("task",)]
    if tasks and all(np.asarray(table[name].isna())[in_order[-1:]].all() for name in tasks):
        return tasks[0]  # a diverged run's last row has no scores
    for name in names:
        if "loss" in words(split_run(name)[1]):
            last = table[name].iloc[in_order].dropna().tail(1)
            if any(str(cell).strip().lower() in ("nan", "inf", "-inf") for cell in last):
                return name
    return None
