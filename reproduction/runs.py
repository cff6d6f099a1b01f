"""Choosing rows of runs.csv."""

import pandas as pd

# The thesis ranks cyclic schedules by heights over 100 steps.
GRID_RANKINGS = {"cyclic": "smoothed_objective_first_100", "plateau": "smoothed_objective"}
POOLED_METRICS = ("height", "recovery_100", "recovery_99", "recovery_98", "recovery_97")

_TABLE_1 = {
    "constant": ("Constant LR 0.2", "comparison", "constant"),
    "cyclic": ("Cyclic", "comparison", "cyclic"),
    "plateau": ("Plateau, watching the loss", "comparison", "plateau"),
    "plateau_accuracy": ("Plateau, watching accuracy", "plateau_accuracy", "plateau_accuracy"),
}


def finished(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[runs["status"] == "finished"]


def split_off_fresh_seeds(runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The study, and its check on other seeds. The check's LRs were chosen after seeing the rest, so it stays apart."""
    is_fresh = runs["part"] == "fresh_seeds"
    return runs[~is_fresh], runs[is_fresh]


def constant_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """LR 0.2 is in two parts of the study, and a seed counts once."""
    return runs.dropna(subset="constant_lr").drop_duplicates(["constant_lr", "seed"])


def of_schedule(table: pd.DataFrame, schedule: str) -> pd.DataFrame:
    """The rows that stand for a schedule in Table 1."""
    _, part, setting = _TABLE_1[schedule]
    return table[(table["part"] == part) & (table["setting"] == setting)]


def table_1_rows(table: pd.DataFrame) -> dict[str, tuple[str, pd.DataFrame]]:
    """The title and the rows of each schedule that `table` has."""
    return {key: (title, own) for key, (title, _, _) in _TABLE_1.items() if len(own := of_schedule(table, key))}
