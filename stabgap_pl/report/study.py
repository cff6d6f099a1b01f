"""The settings of a report, measured by one rule, and the choice of those to show."""

from collections import defaultdict
from itertools import zip_longest
from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves, Measure
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.metrics.summary import Window, check_settings, remeasure
from stabgap_pl.report.groups import Group, Run, ranked
from stabgap_pl.storage.runs import read_curves

GapKey = tuple[int, int, int]  # the task, the stretch, and the task trained in it

_MOST_GAPS = 6


class Study:
    """
    Attributes:
        shown: The `top` best settings of each sweep, in their sweep's order.
        drawn: At most `top` of those, from all sweeps alike.
    """

    def __init__(self, groups: list[Group], rank_by: str, window: Window, smoothing: float | None, top: int) -> None:
        if rank_by not in RUN_METRICS:
            raise InputError(f"--rank-by is {rank_by!r}; the metrics are {', '.join(RUN_METRICS)}.")
        self.groups, self.rank_by, self.smoothing = groups, rank_by, smoothing
        self.runs = [run for group in groups for run in group.runs]
        finished = [run for group in groups for run in group.finished]
        self.measure = _common_measure(finished)
        self.notes: list[str] = []
        self.window = self._measure_alike(finished, window)
        self.sources: dict[str, list[Group]] = defaultdict(list)
        for group in groups:
            self.sources[group.source + _stage_suffix(group)].append(group)
        best = [ranked(members, rank_by)[:top] for members in self.sources.values()]
        in_turn = [group for place in zip_longest(*best) for group in place if group is not None]
        self.shown = self._in_order(in_turn)
        self.drawn = self._in_order([group for group in in_turn if group.finished][:top])
        self._has_several_sources = len({group.source for group in groups}) > 1
        self._curves: dict[int, list[Curves]] = {}

    def name(self, group: Group) -> str:
        prefix = f"{group.source}: " if self._has_several_sources and group.values else ""
        return prefix + group.label + _stage_suffix(group)

    def curves(self, group: Group) -> list[Curves]:
        """Each finished run's curves, smoothed if the report is."""
        if id(group) not in self._curves:
            stored = [read_curves(run.folder, run.metrics) for run in group.finished]
            self._curves[id(group)] = [one.smoothed(self.smoothing) if self.smoothing else one for one in stored]
        return self._curves[id(group)]

    def gap_keys(self) -> list[GapKey]:
        """The gaps to tabulate: task 1's first, as in the thesis."""
        gaps = (gap for group in self.shown for run in group.finished[:1] for gap in run.metrics["gaps"])
        return sorted(set(map(_key_of, gaps)))[:_MOST_GAPS]

    def _in_order(self, chosen: list[Group]) -> list[Group]:
        ids = set(map(id, chosen))
        return [group for group in self.groups if id(group) in ids]

    def _measure_alike(self, runs: list[Run], window: Window) -> int | None:
        check_settings(None if window == "all" else window, 1 if self.smoothing is None else self.smoothing)
        stored_windows = {run.metrics.get("window") for run in runs}
        if window is None and len(stored_windows) > 1:
            self.notes.append("The runs were stored with different windows, so all are measured over the whole task.")
        steps = None if window == "all" else window or (stored_windows.pop() if len(stored_windows) == 1 else None)
        weights = {run.metrics.get("smoothing") for run in runs}
        common = {"smoothing": weights.pop()} if len(weights) == 1 and None not in weights else {}
        for run in runs:
            is_as_stored = "gaps" in run.metrics and run.metrics["window"] == steps and common
            if self.smoothing is not None or not is_as_stored:
                curves = read_curves(run.folder, run.metrics)
                run.metrics |= remeasure(curves, True, common, steps or "all", self.smoothing)[1]
        return steps


def gaps_of(runs: list[Run], key: GapKey) -> list[dict[str, Any]]:
    """That gap in each run that has it, with the length of the task during which it was measured."""
    return [
        gap | {"task_length": run.metrics["task_ends"][key[1] - 1] - gap["switch_step"]}
        for run in runs
        for gap in run.metrics["gaps"]
        if _key_of(gap) == key
    ]


def gap_name(key: GapKey) -> str:
    return f"task {key[0]} during {stretch_name(*key[1:])}"


def stretch_name(stretch: int, train_task: int) -> str:
    return f"task {train_task}" if stretch == train_task else f"task {train_task} (stretch {stretch})"


def _key_of(gap: dict[str, Any]) -> GapKey:
    return gap["task"], gap["stretch"], gap["train_task"]


def _stage_suffix(group: Group) -> str:
    return " (fresh seeds)" if group.stage == "rerun" else ""


def _common_measure(runs: list[Run]) -> Measure:
    measures = {Measure(**run.metrics["measure"]) for run in runs}
    if len(measures) > 1:
        names = " and ".join(sorted(measure.name for measure in measures))
        raise InputError(f"These runs measure different things ({names}). Report them apart.")
    return next(iter(measures), Measure())
