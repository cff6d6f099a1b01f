"""The one array convention: a row per evaluation, a column per task, NaN where nothing was evaluated."""

from dataclasses import dataclass, replace
from itertools import accumulate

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

    Attributes:
        steps: Updates done before each row; strictly increasing.
        scores: Shape (rows, followed tasks).
        task_ends: The last step of each training task that has ended. Rows may go on past the last.
        lr: The LR of the update that led to each row, where known.
    """

    steps: Steps
    scores: Values
    task_ends: tuple[int, ...]
    task_names: tuple[str, ...]
    measure: Measure = Measure()
    lr: Values | None = None
    raw_scores: Values | None = None

    @property
    def raw(self) -> "Curves | None":
        """The curves of the weights being trained, where `scores` are those of their average."""
        return None if self.raw_scores is None else replace(self, scores=self.raw_scores, raw_scores=None)

    @property
    def switches(self) -> tuple[int, ...]:
        """The steps after which another task's updates follow."""
        return tuple(end for end in self.task_ends if end < self.steps[-1])

    def start_of(self, task: int) -> int:
        return self.task_ends[task - 2] if task > 1 else 0

    def seen_during(self, train_task: int) -> range:
        """The followed tasks that have arrived by `train_task`."""
        return range(1, min(train_task, len(self.task_names)) + 1)

    def between(self, task: int, first_step: int, last_step: int) -> tuple[Steps, Values]:
        """The evaluations of `task` from `first_step` to `last_step`, both included."""
        first, stop = np.searchsorted(self.steps, [first_step, last_step + 1])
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

    def until_task(self, train_task: int) -> "Curves":
        """These curves with only the first `train_task` tasks counted as ended."""
        return replace(self, task_ends=self.task_ends[:train_task])

    def smoothed(self, weight: float) -> "Curves":
        """Each curve's moving average, started at the switch at which its task arrives."""
        scores = np.full_like(self.scores, np.nan)
        for task in self.seen_during(len(self.task_ends) + 1):
            rows = (self.steps >= self.start_of(task)) & ~np.isnan(self.scores[:, task - 1])
            scores[rows, task - 1] = moving_average(self.scores[rows, task - 1], weight)
        return replace(self, scores=scores)


def default_task_names(count: int) -> tuple[str, ...]:
    return tuple(f"task_{task}" for task in range(1, count + 1))


def moving_average(values: Values, weight: float) -> Values:
    """S[n] = weight * A[n] + (1 - weight) * S[n - 1], with S[0] = A[0].

    >>> moving_average(np.array([90.0, 80.0, 80.0]), 0.1).tolist()
    [90.0, 89.0, 88.1]
    """
    return np.fromiter(accumulate(values.tolist(), lambda mean, new: mean + weight * (new - mean)), float, len(values))


def mean_over_steps(steps: Steps, values: Values, start: int) -> float:
    """The mean after `start`, each evaluation weighing as many steps as have passed since the one before.

    >>> mean_over_steps(np.array([10, 11, 14]), np.array([0.0, 80.0, 40.0]), start=10)
    50.0
    """
    return float(np.average(values, weights=np.diff(steps, prepend=start)))
