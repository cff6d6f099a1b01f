"""The runs of one setting, and how settings rank."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.report.labels import describe_values
from stabgap_pl.storage.runs import read_metrics
from stabgap_pl.storage.schemas import Stage, SweepSetting
from stabgap_pl.storage.sweeps import SweepFolder


@dataclass
class Run:
    """`metrics` is its metrics.json, or only a status: `failed`, or `running` if it is yet to end."""

    folder: Path
    seed: int | None
    metrics: dict[str, Any]

    @property
    def status(self) -> str:
        status: str = self.metrics["status"]
        return status


@dataclass
class Group:
    """One setting. `source` names its sweep or folder, and `values` tell it from the others there."""

    source: str
    values: dict[str, Any]
    stage: Stage
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def label(self) -> str:
        return describe_values(self.values) or self.source

    def metric(self, name: str) -> list[float | None]:
        return [run.metrics.get(name) for run in self.finished]

    def signed_mean(self, name: str) -> float | None:
        """The metric's mean, signed so that more is better; None unless every finished run has it."""
        values = [value for value in self.metric(name) if value is not None]
        if not values or len(values) < len(self.finished):
            return None
        return RUN_METRICS[name].sign(self.finished[0].metrics["measure"]["higher_is_better"]) * fmean(values)

    @property
    def is_unstable(self) -> bool:
        return any(run.status in ("diverged", "failed") for run in self.runs)


def ranked(groups: Iterable[Group], by: str) -> list[Group]:
    """Best first. A setting with diverged or failed seeds comes after all without: its mean is of its luckier runs."""

    def key(group: Group) -> tuple[bool, float]:
        mean = group.signed_mean(by)
        return group.is_unstable, math.inf if mean is None else -mean

    return sorted(groups, key=key)


def left_out(runs: Iterable[Run]) -> str:
    """
    >>> left_out(Run(Path(), 0, {"status": status}) for status in ["finished", "diverged", "running", "running"])
    '1 diverged, 2 unfinished'
    """
    counts = Counter("unfinished" if run.status == "running" else run.status for run in runs)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()) if status != "finished") or "none"


def sweep_run(folder: SweepFolder, name: str, seed: int) -> Run:
    status = "failed" if folder.error_file(name).exists() else "running"
    return Run(folder.run_folder(name), seed, read_metrics(folder.run_folder(name)) or {"status": status})


def sweep_group(folder: SweepFolder, entry: SweepSetting, source: str) -> Group:
    """The group of one of the `settings` in sweep.json."""
    runs = [sweep_run(folder, name, seed) for name, seed in entry["runs"].items()]
    return Group(source, entry["values"], entry["stage"], runs)
