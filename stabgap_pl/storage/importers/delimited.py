"""CSV and TSV files, as loggers export them and as people save them."""

import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Steps, Values
from stabgap_pl.storage.files import DIVERGED_TAG
from stabgap_pl.storage.importers.source import Origin, Series, Source, check_size, words

# In order of preference: W&B's own `Step` counts calls to log, not updates.
_STEP_COLUMNS = ("trainer global step", "global step", "step", "steps", "iteration", "iterations", "iter", "update")
_SEPARATORS = ("\t", ";", ",", "|", r"\s+")
_MISSING = ["", "na", "n/a", "#n/a", "null", "none", "-"]
_HEAD_CHARACTERS = 1_000_000
_MOST_TITLE_LINES = 50


def read_delimited(path: Path, step_column: str | None) -> Source:
    check_size([path], path)
    try:
        table, step_name = _parse(path, step_column)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise InputError(
            f"{path} has rows that do not fit its header, as when commas are both separator and decimal mark: "
            + str(error).strip()
        ) from error
    steps = _numbers(table[step_name], path)

    def read(name: str) -> Series:
        values = _numbers(table[name], path)
        present = np.isfinite(values)
        return _whole_steps(steps[present], step_name, path), values[present]

    if table.empty:
        raise InputError(f"{path} has a header but no rows.")
    # An empty column number 0 stays, to be refused: without it the other tasks would all move up by one.
    names = [n for n in table.columns if n != step_name and (table[n].notna().any() or "0" in words(n))]
    origin = _origin(path, table, step_name, steps)
    return Source(path, names, read, origin, _diverged_column(table, names, steps, origin))


def _parse(path: Path, step_column: str | None) -> tuple[pd.DataFrame, str]:
    with path.open(encoding="utf-8-sig") as file:
        head = file.read(_HEAD_CHARACTERS).split("\n")
    header_row, separator, step_index = _find_header(head, step_column, path)
    has_decimal_commas = separator != "," and any(re.search(r"\d,\d", line) for line in head[header_row + 1 :])
    with path.open(encoding="utf-8-sig") as file, warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # it would drop the cells beyond the header
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        warnings.filterwarnings("ignore", "The .float_precision")  # pandas 2 needs it to read numbers exactly
        for _ in range(header_row):
            file.readline()
        table = pd.read_csv(
            file,
            sep=separator,
            decimal="," if has_decimal_commas else ".",
            index_col=False,
            skipinitialspace=True,
            keep_default_na=False,  # "nan" is kept, since in a loss it means divergence
            float_precision="round_trip",
            na_values=[""],
        )
    names = [str(name).strip() for name in table.columns]
    repeated = [name for name in names if names.count(name) > 1 or f"{name}.1" in names]
    if repeated:
        raise InputError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    return table.set_axis(names, axis="columns"), names[step_index]


def _find_header(lines: list[str], step_column: str | None, path: Path) -> tuple[int, str, int]:
    """The header's line, its separator, and the position of the step column."""
    wanted = [words(name) for name in ([step_column] if step_column else _STEP_COLUMNS)]
    for separators in (_SEPARATORS[:-1], _SEPARATORS[-1:]):  # spaces last: a title may have the word "step"
        for row, line in enumerate(lines[:_MOST_TITLE_LINES]):
            for separator in separators:
                cells = [words(cell) for cell in _split(line, separator)]
                found = [cells.index(name) for name in wanted if name in cells]
                if found and sum(map(bool, cells)) > 1:
                    return row, separator, found[0]
    missing = f"column {step_column!r}" if step_column else "header with a `step` column"
    raise InputError(f"{path} has no {missing}. Name the column that counts updates with --step-column.")


def _split(line: str, separator: str) -> list[str]:
    if separator == r"\s+":
        return line.split()
    return re.sub(r'"[^"]*"', lambda quoted: quoted[0].replace(separator, " "), line).split(separator)


def _numbers(column: "pd.Series[float]", path: Path) -> Values:
    if pd.api.types.is_numeric_dtype(column):
        return np.asarray(column, np.float64)
    text = column.fillna("").astype(str).str.strip().str.lower().str.removesuffix("%").str.strip()
    text = text.mask(text.isin(_MISSING), "nan").str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
    try:
        return text.to_numpy(object).astype(float)
    except ValueError:
        row = int((pd.to_numeric(text, errors="coerce").isna() & (text != "nan")).argmax())
        cell = str(column.iloc[row])[:40]
        raise InputError(f"{path}: {cell!r} in column {column.name!r}, data row {row + 1}, is not a number.") from None


def _whole_steps(steps: Values, name: str, path: Path) -> Steps:
    wrong = ~((steps >= 0) & (steps < 2**53) & (steps == np.floor(steps)))
    if wrong.any():
        found = "an empty cell" if np.isnan(steps[wrong][0]) else f"{steps[wrong][0]:g}"
        raise InputError(
            f"{path}: column {name!r} has {found} beside a score. Steps are whole numbers from 0, with no thousands "
            "separator; --step-column chooses another column."
        )
    return steps.astype(np.int64)


def _origin(path: Path, table: pd.DataFrame, step_name: str, steps: Values) -> Origin:
    names = [" ".join(words(str(name))) for name in table]
    step = " ".join(words(step_name))
    if {"train task", "task 1"} <= set(names):
        return Origin.STABGAP
    if step == "trainer global step":
        return Origin.LIGHTNING
    if step != "step" or "wall time" in names:
        return Origin.OTHER
    in_logger_folder = path.absolute().parent.name.startswith("version_") or (path.parent / "hparams.yaml").exists()
    if path.name == "metrics.csv" and in_logger_folder:
        return Origin.LIGHTNING
    if "epoch" in names:  # CSVLogger starts a row for every call to log, so its steps repeat
        is_sparse = pd.Series(steps).dropna().duplicated().any()
        return Origin.LIGHTNING if is_sparse else Origin.PERHAPS_LIGHTNING
    return Origin.OTHER


def _diverged_column(table: pd.DataFrame, names: list[str], steps: Values, origin: Origin) -> str | None:
    if DIVERGED_TAG in names:
        return DIVERGED_TAG
    in_order = np.argsort(steps, kind="stable")[: np.isfinite(steps).sum()]
    tasks = [name for name in names if origin is Origin.STABGAP and words(name)[:-1] == ["task"]]
    if tasks and all(np.asarray(table[name].isna())[in_order[-1:]].all() for name in tasks):
        return tasks[0]  # a diverged run's last row has no scores
    for name in names:
        if "loss" in words(name):
            last = table[name].iloc[in_order].dropna().tail(1)
            if any(str(cell).strip().lower() in ("nan", "inf", "-inf") for cell in last):
                return name
    return None
