"""The gap of one task at one switch."""

from typing import Any

import numpy as np

from stabgap_pl.metrics.curves import Curves, Steps, Values, mean_over_steps

RECOVERY_PERCENTS = (100, 99, 98, 97)
# Above float32's rounding (event files, torchmetrics), below the least real difference on 30,000 samples.
EQUAL_WITHIN = 3e-7


def measure_gap(steps: Steps, values: Values, window: int | None = None, sign: int = 1) -> dict[str, Any]:
    """Measure a curve that runs from the switch `s` (its first step) to the end `e` of the new task.

    With A the curve, and m the first step of its least value in s..s + window:
    height = A[s] - A[m], drop_slope is the least-squares slope over s..m, and
    auc_loss = 1 - mean(A[s+1..e]) / A[s]. `sign=-1` mirrors all of it, for scores where lower is better.

    >>> gap = measure_gap(np.arange(7), np.array([90, 84, 81, 87, 88.5, 89.1, 89.5]))
    >>> gap["height"], gap["time_to_min"], gap["drop_slope"], round(gap["auc_loss"], 4)
    (9.0, 2, -4.5, 0.0387)
    >>> gap["recovery"]
    {'100': None, '99': 5, '98': 4, '97': 4}
    """
    elapsed = steps - steps[0]
    goodness = sign * values
    window_end = elapsed[-1] if window is None else min(window, int(elapsed[-1]))
    worst = int(goodness[elapsed <= window_end].argmin())
    height = float(goodness[0] - goodness[worst])
    scale = abs(float(values[0]))
    return {
        "reference": float(values[0]),
        "minimum": float(values[worst]),
        "height": height,
        "relative_height": height / scale if scale else None,
        "time_to_min": int(elapsed[worst]),
        "recovery": {
            str(percent): recovery_time(elapsed, goodness, worst, percent) if scale else None
            for percent in RECOVERY_PERCENTS
        },
        "drop_slope": least_squares_slope(elapsed[: worst + 1], values[: worst + 1]),
        "auc_loss": (float(goodness[0]) - mean_over_steps(elapsed, goodness, 0)) / scale if scale else None,
        # A stride that only begins in the window can hide its minimum too.
        "max_spacing": int(np.diff(elapsed)[elapsed[:-1] < window_end].max()),
    }


def recovery_by_name(gap: dict[str, Any]) -> dict[str, int | None]:
    """A gap's recovery times as scalars of their own, for logs and tables."""
    return {f"recovery_{percent}": steps for percent, steps in gap["recovery"].items()}


def recovery_time(elapsed: Steps, values: Values, worst: int, percent: int) -> int | None:
    """Steps from the switch until the curve, from row `worst` on, is back at `percent` of its first value.

    0 if it was never below that level, None if it does not get back.

    >>> recovery_time(np.array([0, 5, 10]), np.array([50.0, 40.0, 49.0]), worst=1, percent=98)
    10
    """
    level = values[0] - abs(values[0]) * (1 - percent / 100 + EQUAL_WITHIN)
    recovered = values[worst:] >= level
    if recovered[0]:
        return 0
    return int(elapsed[worst + recovered.argmax()]) if recovered.any() else None


def least_squares_slope(steps: Steps, values: Values) -> float:
    """cov(steps, values) / var(steps), and 0 for a single point.

    >>> least_squares_slope(np.array([0, 1, 2]), np.array([90.0, 84.0, 81.0]))
    -4.5
    """
    if len(steps) < 2:
        return 0.0
    centred = steps - steps.mean()
    return float((centred * (values - values.mean())).sum() / (centred**2).sum())


def gaps_during(curves: Curves, train_task: int, window: int | None = None) -> list[dict[str, Any]]:
    """The gap of every earlier task while `train_task` was trained."""
    switch, end = curves.start_of(train_task), curves.task_ends[train_task - 1]
    gaps = []
    for task in curves.seen_during(train_task - 1):
        curves.at(task, switch)  # a neighbouring row in its place could hide most of the gap
        curves.at(task, end)
        gap = measure_gap(*curves.between(task, switch, end), window, curves.measure.sign)
        gaps.append({"task": task, "train_task": train_task, "switch_step": switch, **gap})
    return gaps


def all_gaps(curves: Curves, window: int | None = None) -> list[dict[str, Any]]:
    return [gap for task in range(2, len(curves.task_ends) + 1) for gap in gaps_during(curves, task, window)]
