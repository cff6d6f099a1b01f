"""Telling who wrote a table."""

from pathlib import Path

import pandas as pd

from stabgap_pl.metrics.curves import Values
from stabgap_pl.storage.importers.names import words
from stabgap_pl.storage.importers.options import Options
from stabgap_pl.storage.importers.source import Origin

AVALANCHE_TASK, AVALANCHE_STEP = "eval exp", "training exp"


def table_origin(path: Path, table: pd.DataFrame, step_name: str, steps: Values, options: Options) -> Origin:
    names = {" ".join(words(name)): name for name in table.columns}
    step = " ".join(words(step_name))
    if (
        {"train task", "task 1"} <= names.keys()
        and "task 0" not in names
        and _is_ours(table[names["train task"]], steps)
    ):
        return Origin.STABGAP
    if step == AVALANCHE_STEP and AVALANCHE_TASK in names:
        return Origin.AVALANCHE_TABLE
    if step == "trainer global step":
        return Origin.LIGHTNING
    if step != "step" or "wall time" in names:
        return Origin.OTHER
    in_logger_folder = path.absolute().parent.name.startswith("version_") or (path.parent / "hparams.yaml").exists()
    if path.name == "metrics.csv" and in_logger_folder:
        return Origin.LIGHTNING
    if "epoch" not in names:
        return Origin.OTHER
    if any(name.endswith("steps per second") for name in names):  # a Trainer's log_history
        return Origin.HUGGING_FACE
    has_whole_epochs = not (pd.to_numeric(table[names["epoch"]], errors="coerce") % 1).any()
    if has_whole_epochs and not options.task_column and _has_a_row_for_each_call(table, steps):
        return Origin.LIGHTNING
    return Origin.PERHAPS_LIGHTNING


def _is_ours(train_task: pd.Series[float], steps: Values) -> bool:
    """Anyone may use our names. We also count tasks from 1, and write each step once."""
    counts_from_1 = (pd.to_numeric(train_task.dropna(), errors="coerce") >= 1).all()
    return bool(counts_from_1) and pd.Series(steps).dropna().is_unique


def _has_a_row_for_each_call(table: pd.DataFrame, steps: Values) -> bool:
    """As CSVLogger has for each call to log, so that rows of one step fill different columns."""
    filled = table.notna().to_numpy()
    return bool(((steps[1:] == steps[:-1]) & (filled[1:] != filled[:-1]).any(axis=1)).any())
