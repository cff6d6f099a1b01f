"""Measures of one task's stability over a whole run.

The worst score and the windowed falls and rises are from De Lange, van de Ven and Tuytelaars, "Continual evaluation
for lifelong learning: Identifying the stability gap", ICLR 2023.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from stabgap_pl.metrics.curves import Curves, Values, largest_fall, mean_over_steps
from stabgap_pl.metrics.gaps import EQUAL_WITHIN

WINDOWS = (10, 100)
LEARNED_LEVEL = 90


@dataclass(frozen=True)
class Extremes:
    """The extremes of a curve on which higher is better. It is read piece by piece, each piece once.

    Attributes:
        falls: For each of `WINDOWS`, the largest fall within that many evaluations. Likewise `rises`.
        worst: The least value since the task's own training first ended.
        tail: The last values read, from which a fall may still start.

    >>> extremes = Extremes().after(np.array([20.0, 90.0]), own=2).after(np.array([30.0, 80.0]), own=0)
    >>> extremes.falls[10], extremes.rises[10], extremes.worst
    (60.0, 70.0, 30.0)
    """

    falls: dict[int, float] = field(default_factory=lambda: dict.fromkeys(WINDOWS, 0.0))
    rises: dict[int, float] = field(default_factory=lambda: dict.fromkeys(WINDOWS, 0.0))
    worst: float = math.inf
    tail: Values = field(default_factory=lambda: np.empty(0))

    def after(self, values: Values, own: int) -> Extremes:
        """With `values` read too, of which the first `own` are from the task's own training."""
        joined = np.concatenate([self.tail, values])
        return Extremes(
            {window: max(fall, largest_fall(joined, window)) for window, fall in self.falls.items()},
            {window: max(rise, largest_fall(-joined, window)) for window, rise in self.rises.items()},
            float(values[own:].min(initial=self.worst)),
            joined[-max(WINDOWS) :],
        )


def wc_acc(current: float, min_acc: float, tasks: int) -> float:
    """A_k / k + (1 - 1 / k) * min_acc, with k tasks trained and A_k the score of the last.

    >>> wc_acc(80, 40, 4)
    50.0
    """
    return current / tasks + (1 - 1 / tasks) * min_acc


def forgetting(scores: list[float]) -> float:
    """The best of a task's scores at the ends of tasks, from its own on, less the last (Chaudhry et al., 2018).

    >>> forgetting([80, 90, 70]), forgetting([80, 85])
    (20, -5)
    """
    return max(scores[:-1]) - scores[-1]


def summed_score(curves: Curves, stretch: int) -> float:
    """The sum, over the steps of a stretch, of the mean score of the tasks seen."""
    start, end = curves.start_of(stretch), curves.end_of(stretch)
    if start == end:
        return 0.0
    means = [mean_over_steps(*curves.between(task, start, end), start) for task in curves.seen_by(stretch)]
    return (end - start) * fmean(means)


def steps_to_reach(curves: Curves, task: int, level: float) -> int | None:
    """Steps from a task's arrival until its score first reaches `level`; None if not within its own training."""
    stretch = curves.first_stretch_of(task)
    start = curves.start_of(stretch)
    steps, values = curves.between(task, start, curves.end_of(stretch))
    reached = steps[values >= level * (1 - EQUAL_WITHIN)]
    return int(reached[0]) - start if len(reached) else None
