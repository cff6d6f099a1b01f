"""The runs of one setting, and how settings rank."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves, Measure
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.metrics.summary import mean_if_all
from stabgap_pl.storage.files import CURVES_FILE, METRICS_FILE
from stabgap_pl.storage.runs import is_whole, read_curves, read_metrics
from stabgap_pl.storage.schemas import Stage, SweepSetting
from stabgap_pl.storage.sweeps import SweepFolder


@dataclass
class Run:
    """
    Attributes:
        metrics: Its metrics.json; empty if it has none.
        status: "finished" if it counts in its setting's means. Else a word or two on why not, and `reason` says more.
        channel: Which of its metrics `metrics` has the results of; "" for the main one.
    """

    folder: Path
    seed: int | None
    status: str
    metrics: dict[str, Any] = field(default_factory=dict)
    reason: str = ""
    channel: str = ""

    @classmethod
    def read(cls, folder: Path) -> Run | None:
        try:
            metrics = read_metrics(folder)
        except (InputError, OSError) as error:
            return cls(folder, None, "unreadable", reason=str(error))
        has_curves = (folder / CURVES_FILE).is_file()
        if metrics is None:
            reason = f"It has no {METRICS_FILE} of stabgap's. `stabgap analyze --save` makes a run of its curves."
            return cls(folder, None, "unreadable", reason=reason) if has_curves else None
        if not has_curves:
            return cls(folder, None, "unreadable", reason=f"It has no {CURVES_FILE}.")
        if metrics["status"] == "finished" and not is_whole(folder, metrics):
            return cls(
                folder, metrics.get("run_seed"), "unreadable", reason=f"Its {CURVES_FILE} is cut short or damaged."
            )
        status = "unfinished" if metrics["status"] == "running" else metrics["status"]
        reason = "Its weights or predictions were not finite." if status == "diverged" else ""
        return cls(folder, metrics.get("run_seed"), status, metrics, metrics.get("unfinished_because") or reason)

    @property
    def measure(self) -> Measure:
        return Measure(**self.metrics["measure"])

    @property
    def max_spacing(self) -> int:
        """Above 1, its heights are lower bounds."""
        return int(max((gap["max_spacing"] for gap in self.metrics["gaps"]), default=1))

    def mean_of_gaps(self, name: str) -> float | None:
        return mean_if_all([gap[name] for gap in self.metrics["gaps"]])

    def curves(self) -> Curves:
        return read_curves(self.folder, self.metrics, self.channel)

    def leave_out(self, status: str, reason: str) -> None:
        self.status, self.reason = status, reason


@dataclass(eq=False)
class Group:
    """One setting. `source` names its sweep or folder, and `values` and `label` tell it from the others there."""

    source: str
    values: dict[str, Any]
    stage: Stage
    runs: list[Run]
    label: str = ""

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def is_unstable(self) -> bool:
        return any(run.status in ("diverged", "failed") for run in self.runs)

    @property
    def max_spacing(self) -> int:
        return max((run.max_spacing for run in self.finished), default=1)

    @property
    def is_estimate(self) -> bool:
        return any(run.metrics["adaptive"] for run in self.finished)

    @property
    def forward_share(self) -> float | None:
        return fmean(run.metrics["forward_share"] for run in self.finished) if self.finished else None

    @property
    def stage_suffix(self) -> str:
        return " (fresh seeds)" if self.stage == "rerun" else ""

    def metric(self, name: str) -> list[float | None]:
        return [run.metrics.get(name) for run in self.finished]

    def signed_mean(self, name: str) -> float | None:
        """The metric's mean, signed so that more is better; None unless every finished run has it."""
        values = [value for value in self.metric(name) if value is not None]
        if not values or len(values) < len(self.finished):
            return None
        return RUN_METRICS[name].sign(self.finished[0].measure) * fmean(values)


def full_names(groups: list[Group]) -> dict[Group, str]:
    """Labels that also tell sweeps apart, and a sweep's reruns from its first runs."""
    has_several_sources = len({group.source for group in groups}) > 1
    return {
        group: (f"{group.source}: " if has_several_sources and group.values else "") + group.label + group.stage_suffix
        for group in groups
    }


def ranked(groups: Iterable[Group], by: str) -> list[Group]:
    """Best first. A setting with diverged or failed seeds comes after all without: its mean is of its luckier runs."""

    def key(group: Group) -> tuple[bool, bool, float]:
        mean = group.signed_mean(by)
        return mean is None, group.is_unstable, math.inf if mean is None else -mean

    return sorted(groups, key=key)


def by_metric(groups: list[Group]) -> list[list[Group]]:
    """Those that can be ranked together. A setting with no finished run goes with the first."""
    measures = {group: group.finished[0].measure for group in groups if group.finished}
    first = next(iter(measures.values()), Measure())
    return [
        [group for group in groups if measures.get(group, first) == measure]
        for measure in dict.fromkeys([first, *measures.values()])
    ]


def can_rank(groups: list[Group], by: str) -> bool:
    """False if runs have finished, but no setting has the metric in all of its own."""
    return any(group.signed_mean(by) is not None for group in groups) or not any(group.finished for group in groups)


def left_out(runs: Iterable[Run]) -> str:
    """
    >>> left_out(Run(Path(), 0, status) for status in ["finished", "diverged", "unfinished", "unfinished"])
    '1 diverged, 2 unfinished'
    """
    counts = Counter(run.status for run in runs if run.status != "finished")
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "none"


def sweep_run(folder: SweepFolder, name: str, seed: int) -> Run:
    path, error = folder.run_folder(name), folder.error_file(name)
    run = Run.read(path) or (
        Run(path, seed, "failed", reason=f"Its error is in {error}.")
        if error.exists()
        else Run(path, seed, "unfinished", reason="The sweep has yet to make it.")
    )
    run.seed = seed
    return run


def sweep_group(folder: SweepFolder, entry: SweepSetting, source: str) -> Group:
    """The group of one of the `settings` in sweep.json."""
    runs = [sweep_run(folder, name, seed) for name, seed in entry["runs"].items()]
    return Group(source, entry["values"], entry["stage"], runs)
