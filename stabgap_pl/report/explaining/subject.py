"""The runs that a page explains, and the gap that its figures are about."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import pandas as pd

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves
from stabgap_pl.metrics.gaps import Gap, gaps_during
from stabgap_pl.report.groups import Run
from stabgap_pl.report.plots.style import task_name
from stabgap_pl.storage.probes import PROBE_COLUMNS, read_probes, table_path
from stabgap_pl.storage.schemas import ProbeDescription


class GapKey(NamedTuple):
    task: int
    stretch: int


class ProbedRun:
    """
    Attributes:
        curves: Those of the weights being trained, if they were recorded.
        is_averaged: Whether they are of averaged weights, which the probes do not see.
    """

    def __init__(self, run: Run) -> None:
        listing, scored = read_probes(run.folder), run.curves()
        assert listing is not None
        self.run, self.probes, self.curves = run, listing["probes"], scored.raw or scored
        self.is_averaged = bool(run.metrics.get("averaging")) and scored.raw is None
        self.gaps = gaps_of(scored)
        self.tables = {name: self._read(name, rows) for name, rows in listing["rows"].items()}

    def rows(self, table: str, stretch: int, task: int | None = None) -> pd.DataFrame:
        """By the steps since the switch. It is empty if there are none."""
        if table not in self.tables:
            return pd.DataFrame()
        rows = self.tables[table]
        rows = rows[(rows["stretch"] == stretch) & (task is None or rows["task"] == task)]
        return rows.set_index((rows["step"] - self.curves.start_of(stretch)).rename("since"))

    def _read(self, name: str, count: int) -> pd.DataFrame:
        path = table_path(self.run.folder, name)
        try:
            rows = pd.read_csv(path, keep_default_na=False, na_values=[""])
            is_whole = {*PROBE_COLUMNS} <= {*rows} and len(rows) >= count
        except OSError, ValueError:
            is_whole = False
        if not is_whole:
            raise InputError(f"{path} is missing, cut short or not as stabgap wrote it.")
        return rows[:count]  # a run that is going on may have added more


@dataclass
class Subject:
    """Seeds of one setting. Most methods give one value for each run."""

    runs: list[ProbedRun]
    gap: GapKey

    @property
    def curves(self) -> Curves:
        """The first run's, for names and units."""
        return self.runs[0].curves

    @property
    def probes(self) -> dict[str, ProbeDescription]:
        return self.runs[0].probes

    @property
    def gaps(self) -> list[Gap]:
        return [run.gaps[self.gap] for run in self.runs]

    @property
    def switch(self) -> int:
        return switch_numbers(shared_gaps([run.gaps for run in self.runs]))[self.gap.stretch]

    @property
    def task_name(self) -> str:
        return task_name(self.curves, self.gap.task)

    @property
    def is_within_noise(self) -> bool:
        """In most runs. The height of averaged weights says nothing of what the probes see."""
        flat = sum(bool(gap["within_noise"]) or not gap["height"] for gap in self.gaps)
        return 2 * flat > len(self.runs) and not self.runs[0].is_averaged

    @property
    def skips_steps(self) -> bool:
        return any(gap["max_spacing"] > 1 for gap in self.gaps)

    def rows(self, table: str, *, of_task: bool = True) -> list[pd.DataFrame]:
        """Those of the gap's stretch. The list is empty unless every run has some."""
        found = [run.rows(table, self.gap.stretch, self.gap.task if of_task else None) for run in self.runs]
        return found if all(map(len, found)) else []

    def column(self, table: str, name: str, *, of_task: bool = True) -> list[pd.Series[float]]:
        """Likewise. Empty cells are left out."""
        found = [rows[name].dropna() for rows in self.rows(table, of_task=of_task)]
        return found if all(map(len, found)) else []


def gaps_of(scored: Curves) -> dict[GapKey, Gap]:
    """Over whole tasks, and of the weights being trained if those were scored. A last task need not have ended."""
    curves = scored.raw or scored
    if len(curves.task_ends) < len(curves.order):
        old = [task - 1 for task in curves.seen_by(len(curves.task_ends))]
        known = curves.steps[pd.notna(curves.scores[:, old]).all(1)]
        curves = replace(curves, task_ends=(*curves.task_ends, int(known.max(initial=0))))
    found = (gap for stretch in range(2, len(curves.task_ends) + 1) for gap in gaps_during(curves, stretch))
    return {GapKey(gap["task"], gap["stretch"]): gap for gap in found}


def shared_gaps(gaps: list[dict[GapKey, Gap]]) -> list[GapKey]:
    return [key for key in gaps[0] if all(key in own for own in gaps)]


def switch_numbers(keys: list[GapKey]) -> dict[int, int]:
    """By stretch. As in a report, only the switches that have a gap count."""
    return {stretch: number for number, stretch in enumerate(sorted({key.stretch for key in keys}), 1)}


def fall(curve: pd.Series[float]) -> float:
    """From its first value to its lowest."""
    return float(curve.iloc[0] - curve.min())


def lowest_step(curve: pd.Series[float]) -> int:
    return int(curve.index[int(curve.argmin())])
