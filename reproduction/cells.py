"""Each cell of the thesis's tables, held against our runs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev

import pandas as pd
from scipy.stats import t as student

from reproduction.runs import constant_runs, finished, of_schedule, split_off_fresh_seeds
from stabgap_pl.metrics.statistics import enough_recovered

DATA = Path(__file__).parent / "data"
THESIS_RUNS = 20
TITLES = {
    1: "Table 1: schedules",
    5: "Table 5: final accuracy",
    6: "Table 6: height",
    7: "Table 7: recovery, gap 1",
    8: "Table 8: recovery, gap 2",
    9: "Table 9: drop slope",
    10: "Table 10: AUC-LOSS",
}
_PRINTED_DECIMALS = {1: 2, 5: 1, 6: 1, 7: 1, 8: 1, 9: 2, 10: 2}


@dataclass(frozen=True)
class Sample:
    mean: float
    deviation: float
    count: int


@dataclass(frozen=True)
class Cell:
    """`thesis` is None where it prints a dash. `values` has one entry a run, None if it did not recover."""

    table: int
    schedule: str
    lr: float | None
    metric: str
    gap: tuple[int, int] | None
    thesis: Sample | None
    values: list[float | None]

    @property
    def setting(self) -> str:
        return self.schedule if self.lr is None else f"LR {self.lr:g}"

    @property
    def name(self) -> str:
        if self.gap is None:
            return f"`{self.metric}`"
        task, train_task = self.gap
        if self.metric == "final_accuracy":
            return f"task {task} after task {train_task}"
        return f"`{self.metric}`, gap {train_task - 1}"

    @property
    def decimals(self) -> int:
        return _PRINTED_DECIMALS[self.table]

    @property
    def rounding(self) -> float:
        """The most by which a printed figure can be off."""
        return 0.5 / 10.0**self.decimals

    @cached_property
    def ours(self) -> Sample | None:
        """None where the thesis's rule gives a dash."""
        return (
            sample_of([value for value in self.values if value is not None]) if enough_recovered(self.values) else None
        )

    @property
    def agrees(self) -> bool:
        """Our mean is within two of the thesis's deviations, or both have a dash."""
        if self.thesis is None or self.ours is None:
            return self.thesis is self.ours
        return abs(self.ours.mean - self.thesis.mean) <= self.tolerance

    @property
    def tolerance(self) -> float:
        assert self.thesis is not None
        return 2 * (self.thesis.deviation + self.rounding) + self.rounding

    @cached_property
    def difference(self) -> tuple[float, float, float] | None:
        """Ours minus the thesis's, and Welch's interval widened by the rounding of the thesis's mean."""
        if self.thesis is None or self.ours is None or self.ours.count < 2:
            return None
        difference, low, high = welch(self.ours, self.thesis)
        return difference, low - self.rounding, high + self.rounding

    @property
    def differs(self) -> bool:
        """The interval excludes zero."""
        return self.difference is not None and not self.difference[1] <= 0 <= self.difference[2]


class Comparison:
    """A study's runs and cells, which the tables and the figures share. Only `all_runs` has both sets of seeds."""

    def __init__(self, all_runs: pd.DataFrame) -> None:
        self.all_runs = all_runs
        self.runs, self.fresh_runs = split_off_fresh_seeds(all_runs)
        self.cells = compare(self.runs)


def sample_of(values: list[float]) -> Sample:
    return Sample(fmean(values), stdev(values) if len(values) > 1 else math.nan, len(values))


def welch(first: Sample, second: Sample) -> tuple[float, float, float]:
    """The difference of two means and its 95% interval, without assuming equal variances."""
    difference = first.mean - second.mean
    variances = [(one.deviation**2 / one.count, one.count - 1) for one in (first, second)]
    total = sum(variance for variance, _ in variances)
    if total == 0:
        return difference, difference, difference
    freedom = total**2 / sum(variance**2 / degrees for variance, degrees in variances)
    margin = float(student.ppf(0.975, freedom)) * math.sqrt(total)
    return difference, difference - margin, difference + margin


def compare(runs: pd.DataFrame) -> list[Cell]:
    """Every cell for which we have a finished run."""
    runs = finished(runs)
    constant = constant_runs(runs)
    cells = []
    for row in pd.read_csv(DATA / "thesis.csv").to_dict("records"):
        lr = row["lr"] if row["schedule"] == "constant" else None
        own = constant[constant["constant_lr"] == lr] if lr else of_schedule(runs, row["schedule"])
        gap = None if pd.isna(row["task"]) else (int(row["task"]), int(row["train_task"]))
        values = values_of(own, "_".join(map(str, [row["metric"], *(gap or ())])))
        thesis = None if pd.isna(row["mean"]) else Sample(row["mean"], row["std"], THESIS_RUNS)
        if values:
            cells.append(Cell(row["table"], row["schedule"], lr, row["metric"], gap, thesis, values))
    return cells


def values_of(runs: pd.DataFrame, column: str) -> list[float | None]:
    return [None if pd.isna(value) else float(value) for value in runs[column]]


def pool(cells: list[Cell], runs: pd.DataFrame, column: str) -> Cell:
    """One cell for the mean of `column` over the LRs of `cells`.

    Our runs of one seed share their batches and test images, so each seed gives one value. The thesis's runs are
    taken to be independent.
    """
    printed = [cell.thesis for cell in cells if cell.thesis]
    deviation = math.hypot(*(one.deviation for one in printed)) / len(printed)
    own = constant_runs(finished(runs))
    by_seed = own[own["constant_lr"].isin([cell.lr for cell in cells if cell.thesis])].groupby("seed")[column]
    values = by_seed.mean()[by_seed.size() == len(printed)]
    thesis = Sample(fmean(one.mean for one in printed), deviation, THESIS_RUNS)
    return replace(cells[0], lr=None, thesis=thesis, values=list(values.dropna()))
