"""The runs of one setting, and how settings rank."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from stabgap_pl.aggregation.labels import describe_values
from stabgap_pl.run_files import read_metrics
from stabgap_pl.sweep_files import SweepFolder

DEFAULT_RANKING = "smoothed_objective"
_LESS_IS_BETTER = ("mean_height", "wf10", "wf100", "mean_steps_to_90")
_ALWAYS_MORE_IS_BETTER = ("wp10", "wp100")

Stage = Literal["grid", "search", "rerun", "runs"]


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

    def merit(self, name: str) -> float | None:
        """The metric's mean, signed so that more is better; None unless every finished run has it."""
        values = [value for value in self.metric(name) if value is not None]
        if not values or len(values) < len(self.finished):
            return None
        higher_is_better = self.finished[0].metrics["measure"]["higher_is_better"] or name in _ALWAYS_MORE_IS_BETTER
        return fmean(values) if higher_is_better and name not in _LESS_IS_BETTER else -fmean(values)

    @property
    def is_unstable(self) -> bool:
        return any(run.status in ("diverged", "failed") for run in self.runs)


def ranked(groups: Iterable[Group], by: str) -> list[Group]:
    """Best first. A setting with diverged or failed seeds comes after all without: its mean is of its luckier runs."""

    def key(group: Group) -> tuple[bool, float]:
        merit = group.merit(by)
        return group.is_unstable, math.inf if merit is None else -merit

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


def sweep_group(folder: SweepFolder, entry: dict[str, Any], source: str) -> Group:
    """The group of one of the `settings` in sweep.json."""
    runs = [sweep_run(folder, name, seed) for name, seed in entry["runs"].items()]
    return Group(source, entry["values"], entry["stage"], runs)
