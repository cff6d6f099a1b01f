"""Whole-run measures of stability, as they stand at the end of the last task that ended.

All but `anytime_accuracy` and `steps_to_reach` are from De Lange, van de Ven and Tuytelaars, "Continual evaluation for
lifelong learning: Identifying the stability gap", ICLR 2023.
"""

from statistics import fmean

import numpy as np

from stabgap_pl.metrics.curves import Curves, Values, mean_over_steps
from stabgap_pl.metrics.gaps import EQUAL_WITHIN


def min_acc(curves: Curves) -> float | None:
    """The mean over earlier tasks of the worst score after that task's own training ended."""
    ends, sign = curves.task_ends, curves.measure.sign
    worst = [
        sign * (sign * curves.between(task, ends[task - 1] + 1, ends[-1])[1]).min()
        for task in curves.seen_during(len(ends) - 1)
    ]
    return fmean(worst) if worst else None


def wc_acc(curves: Curves) -> float | None:
    """A_k / k + (1 - 1 / k) * min_acc, with k the last task trained."""
    last_task, earlier = len(curves.task_ends), min_acc(curves)
    if earlier is None or last_task > len(curves.task_names):
        return None
    return curves.at(last_task, curves.task_ends[-1]) / last_task + (1 - 1 / last_task) * earlier


def largest_fall(values: Values, window: int) -> float:
    """The largest drop from an earlier to a later point among `window` consecutive ones.

    >>> largest_fall(np.array([90.0, 10.0, 80.0]), 10), largest_fall(-np.array([90.0, 10.0, 80.0]), 10)
    (80.0, 70.0)
    >>> largest_fall(np.array([9.0, 8.0, 6.0, 3.0]), 3)
    5.0
    """
    peak, covered = values.copy(), 1
    while covered < min(window, len(values)):  # doubling: log(window) passes over the curve
        shift = min(covered, window - covered)
        peak[shift:] = np.maximum(peak[shift:], peak[:-shift])
        covered += shift
    return float((peak - values).max())


def windowed_forgetting(curves: Curves, window: int) -> float:
    """The mean over tasks seen of the largest worsening within `window` evaluations."""
    return _mean_largest_fall(curves, window, curves.measure.sign)


def windowed_plasticity(curves: Curves, window: int) -> float:
    """The mean over tasks seen of the largest improvement within `window` evaluations."""
    return _mean_largest_fall(curves, window, -curves.measure.sign)


def _mean_largest_fall(curves: Curves, window: int, sign: int) -> float:
    return fmean(
        largest_fall(sign * curves.between(task, curves.start_of(task), curves.task_ends[-1])[1], window)
        for task in curves.seen_during(len(curves.task_ends))
    )


def anytime_accuracy(curves: Curves) -> float:
    """The mean over steps of the mean score of the tasks seen by that step."""
    total = 0.0
    for train_task, end in enumerate(curves.task_ends, 1):
        start = curves.start_of(train_task)
        means = [mean_over_steps(*curves.between(task, start, end), start) for task in curves.seen_during(train_task)]
        total += (end - start) * fmean(means)
    return total / curves.task_ends[-1]


def steps_to_reach(curves: Curves, task: int, level: float) -> int | None:
    """Steps from a task's arrival until its score first reaches `level`; None if not within its own training."""
    start = curves.start_of(task)
    steps, values = curves.between(task, start, curves.task_ends[task - 1])
    reached = steps[values >= level * (1 - EQUAL_WITHIN)]
    return int(reached[0]) - start if len(reached) else None
