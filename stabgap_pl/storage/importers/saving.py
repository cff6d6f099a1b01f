"""Writing imported curves as a run folder."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves
from stabgap_pl.storage.claims import claim_first_free
from stabgap_pl.storage.files import CURVES_FILE, LEADING_COLUMNS, METRICS_FILE, column_name
from stabgap_pl.storage.runs import CurvesWriter, read_metrics, write_metrics

_ROWS_AT_ONCE = 10_000


def digest(curves: Curves) -> str:
    """A run_id that depends on the numbers alone, so that a log has the same one wherever it lies."""
    found = hashlib.sha256(repr((curves.task_ends, curves.order, curves.scores.shape)).encode())
    for values in (curves.steps, curves.scores, curves.start_scores):
        if values is not None:
            found.update(np.nan_to_num(values.astype("<f8"), nan=np.inf).tobytes())  # NaNs differ in their bits
    return found.hexdigest()[:32]


def save_run(folder: Path, curves: Curves, metrics: Mapping[str, Any]) -> None:
    """Saving the same again changes nothing. Any other run in the folder is left alone."""
    if claim_first_free([folder]) is None:
        if read_metrics(folder) == metrics and (folder / CURVES_FILE).is_file():
            return
        raise InputError(f"{folder} holds another run's {CURVES_FILE} or {METRICS_FILE}. Give --save another folder.")
    tasks = curves.train_tasks
    unknown = np.full(len(tasks), np.nan)
    table = np.column_stack([curves.steps, tasks, unknown if curves.lr is None else curves.lr, unknown, curves.scores])
    columns = [*LEADING_COLUMNS, *(column_name("", task + 1) for task in range(len(curves.task_names)))]
    rows = (row for start in range(0, len(table), _ROWS_AT_ONCE) for row in table[start:][:_ROWS_AT_ONCE].tolist())
    try:
        CurvesWriter(folder, columns, rows)
        write_metrics(folder, metrics)
    except BaseException:
        (folder / CURVES_FILE).unlink(missing_ok=True)  # or the folder would stay claimed
        raise
