"""Writing and reading a run's `curves.csv` and `metrics.json`."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_CURVE_FILE_BYTES, check_count
from stabgap_pl.metrics.curves import Curves, Measure, Steps, Values
from stabgap_pl.metrics.summary import remeasure
from stabgap_pl.storage import formats
from stabgap_pl.storage.files import (
    CURVES_FILE,
    METRICS_FILE,
    RAW,
    column_name,
    current,
    read_json,
    replacing,
    write_json,
)
from stabgap_pl.storage.schemas import MeasureResults, Status

Columns = tuple[Steps, Callable[[str], Values]]  # the steps, and each column by name

_TAIL_BYTES = 2048


def describe_measure(curves: Curves) -> MeasureResults:
    known = [] if curves.start_scores is None else curves.start_scores.tolist()
    return {
        "measure": asdict(curves.measure),  # type: ignore[typeddict-item]
        "start_scores": [[None if math.isnan(score) else score for score in row] for row in known],
    }


def describe_run(curves: Curves, run_id: str | None, status: Status) -> dict[str, Any]:
    """The part of `metrics.json` that, with `curves.csv`, gives the curves back."""
    begun = curves.order[: len(curves.task_ends)] if status == "finished" else curves.order
    run: Any = {
        "run_id": run_id,
        "status": status,
        "task_names": list(curves.task_names),
        "task_ends": list(curves.task_ends),
        "task_order": list(begun),
        **describe_measure(curves),
    }
    return formats.RUN.stamped(run)


def write_metrics(directory: Path, metrics: Mapping[str, Any]) -> None:
    write_json(directory / METRICS_FILE, metrics)


def read_metrics(directory: Path) -> dict[str, Any] | None:
    """The folder's `metrics.json` in the current version, or None if it has none that stabgap wrote.

    Unless it has `gaps`, its metrics are missing or outdated; see `with_results`.
    """
    metrics = read_json(path := directory / METRICS_FILE)
    if not isinstance(metrics, dict) or not {formats.VERSION_KEY, "run_id"} <= metrics.keys():
        return None
    return formats.RUN.stamped(formats.RUN.read(metrics, path))


def with_results(directory: Path, metrics: dict[str, Any]) -> dict[str, Any]:
    """`metrics` with all of today's results, measured from the curves if they were not stored."""

    def measured(channel: str, stored: dict[str, Any]) -> dict[str, Any]:
        curves = read_curves(directory, metrics, channel)
        return stored | remeasure(curves, metrics["status"] == "finished", stored, None, None)[1]

    if "gaps" in metrics:
        return metrics
    others = {name: measured(name, stored) for name, stored in metrics.get("other_metrics", {}).items()}
    return measured("", metrics) | ({"other_metrics": others} if others else {})


def is_whole(directory: Path, metrics: Mapping[str, Any]) -> bool:
    """Whether a finished run's curves reach its last step. Mostly, the end of the file is enough to tell."""
    last = metrics["task_ends"][-1]
    with current(directory / CURVES_FILE).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        *lines, rest = file.read().split(b"\n")
    if lines and not rest and lines[-1].startswith(f"{last},".encode()):
        return True
    try:
        curves = read_curves(directory, metrics)
        return bool(curves.final_scores(len(curves.task_ends)))
    except InputError:
        return False


def read_curves(directory: Path, metrics: Mapping[str, Any], channel: str = "") -> Curves:
    """The curves beside `metrics`: the main metric's, or another channel's."""
    path = current(directory / CURVES_FILE)
    steps, read = _columns_as_written(path) or _columns_as_saved(path)

    def scores(channel: str) -> Values:
        return np.column_stack([read(column_name(channel, task + 1)) for task in range(len(metrics["task_names"]))])

    own, raw = metrics.get("other_metrics", {}).get(channel, metrics), scores(RAW)
    return Curves(
        steps,
        scores(channel),
        tuple(metrics["task_ends"]),
        tuple(metrics["task_names"]),
        Measure(**own["measure"]),
        read("lr"),
        None if channel or np.isnan(raw).all() else raw,
        tuple(metrics["task_order"]),
        np.array(own["start_scores"], float) if own["start_scores"] and channel != RAW else None,
        bool(metrics["adaptive"]) and channel != RAW,
    )


def _columns_as_written(path: Path) -> Columns | None:
    """Several times as fast as the general reader, which counts over thousands of runs. None if it has been edited."""
    check_count(f"The size in bytes of {path}", path.stat().st_size, least=0, most=MAX_CURVE_FILE_BYTES)
    header, _, body = path.read_bytes().partition(b"\n")
    if not re.fullmatch(rb"step,train_task(,[\w-]+)+", header) or not body.endswith(b"\n") or b'"' in body:
        return None
    names, cells = (
        header.decode().split(","),
        body.replace(b"\n", b",").replace(b",,", b",null,").replace(b",,", b",null,"),
    )
    try:  # as JSON, which is parsed exactly and in a third of the time that NumPy takes
        rows = np.array(msgspec.json.decode(b"[%b]" % cells[:-1]), float).reshape(body.count(b"\n"), len(names))
    except msgspec.DecodeError, ValueError, TypeError:
        return None
    columns = dict(zip(names, rows.T, strict=True))
    steps = columns["step"].astype(np.int64)
    is_in_order = (np.diff(steps) > 0).all()
    return (steps, lambda name: columns.get(name, np.full(len(steps), np.nan)).copy()) if is_in_order else None


def _columns_as_saved(path: Path) -> Columns:
    # Late, since training never reads a table and pandas is slow to import.
    from stabgap_pl.storage.importers.delimited import read_delimited
    from stabgap_pl.storage.importers.series import read_own_columns

    return read_own_columns(read_delimited(path, "step"))


class CurvesWriter:
    """Writes `curves.csv` whole, then keeps it up to date one row at a time."""

    def __init__(self, directory: Path, columns: Sequence[str], rows: Iterable[Sequence[float]]) -> None:
        self._last_line = b""
        with replacing(directory / CURVES_FILE) as partial, partial.open("wb") as file:
            file.write(",".join(columns).encode() + b"\n")
            for row in rows:
                self._last_line = _line(row)
                file.write(self._last_line)
            self._size = file.tell()
        self._path = current(directory / CURVES_FILE)

    @property
    def uses_stand_in(self) -> bool:
        return self._path.name != CURVES_FILE

    @property
    def is_up_to_date(self) -> bool:
        """False once anything else has written to the file, such as the process from which this one was restored."""
        try:
            return self._path.stat().st_size == self._size
        except FileNotFoundError:
            return False

    def append(self, row: Sequence[float]) -> None:
        self._last_line = _line(row)
        with self._path.open("ab") as file:
            self._size += file.write(self._last_line)

    def replace_last(self, row: Sequence[float]) -> None:
        self._size -= len(self._last_line)
        os.truncate(self._path, self._size)
        self.append(row)


def _line(row: Sequence[float]) -> bytes:
    step, train_task, *values = row
    cells = [str(int(step)), str(int(train_task)), *(repr(float(v)) if math.isfinite(v) else "" for v in values)]
    return ",".join(cells).encode() + b"\n"
