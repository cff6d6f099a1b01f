"""Writing and reading a run's `curves.csv` and `metrics.json`."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves, Measure, Values, default_task_names

FORMAT_VERSION = 1
CURVES_FILE = "curves.csv"
METRICS_FILE = "metrics.json"
CONFIG_FILE = "config.yaml"
LEADING_COLUMNS = ("step", "train_task", "lr", "loss")
OWN_TAG_PREFIX = "stabgap/"  # of the LR, loss and task in a logger

Status = Literal["running", "finished", "diverged"]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which then replaces `path` at once: a kill leaves the old file or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_format(version: object, source: Path | str) -> None:
    if version != FORMAT_VERSION:
        raise InputError(f"{source} has format version {version}; this stabgap reads version {FORMAT_VERSION}.")


def score_columns(num_tasks: int, has_raw: bool) -> list[str]:
    tasks = default_task_names(num_tasks)
    return [*tasks, *(f"raw_{task}" for task in tasks if has_raw)]


def curves_from_rows(rows: Values, task_ends: Sequence[int], task_names: Sequence[str], measure: Measure) -> Curves:
    """The curves in a table with the columns of `curves.csv`."""
    scores, raw = np.split(rows[:, len(LEADING_COLUMNS) :], [len(task_names)], axis=1)
    steps, lr = rows[:, 0].astype(np.int64), rows[:, LEADING_COLUMNS.index("lr")]
    return Curves(steps, scores, tuple(task_ends), tuple(task_names), measure, lr, raw if raw.shape[1] else None)


def describe_run(curves: Curves, run_id: str | None, status: Status) -> dict[str, Any]:
    """The part of `metrics.json` that says what was measured."""
    return {
        "format_version": FORMAT_VERSION,
        "run_id": run_id,
        "status": status,
        "measure": asdict(curves.measure),
        "task_names": list(curves.task_names),
        "task_ends": list(curves.task_ends),
    }


def write_metrics(directory: Path, metrics: dict[str, Any]) -> None:
    with replacing(directory / METRICS_FILE) as partial:
        partial.write_text(json.dumps(metrics, indent=2, allow_nan=False) + "\n")


def read_metrics(directory: Path) -> dict[str, Any] | None:
    """The folder's `metrics.json`, or None if it has none that stabgap wrote."""
    path = directory / METRICS_FILE
    if not path.is_file():
        return None
    try:
        metrics = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(metrics, dict) or not {"format_version", "run_id"} <= metrics.keys():
        return None
    check_format(metrics["format_version"], path)
    return metrics


def read_curves(directory: Path, metrics: dict[str, Any]) -> Curves:
    """The curves beside `metrics`, up to the last complete row."""
    path = directory / CURVES_FILE
    try:
        _, *lines, _ = path.read_text().split("\n")
        rows = np.array([[float(cell or "nan") for cell in line.split(",")] for line in lines], ndmin=2)
        return curves_from_rows(rows, metrics["task_ends"], metrics["task_names"], Measure(**metrics["measure"]))
    except (ValueError, IndexError) as error:
        raise InputError(f"{path} is not as stabgap wrote it. `stabgap analyze` reads edited files.") from error


class CurvesWriter:
    """Writes `curves.csv` whole, then keeps it up to date one row at a time."""

    def __init__(self, directory: Path, rows: Iterable[Sequence[float]], columns: Sequence[str]) -> None:
        self._path = directory / CURVES_FILE
        self._last_line = b""
        with replacing(self._path) as partial, partial.open("wb") as file:
            file.write(",".join([*LEADING_COLUMNS, *columns]).encode() + b"\n")
            for row in rows:
                self._last_line = _line(row)
                file.write(self._last_line)

    def append(self, row: Sequence[float]) -> None:
        self._last_line = _line(row)
        with self._path.open("ab") as file:
            file.write(self._last_line)

    def replace_last(self, row: Sequence[float]) -> None:
        os.truncate(self._path, self._path.stat().st_size - len(self._last_line))
        self.append(row)


def _line(row: Sequence[float]) -> bytes:
    step, train_task, *values = row
    cells = [str(int(step)), str(int(train_task)), *(repr(float(v)) if math.isfinite(v) else "" for v in values)]
    return ",".join(cells).encode() + b"\n"
