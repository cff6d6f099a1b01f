"""All metrics of a run, in the shape of `metrics.json`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from stabgap_pl.errors import InputError
from stabgap_pl.limits import check_count
from stabgap_pl.metrics import stability
from stabgap_pl.metrics.curves import Curves
from stabgap_pl.metrics.gaps import Gap, gaps_during, heights_during
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.metrics.stability import Extremes

Window = int | Literal["all"] | None

THESIS_SMOOTHING = 0.1
THESIS_WINDOW = 100  # over which it measured CyclicLR


def check_settings(window: int | None, smoothing: float) -> None:
    if window is not None:
        check_count("window", window)
    if not 0 < smoothing <= 1:
        raise InputError(f"smoothing is the weight of each new value, above 0 and at most 1; got {smoothing}.")


@dataclass(frozen=True)
class _Measured:
    """What the stretches that end at `ends` have given. The dicts are by task."""

    ends: tuple[int, ...] = ()
    final_scores: list[list[float | None]] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    summed_scores: list[float] = field(default_factory=list)
    extremes: dict[int, Extremes] = field(default_factory=dict)
    steps_to_90: dict[int, int | None] = field(default_factory=dict)
    smoothed_heights: list[float] = field(default_factory=list)
    smoothed_at_end: dict[int, float] = field(default_factory=dict)
    smoothed_final: list[float | None] = field(default_factory=list)


class Summarizer:
    """Summarizes the curves of one run as they grow, measuring each stretch of training once."""

    def __init__(self, window: int | None = None, smoothing: float = THESIS_SMOOTHING) -> None:
        check_settings(window, smoothing)
        self.window, self.smoothing = None if window is None else int(window), float(smoothing)
        self._latest = self._before_latest = _Measured()

    def summarize(self, curves: Curves, finished: bool = True) -> dict[str, Any]:
        """Every metric of the stretches that ended. A run that is not `finished` gets None for those of a whole run."""
        measured = self._catch_up(curves)
        return {
            "window": self.window,
            "smoothing": self.smoothing,
            "tasks_trained": len(set(curves.order[: len(measured.ends)])),
            "tasks_followed": len(measured.extremes),
            **dict.fromkeys(RUN_METRICS),
            **(_run_metrics(curves, measured) if finished else {}),
            "steps_to_90": [measured.steps_to_90.get(task + 1) for task in range(max(measured.extremes, default=0))],
            "final_accuracy": [row + [None] * (len(curves.task_names) - len(row)) for row in measured.final_scores],
            "gaps": measured.gaps,
        }

    def _catch_up(self, curves: Curves) -> _Measured:
        # A stretch that had ended may have been taken up again, which voids what was measured of it.
        known = (self._latest, self._before_latest, _Measured())
        self._latest = next(one for one in known if one.ends == curves.task_ends[: len(one.ends)])
        if self._latest.ends != curves.task_ends:
            self._before_latest, self._latest = self._latest, self._extended(self._latest, curves)
        return self._latest

    def _extended(self, earlier: _Measured, curves: Curves) -> _Measured:
        stretches = range(len(earlier.ends) + 1, len(curves.task_ends) + 1)
        final_scores = [curves.final_scores(stretch) for stretch in stretches]
        gaps = [gap for stretch in stretches for gap in gaps_during(curves, stretch, self.window)]
        since, end, seen = curves.start_of(stretches[0]), curves.task_ends[-1], curves.seen_by(stretches[-1])
        smoothed = curves.cut(since, end).smoothed(self.smoothing, earlier.smoothed_at_end)
        heights = [height for stretch in stretches for height in heights_during(smoothed, stretch, self.window)]
        is_share = curves.measure.percent and curves.measure.higher_is_better
        arrived = [task for task in seen if task not in earlier.extremes and is_share]
        return _Measured(
            curves.task_ends,
            earlier.final_scores + final_scores,
            earlier.gaps + gaps,
            earlier.summed_scores + [stability.summed_score(curves, stretch) for stretch in stretches],
            {task: _extremes(curves, task, since, earlier.extremes.get(task)) for task in seen},
            earlier.steps_to_90
            | {task: stability.steps_to_reach(curves, task, stability.LEARNED_LEVEL) for task in arrived},
            earlier.smoothed_heights + heights,
            {task: smoothed.at(task, end) for task in seen},
            smoothed.final_scores(stretches[-1]),
        )


def summarize(
    curves: Curves, *, finished: bool = True, window: int | None = None, smoothing: float = THESIS_SMOOTHING
) -> dict[str, Any]:
    return Summarizer(window, smoothing).summarize(curves, finished)


def remeasure(
    curves: Curves, finished: bool, stored: Mapping[str, Any], window: Window, smoothing: float | None
) -> tuple[Curves, dict[str, Any]]:
    """Summarize stored curves anew; None keeps the setting in `stored`, the run's metrics.

    Given a `smoothing`, every metric is of the smoothed curves, which are returned too.
    """
    steps = stored.get("window") if window is None else None if window == "all" else window
    weight = stored.get("smoothing", THESIS_SMOOTHING) if smoothing is None else smoothing
    check_settings(steps, weight)
    if smoothing is None:
        return curves, summarize(curves, finished=finished, window=steps, smoothing=weight)
    smoothed = curves.smoothed(weight)
    return smoothed, summarize(smoothed, finished=finished, window=steps, smoothing=1) | {"smoothing": weight}


def _extremes(curves: Curves, task: int, since: int, earlier: Extremes | None) -> Extremes:
    first = curves.first_stretch_of(task)
    # As in De Lange et al.'s code, a later task's curve starts after its first update, if it has one.
    start = min(curves.start_of(first) + (1 if first > 1 else 0), curves.end_of(first))
    steps, values = curves.between(task, since + 1 if earlier else start, curves.task_ends[-1])
    return (earlier or Extremes()).after(curves.measure.sign * values, int((steps <= curves.end_of(first)).sum()))


def _run_metrics(curves: Curves, measured: _Measured) -> dict[str, float | None]:
    sign, steps, extremes = curves.measure.sign, measured.ends[-1], measured.extremes
    trained = curves.order[: len(measured.ends)]
    final = {task: score for task, score in enumerate(measured.final_scores[-1], 1) if score is not None}
    mean_final, heights = fmean(final.values()), [gap["height"] for gap in measured.gaps]
    smoothed_final = fmean(score for score in measured.smoothed_final if score is not None)
    # A task after which no update came has only its last score.
    worst = [final[t] if math.isinf(one.worst) else sign * one.worst for t, one in extremes.items() if t != trained[-1]]
    has_wc_acc = worst and trained[-1] in final
    # The first task starts from nothing, and a pretrained one was not learned in this run.
    later = [task for task in extremes if task != trained[0] and curves.end_of(curves.first_stretch_of(task)) > 0]
    at_ends = {
        task: [s for row in measured.final_scores for s in row[task - 1 : task] if s is not None] for task in final
    }
    earlier = [[sign * score for score in scores] for task, scores in at_ends.items() if task != trained[-1]]
    return {
        "mean_final_accuracy": mean_final,
        "learning_accuracy": fmean(scores[0] for scores in at_ends.values()),
        "backward_transfer": mean_if_all([scores[-1] - scores[0] for scores in earlier]),
        "forgetting": mean_if_all([stability.forgetting(scores) for scores in earlier]),
        "mean_lasting_drop": mean_if_all([gap["lasting_drop"] for gap in measured.gaps]),
        "mean_transient_drop": mean_if_all([gap["transient_drop"] for gap in measured.gaps]),
        "mean_sustained_height": mean_if_all([gap["sustained_height"] for gap in measured.gaps]),
        "mean_height": fmean(heights) if heights else None,
        "objective": mean_final - sign * fmean(heights) if heights else None,
        "smoothed_objective": smoothed_final - sign * fmean(measured.smoothed_heights) if heights else None,
        "min_acc": fmean(worst) if worst else None,
        "wc_acc": stability.wc_acc(final[trained[-1]], fmean(worst), len(set(trained))) if has_wc_acc else None,
        **{f"wf{window}": fmean(one.falls[window] for one in extremes.values()) for window in stability.WINDOWS},
        **{f"wp{window}": fmean(one.rises[window] for one in extremes.values()) for window in stability.WINDOWS},
        "anytime_accuracy": sum(measured.summed_scores) / steps if steps else None,
        "mean_steps_to_90": mean_if_all([measured.steps_to_90.get(task) for task in later]),
    }


def mean_if_all(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None
