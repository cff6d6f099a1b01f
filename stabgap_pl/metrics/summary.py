"""All metrics of a run, in the shape of `metrics.json`."""

from statistics import fmean
from typing import Any, Literal

from stabgap_pl.errors import InputError
from stabgap_pl.limits import check_count
from stabgap_pl.metrics import stability
from stabgap_pl.metrics.curves import Curves
from stabgap_pl.metrics.gaps import all_gaps

Window = int | Literal["all"] | None

THESIS_SMOOTHING = 0.1
THESIS_WINDOW = 100  # over which it measured CyclicLR
RUN_METRICS = (
    "mean_final_accuracy",
    "mean_height",
    "objective",
    "smoothed_objective",
    "min_acc",
    "wc_acc",
    "wf10",
    "wf100",
    "wp10",
    "wp100",
    "anytime_accuracy",
    "mean_steps_to_90",
)


def check_settings(window: int | None, smoothing: float) -> None:
    if window is not None:
        check_count("window", window)
    if not 0 < smoothing <= 1:
        raise InputError(f"smoothing is the weight of each new value, above 0 and at most 1; got {smoothing}.")


def summarize(
    curves: Curves, *, finished: bool = True, window: int | None = None, smoothing: float = THESIS_SMOOTHING
) -> dict[str, Any]:
    """Every metric of the tasks that ended. A run that is not `finished` gets None for those of a whole run."""
    final_accuracy = [final_scores(curves, train_task) for train_task in range(1, len(curves.task_ends) + 1)]
    gaps = all_gaps(curves, window)
    is_share = curves.measure.percent and curves.measure.higher_is_better
    seen = curves.seen_during(len(curves.task_ends))
    steps_to_90 = [stability.steps_to_reach(curves, task, 90) if is_share else None for task in seen]
    run_metrics: dict[str, float | None] = dict.fromkeys(RUN_METRICS)
    if finished:
        smoothed = curves.smoothed(smoothing)
        run_metrics |= _headline(curves, gaps) | {
            "smoothed_objective": _headline(smoothed, all_gaps(smoothed, window))["objective"],
            "min_acc": stability.min_acc(curves),
            "wc_acc": stability.wc_acc(curves),
            "wf10": stability.windowed_forgetting(curves, 10),
            "wf100": stability.windowed_forgetting(curves, 100),
            "wp10": stability.windowed_plasticity(curves, 10),
            "wp100": stability.windowed_plasticity(curves, 100),
            "anytime_accuracy": stability.anytime_accuracy(curves),
            "mean_steps_to_90": _mean_if_all(steps_to_90[1:]),
        }
    return {
        "window": window,
        "smoothing": smoothing,
        "tasks_trained": len(curves.task_ends),
        "tasks_followed": len(seen),
        **run_metrics,
        "steps_to_90": steps_to_90,
        "final_accuracy": final_accuracy,
        "gaps": gaps,
    }


def remeasure(
    curves: Curves, finished: bool, stored: dict[str, Any], window: Window, smoothing: float | None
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


def final_scores(curves: Curves, train_task: int) -> list[float | None]:
    """Each followed task's score when `train_task` ended; None for tasks yet to arrive."""
    end = curves.task_ends[train_task - 1]
    return [curves.at(task, end) if task <= train_task else None for task in range(1, len(curves.task_names) + 1)]


def _mean_if_all(values: list[int | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None


def _headline(curves: Curves, gaps: list[dict[str, Any]]) -> dict[str, float | None]:
    final = fmean(score for score in final_scores(curves, len(curves.task_ends)) if score is not None)
    height = fmean(gap["height"] for gap in gaps) if gaps else None
    objective = None if height is None else final - curves.measure.sign * height
    return {"mean_final_accuracy": final, "mean_height": height, "objective": objective}
