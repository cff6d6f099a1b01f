"""From a task's predictions to its scores. What the observers need of all tasks reaches the host in one transfer."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stabgap_pl.core import trials
from stabgap_pl.core.eval_batches import Budget
from stabgap_pl.core.observers import LabelError, Observer, Predicted
from stabgap_pl.core.predictor import FollowedTask, Predictor
from stabgap_pl.core.readout import Readout
from stabgap_pl.core.sharing import Team
from stabgap_pl.core.task_masks import check_within_task
from stabgap_pl.errors import InputError

Scores = dict[str, dict[int, float]]  # by channel and task

NOT_FINITE = math.inf  # the score of predictions that are not finite; NaN is a metric that is undefined
_WAITING_BYTES = 64 * 2**20  # beyond this, notes are read as they come
_COMPARED_SAMPLES = 4


class Note(NamedTuple):
    """What is needed of one batch: its highest prediction, its targets if they must be checked, and the extracts."""

    samples: int
    peak: Tensor | None
    targets: Tensor | None
    extracts: list[tuple[Any, ...]]

    @property
    def bytes_per_sample(self) -> float:
        """Infinite if it holds other objects than tensors and numbers, or tensors such as images or tokens' logits."""
        values = [self.targets, *(value for extract in self.extracts for value in extract)]
        if all(one is None or isinstance(one, int) or (type(one) is Tensor and one.ndim <= 2) for one in values):
            return sum(one.nbytes for one in values if isinstance(one, Tensor)) / self.samples
        return math.inf


@dataclass
class Scoring:
    """One evaluation, in which the weights stand still."""

    predictor: Predictor
    observers: dict[str, Observer]
    readout: Readout
    arrived: Collection[int]
    ignore_index: int

    def alone(self, tasks: dict[int, FollowedTask]) -> Scores:
        budget, values, waiting = Budget(_WAITING_BYTES), {}, {}
        for number, task in tasks.items():
            with self.explaining(number, task):
                notes = self.notes(task, self.predictor.predictions(task))
                first = next(notes)
                if budget.take(first.bytes_per_sample * task.batches.samples):
                    waiting[number] = self.readout.later([first, *notes])
                else:
                    values[number] = self.values(task, chain([first], notes))
        return self._scores(tasks, values, {number: read() for number, read in waiting.items()})

    def shared(self, tasks: dict[int, FollowedTask], team: Team) -> tuple[Scores, bool]:
        """Also whether any task could be shared out. Each process scores the whole of one that cannot."""
        budget, waiting = Budget(_WAITING_BYTES), dict[int, Callable[[], Any]]()
        for number, task in tasks.items():
            with self.explaining(number, task):
                if (signs := self._signs(task, budget)) is not None:
                    part = self.predictor.predictions(task, team.part_of(number, team.rank))
                    waiting[number] = self.readout.later(((signs, task.batches.outline), list(self.notes(task, part))))
        everyones, joined = team.gathered({number: read() for number, read in waiting.items()}), {}
        for number in set(tasks).intersection(*everyones):
            compared, parts = zip(*(own[number] for own in everyones), strict=True)
            found = {(*sign.tolist(), outline) for own, outline in compared for sign in own}
            if len(found) == 1 and found.pop()[0] > 0:
                joined[number] = team.in_order(number, parts)
        scores = self._scores({number: tasks[number] for number in joined}, {}, joined)
        rest = self.alone({number: task for number, task in tasks.items() if number not in joined})
        return {channel: own | rest[channel] for channel, own in scores.items()}, bool(joined)

    def notes(self, task: FollowedTask, batches: Iterable[Predicted]) -> Iterator[Note]:
        for batch in batches:
            predictions = batch.predictions
            has_peak = isinstance(predictions, Tensor) and predictions.is_floating_point() and predictions.numel()
            extracts = [observer.extract(batch) for observer in self.observers.values()]
            targets = batch.targets if task.classes else None
            yield Note(len(batch.positions), predictions.max() if has_peak else None, targets, extracts)

    def values(self, task: FollowedTask, notes: Iterable[Note]) -> list[float]:
        """Each observer's."""
        observers, are_finite = self.observers.values(), True
        for observer in observers:
            observer.reset()
        for note in notes:
            if note.targets is not None:
                check_within_task(note.targets, task.classes, self.ignore_index)
            # The argmax of NaNs would pass for a poor but steady model. Minus infinity may be a mask.
            are_finite &= note.peak is None or note.peak.item() < math.inf
            for observer, extract in zip(observers, note.extracts, strict=True):
                observer.update(*extract)
        if not are_finite:
            return [NOT_FINITE] * len(observers)
        return [value if math.isfinite(value := observer.compute()) else math.nan for observer in observers]

    @contextmanager
    def explaining(self, number: int, task: FollowedTask) -> Iterator[None]:
        """Says which task an error belongs to, and what may help."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            if number not in self.arrived:
                raise InputError(
                    f"{task.name!r} cannot be scored before its task arrives. If the model grows with each task, pass "
                    f"seen_only=True. The cause: {cause[:300].rstrip('.')}."
                ) from error
            if isinstance(error, LabelError):
                raise InputError(f"{task.name!r} cannot be scored: {cause}.") from error
            raise

    def _scores(self, tasks: dict[int, FollowedTask], values: dict[int, list[float]], notes: dict[int, Any]) -> Scores:
        for number, own in notes.items():
            with self.explaining(number, tasks[number]):
                values[number] = self.values(tasks[number], own)
        return {channel: {task: values[task][at] for task in tasks} for at, channel in enumerate(self.observers)}

    def _signs(self, task: FollowedTask, budget: Budget) -> list[Tensor] | None:
        """Two passes over a few samples. If all agree, the processes hold the same data and the same steady model.

        None if the task's notes are too large to send, or the model cannot take so small a batch.
        """
        positions = trials.spread_samples(task.batches, _COMPARED_SAMPLES)
        try:
            passes = [next(self.predictor.select(task, positions)) for _ in range(2)]
            signs = [_sign(one.predictions) for one in passes]
        except Exception:
            return None
        size = next(self.notes(task, passes)).bytes_per_sample * task.batches.samples
        return signs if not self.predictor.model_has_state and budget.take(size) else None


def _sign(predictions: Tensor) -> Tensor:
    values = predictions.float().clamp(min=-trials.MASKED)
    return torch.stack([trials.fractions_in(values), values.mean(), values.square().mean()])
