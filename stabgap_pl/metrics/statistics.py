"""Statistics across seeds. Metrics are computed per run first: averaging curves would hide the depth."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from stabgap_pl.metrics.curves import Curves, Steps, Values
from stabgap_pl.seeding import Purpose, generator

LEAST_RECOVERED_SHARE = 0.85
_RESAMPLES = 10_000


def enough_recovered(times: Sequence[float | None]) -> bool:
    """Below 85%, the mean of the runs that did recover would flatter the setting."""
    return bool(times) and sum(time is not None for time in times) / len(times) >= LEAST_RECOVERED_SHARE


def bootstrap_difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float, float]:
    """mean(first) - mean(second), and its 95% percentile interval from resampling each side's runs."""
    draw = generator(0, Purpose.BOOTSTRAP)
    means = [draw.choice(np.array(side), (_RESAMPLES, len(side))).mean(1) for side in (first, second)]
    low, high = np.percentile(means[0] - means[1], [2.5, 97.5])
    return fmean(first) - fmean(second), float(low), float(high)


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


def mean_curve(runs: Sequence[Curves], task: int) -> tuple[Steps, Values, Values]:
    """A task's mean and sample standard deviation, at the steps at which every run evaluated it."""
    series = [run.between(task, 0, int(run.steps[-1])) for run in runs]
    steps, counts = np.unique(np.concatenate([own for own, _ in series]), return_counts=True)
    steps = steps[counts == len(runs)]
    values = np.stack([scores[np.isin(own, steps)] for own, scores in series])
    return steps, values.mean(0), values.std(0, ddof=1) if len(runs) > 1 else np.zeros(len(steps))


def mean_lr(runs: Sequence[Curves]) -> tuple[Steps, Values, Values]:
    """As `mean_curve`, for the LR of each update."""
    return mean_curve([replace(run, scores=run.lr[:, None]) for run in runs if run.lr is not None], 1)
