"""The one array convention: a row per evaluation, a column per task, NaN where nothing was evaluated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stabgap_pl.errors import InputError

Steps = NDArray[np.int64]
Values = NDArray[np.float64]


class MissingRowError(InputError):
    """A curve has no value at the step where a task ends."""


@dataclass(frozen=True)
class Measure:
    """What the curves measure."""

    name: str = "accuracy"
    higher_is_better: bool = True
    percent: bool = True

    @property
    def sign(self) -> int:
        """The factor that makes higher better."""
        return 1 if self.higher_is_better else -1


@dataclass(frozen=True)
class Curves:
    """Every followed task's score over a run. Tasks are numbered from 1, and column k - 1 is task k.

    A run is a series of stretches, also numbered from 1, each of which trains one task. Stretch k trains task k,
    unless the tasks come in another order or return. A stretch without updates ends at the step at which it begins.

    Attributes:
        steps: Updates done before each row; strictly increasing.
        scores: Shape (rows, followed tasks).
        task_ends: The last step of each stretch that has ended. Rows may go on past the last.
        lr: The LR of the update that led to each row, where known.
        task_order: The task of each stretch that has begun; None for 1, 2, 3 and so on.
        start_scores: Shape (stretches, followed tasks): the scores of the weights that each stretch starts from,
            where known. For a stretch without updates, of the weights that it ends with.
        is_estimate: Whether evaluation was adaptive.
    """

    steps: Steps
    scores: Values
    task_ends: tuple[int, ...]
    task_names: tuple[str, ...]
    measure: Measure = Measure()
    lr: Values | None = None
    raw_scores: Values | None = None
    task_order: tuple[int, ...] | None = None
    start_scores: Values | None = None
    is_estimate: bool = False

    @property
    def raw(self) -> Curves | None:
        """The curves of the weights being trained, where `scores` are those of their average."""
        if self.raw_scores is None:
            return None
        return replace(self, scores=self.raw_scores, raw_scores=None, start_scores=None, is_estimate=False)

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(range(1, len(self.task_ends) + 2)) if self.task_order is None else self.task_order

    @property
    def switches(self) -> tuple[int, ...]:
        """The steps after which another task's updates follow."""
        return tuple(end for end in dict.fromkeys(self.task_ends) if end < self.steps[-1])

    @property
    def train_tasks(self) -> Steps:
        """For each row, the task whose update led to it. Step 0 belongs to the last pretrained task, if any."""
        stretches = np.searchsorted(self.task_ends, self.steps)
        stretches[self.steps == 0] = max(self.task_ends.count(0) - 1, 0)
        return np.array(self.order, np.int64).take(stretches, mode="clip")

    def start_of(self, stretch: int) -> int:
        return self.task_ends[stretch - 2] if stretch > 1 else 0

    def end_of(self, stretch: int) -> int:
        return self.task_ends[stretch - 1]

    def first_stretch_of(self, task: int) -> int:
        return self.order.index(task) + 1

    def arrival_of(self, task: int) -> int | None:
        return self.start_of(self.first_stretch_of(task)) if task in self.order else None

    def seen_by(self, stretch: int) -> list[int]:
        """The followed tasks that have arrived by `stretch`."""
        return sorted({task for task in self.order[:stretch] if task <= len(self.task_names)})

    def between(self, task: int, first_step: int, last_step: int) -> tuple[Steps, Values]:
        """The evaluations of `task` from `first_step` to `last_step`, both included."""
        first, stop = self.steps.searchsorted([first_step, last_step + 1])
        values = self.scores[first:stop, task - 1]
        evaluated = ~np.isnan(values)
        return self.steps[first:stop][evaluated], values[evaluated]

    def at(self, task: int, step: int) -> float:
        _, values = self.between(task, step, step)
        if not len(values):
            evaluated = self.steps[~np.isnan(self.scores[:, task - 1])]
            after = int(np.searchsorted(evaluated, step))
            nearest = " and ".join(map(str, evaluated[max(after - 1, 0) : after + 1])) or "none"
            raise MissingRowError(
                f"{self.task_names[task - 1]!r} has no value at step {step}, where a task ends (nearest: {nearest})."
            )
        return float(values[0])

    def start_score(self, task: int, stretch: int) -> float | None:
        if self.start_scores is None or stretch > len(self.start_scores):
            return None
        score = float(self.start_scores[stretch - 1, task - 1])
        return None if math.isnan(score) else score

    def final_scores(self, stretch: int) -> list[float | None]:
        """Each followed task's score when `stretch` ended; None for tasks yet to arrive."""
        end = self.end_of(stretch)
        scores: list[float | None] = [None] * len(self.task_names)
        for task in self.seen_by(stretch):
            without_updates = self.start_score(task, stretch) if end == self.start_of(stretch) else None
            scores[task - 1] = self.at(task, end) if without_updates is None else without_updates
        return scores

    def cut(self, first_step: int, last_step: int) -> Curves:
        """Only the rows from `first_step` to `last_step`, both included."""
        rows = slice(*self.steps.searchsorted([first_step, last_step + 1]))
        lr, raw = (None if column is None else column[rows] for column in (self.lr, self.raw_scores))
        return replace(self, steps=self.steps[rows], scores=self.scores[rows], lr=lr, raw_scores=raw)

    def smoothed(self, weight: float, so_far: Mapping[int, float] | None = None) -> Curves:
        """Each curve's moving average, started at the switch at which its task arrives.

        For curves that were `cut`, `so_far` has the averages at their first row, by task.
        """
        smooth = np.full_like(self.scores, np.nan)
        for task in self.seen_by(len(self.task_ends) + 1):
            rows = (self.steps >= (self.arrival_of(task) or 0)) & ~np.isnan(self.scores[:, task - 1])
            values = self.scores[rows, task - 1]
            if so_far and task in so_far:
                values[0] = so_far[task]
            smooth[rows, task - 1] = moving_average(self.steps[rows], values, weight)
        starts = None
        if self.start_scores is not None:  # a change between two tasks counts as much as any new value
            at = self.steps.searchsorted([0, *self.task_ends][: len(self.start_scores)]).clip(max=len(smooth) - 1)
            starts = smooth[at] + weight * (self.start_scores[: len(at)] - self.scores[at])
        return replace(self, scores=smooth, start_scores=starts)


def default_task_names(count: int) -> tuple[str, ...]:
    return tuple(f"task_{task}" for task in range(1, count + 1))


def moving_average(steps: Steps, values: Values, weight: float) -> Values:
    """S[n] = weight * A[n] + (1 - weight) * S[n - 1], with S[0] = A[0].

    Across a stride of d steps the old value weighs (1 - weight) ** d, so evaluating less often adds no lag.

    >>> moving_average(np.arange(3), np.array([90.0, 80.0, 80.0]), 0.1).tolist()
    [90.0, 89.0, 88.1]
    >>> moving_average(np.array([0, 2]), np.array([90.0, 80.0]), 0.1).tolist()
    [90.0, 88.1]
    """
    strides = np.diff(steps)
    weights = np.where(strides == 1, weight, 1 - (1 - weight) ** strides)  # 1 - (1 - w) does not round to w
    means = values.tolist()
    for row, share in enumerate(weights.tolist()):
        means[row + 1] = means[row] + share * (means[row + 1] - means[row])
    return np.array(means)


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
    return float((peak - values).max(initial=0))


def mean_over_steps(steps: Steps, values: Values, start: int) -> float:
    """The mean after `start`, each evaluation weighing as many steps as have passed since the one before.

    >>> mean_over_steps(np.array([10, 11, 14]), np.array([0.0, 80.0, 40.0]), start=10)
    50.0
    """
    return float(np.average(values, weights=np.diff(steps, prepend=start)))
