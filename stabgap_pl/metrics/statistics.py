"""Statistics across seeds. Metrics are computed per run first: averaging curves would hide the depth."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stabgap_pl.metrics.curves import Curves, Steps, Values

LEAST_RECOVERED_SHARE = 0.85

Band = tuple[Steps, Values, Values]


def enough_recovered(times: Sequence[float | None]) -> bool:
    """Below 85%, the mean of the runs that did recover would flatter the setting."""
    return bool(times) and sum(time is not None for time in times) / len(times) >= LEAST_RECOVERED_SHARE


def pareto_front(gains: Values, costs: Values) -> list[int]:
    """The points that no other matches in both and beats in one, by rising cost.

    >>> pareto_front(np.array([90.0, 95.0, 94.0, 96.0]), np.array([1.0, 2.0, 3.0, 9.0]))
    [0, 1, 3]
    """
    front: list[int] = []
    for index in np.lexsort((-gains, costs)).tolist():
        if not front or gains[index] > gains[front[-1]]:
            front.append(index)
    return front


def mean_curve(runs: Sequence[Curves], task: int) -> Band:
    return mean_series([run.between(task, 0, int(run.steps[-1])) for run in runs])


def mean_series(series: Sequence[tuple[Steps, Values]]) -> Band:
    """The mean and sample standard deviation, at the steps at which every run has a value."""
    steps, counts = np.unique(np.concatenate([own for own, _ in series]), return_counts=True)
    steps = steps[counts == len(series)]
    values = np.stack([scores[np.isin(own, steps)] for own, scores in series])
    return steps, values.mean(0), values.std(0, ddof=1) if len(series) > 1 else np.zeros(len(steps))


def mean_lr(runs: Sequence[Curves]) -> Band:
    """As `mean_curve`, for the LR of each update."""
    return mean_curve([replace(run, scores=run.lr[:, None]) for run in runs if run.lr is not None], 1)
