"""Adaptive evaluation: which rows are estimated and which are scored in full, and what is kept from row to row."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from stabgap_pl.core import forecast
from stabgap_pl.core.eval_sets import Positions
from stabgap_pl.core.evaluator import ModelEvaluator
from stabgap_pl.core.forecast import Floats, Integers
from stabgap_pl.core.observers import Predicted, joined
from stabgap_pl.core.predictor import ANY_ROUNDING, FollowedTask
from stabgap_pl.core.record import Record
from stabgap_pl.core.scoring import NOT_FINITE, Scores, Scoring
from stabgap_pl.metrics.gaps import EQUAL_WITHIN, RECOVERY_PERCENTS, recovery_level
from stabgap_pl.metrics.stability import LEARNED_LEVEL
from stabgap_pl.seeding import Purpose, generator
from stabgap_pl.storage.files import ESTIMATE, SHARE
from stabgap_pl.storage.packing import pack, unpack
from stabgap_pl.storage.schemas import KeptState

_ROWS_BETWEEN_CHECKS = 50
_FEWEST_PROBES, _MOST_PROBES, _SAMPLES_PER_PROBE = 24, 100, 40
_CLOSE = 0.003  # as a share of the samples


@dataclass(frozen=True)
class Levels:
    """The scores of a task that would decide a metric of this stretch, and so must not be estimates.

    Attributes:
        lowest: The lowest score since the switch; minus infinity for a task that has no gap.
        ahead: The levels that it has not reached since.
    """

    stretch: int
    reference: float = math.nan
    lowest: float = -math.inf
    ahead: tuple[float, ...] = ()

    @classmethod
    def of(cls, record: Record, task: int) -> Levels:
        """From the rows of the stretch so far."""
        stretch, (at_switch, *later) = len(record.task_order), record.scores_in_stretch(task)
        if task in record.task_order[:-1]:
            start = at_switch if math.isnan(start := record.start_scores()[task - 1]) else start
            levels = cls(stretch, max(start, at_switch), math.inf).after(start)
        else:
            is_learning = task == record.task and record.measures[""].percent
            levels = cls(stretch, ahead=(LEARNED_LEVEL * (1 - EQUAL_WITHIN),) * is_learning)
        return reduce(Levels.after, (score for score in later if not math.isnan(score)), levels)

    def after(self, score: float) -> Levels:
        is_lowest = score < self.lowest
        ahead = [recovery_level(self.reference, percent) for percent in RECOVERY_PERCENTS] if is_lowest else self.ahead
        return replace(self, lowest=min(score, self.lowest), ahead=tuple(level for level in ahead if level > score))

    def are_met_by(self, score: float, within: float = 0) -> bool:
        return max(score - within, 0) < self.lowest or any(score + within >= level for level in self.ahead)


@dataclass(frozen=True)
class Kept:
    """A task's samples that count, in a shuffled order, with their logits as last scored or forecast."""

    positions: Positions
    targets: Integers
    logits: Floats
    are_probabilities: bool
    levels: Levels

    def probes(self, row: int) -> Integers:
        """Other ones for each row of the record."""
        count = len(self.targets)
        size = min(count, max(_FEWEST_PROBES, min(count // _SAMPLES_PER_PROBE, _MOST_PROBES)))
        return (row * size + np.arange(size)) % count

    def state_dict(self) -> KeptState:
        return {
            "positions": pack(self.positions),
            "targets": pack(self.targets),
            "logits": pack(self.logits, "<f4"),
            "are_probabilities": self.are_probabilities,
            "stretch": self.levels.stretch,
            "levels": pack([self.levels.reference, self.levels.lowest, *self.levels.ahead]),
        }

    @classmethod
    def load(cls, state: KeptState) -> Kept:
        positions, targets = (unpack(text).astype(np.int64) for text in (state["positions"], state["targets"]))
        logits = unpack(state["logits"], "<f4").astype(np.float32).reshape(-1, len(targets))
        reference, lowest, *ahead = unpack(state["levels"]).tolist()
        levels = Levels(state["stretch"], reference, lowest, tuple(ahead))
        return cls(positions, targets, logits, state["are_probabilities"], levels)


@dataclass(frozen=True)
class Row:
    """The scores for a row of the record, and what to keep once it has been added."""

    scores: Scores
    kept: dict[int, Kept]
    dependent_tasks: Sequence[str] = ()


def next_row(
    evaluator: ModelEvaluator, record: Record, kept: dict[int, Kept], tasks: Sequence[int], in_full: bool
) -> Row:
    """It changes nothing, so that a checkpoint can ask for the row ahead of time."""
    in_full |= len(record) % _ROWS_BETWEEN_CHECKS == 0
    with evaluator.scoring(evaluator.observers, record.step, record.seen) as scoring:
        cells = {n: _Cell(scoring, record, n, task, kept.get(n)) for n, task in evaluator.followed(tasks).items()}
        # Side by side, so that the device is waited for once in each round, whatever the number of tasks.
        running = [(cell, cell.score(in_full)) for cell in cells.values()]
        while running:
            running = [(cell, steps) for cell, steps in running if cell.advance(steps)]
    scores: Scores = {"": {}, SHARE: {}, ESTIMATE: {}}
    for number, cell in cells.items():
        scores[""][number], scores[SHARE][number], scores[ESTIMATE][number] = cell.value, cell.share, cell.estimate
    return Row(
        scores | evaluator.raw_scores(tasks, record.step, record.seen),
        {number: cell.kept for number, cell in cells.items() if cell.kept is not None},
        [cell.task.name for cell in cells.values() if cell.depends_on_batch],
    )


def changed_tasks(evaluator: ModelEvaluator, record: Record, kept: dict[int, Kept]) -> list[int]:
    """Those estimated in the last row whose probes get other logits by now: the model is no longer that row's."""
    changed = []
    with evaluator.scoring(evaluator.observers, record.step, record.seen) as scoring:
        for number, task in evaluator.followed([one for one in record.estimated_tasks() if one in kept]).items():
            own, probes = kept[number], kept[number].probes(len(record) - 1)
            with scoring.explaining(number, task):
                batch = scoring.readout.later(joined(list(scoring.predictor.select(task, own.positions[probes]))))()
            now, then = forecast.comparable(_as_floats(batch), own.are_probabilities), own.logits[:, probes]
            if now.shape != then.shape or not np.allclose(now, then, 0, ANY_ROUNDING * np.abs(then).max()):
                changed.append(number)
    return changed


class _Cell:
    """One task in one row. Its generators pause wherever they have to wait for the device."""

    def __init__(self, scoring: Scoring, record: Record, number: int, task: FollowedTask, kept: Kept | None) -> None:
        self._scoring, self._record, self._number = scoring, record, number
        self.task, self.kept = task, kept
        self.value, self.share, self.estimate, self.depends_on_batch = math.nan, 0.0, math.nan, False
        self._scale = 100 if record.measures[""].percent else 1
        self._follows_switch = kept is None or kept.levels.stretch != len(record.task_order)

    @cached_property
    def _levels(self) -> Levels:
        return Levels.of(self._record, self._number) if self._follows_switch or not self.kept else self.kept.levels

    def advance(self, steps: Generator[None]) -> bool:
        with self._scoring.explaining(self._number, self.task):
            return next(steps, True) is None

    def score(self, in_full: bool) -> Generator[None]:
        self.depends_on_batch = not self._scoring.predictor.is_independent(self.task)
        kept = None if self.depends_on_batch else self.kept
        if kept is not None and not (in_full or self._follows_switch):
            found = yield from self._estimated(kept, self._score_some)
            if found is not None and found.scored == len(kept.targets):  # as happens with a small set
                self.share, self.estimate = 1, self.value
                self.kept = replace(kept, logits=found.logits, levels=self._levels.after(self.value))
                return
            if found is not None and not self._levels.are_met_by(self.value):
                self.kept = replace(kept, logits=found.logits) if _are_usable(found.logits) else None
                return
            kept = None
        self.estimate = self.value
        whole = yield from self._read(self._scoring.predictor.predictions(self.task))
        if kept is not None:  # what the estimate would have been, at no cost
            yield from self._estimated(kept, partial(_look_up, whole))
            self.estimate = self.value
        self.value, *_ = self._scoring.values(self.task, self._scoring.notes(self.task, [whole]))
        self.share += 1
        self.kept = None if self.value == NOT_FINITE or self.depends_on_batch else self._keep(whole)

    def _estimated(
        self, kept: Kept, predict: Callable[[Positions], Generator[None, None, Floats]]
    ) -> Generator[None, None, forecast.Estimate | None]:
        """None if the model's output has changed its shape or is not finite."""
        count = len(kept.targets)
        rule = forecast.estimate(
            kept.logits,
            kept.targets,
            kept.probes(len(self._record)),
            lambda correct: self._levels.are_met_by(self._scale * correct / count, self._scale * _CLOSE),
        )
        rows = next(rule)
        while True:
            logits = forecast.comparable((yield from predict(kept.positions[rows])), kept.are_probabilities)
            if len(logits) != len(kept.logits) or not _are_usable(logits):
                return None
            try:
                rows = rule.send(logits)
            except StopIteration as end:
                self.value = self._scale * end.value.correct / count
                return end.value  # type: ignore[no-any-return]

    def _score_some(self, positions: Positions) -> Generator[None, None, Floats]:
        self.share += len(positions) / self.task.batches.samples
        batch = yield from self._read(self._scoring.predictor.select(self.task, positions))
        return _as_floats(batch)

    def _read(self, batches: Iterable[Predicted]) -> Generator[None, None, Predicted]:
        read = self._scoring.readout.later(joined(list(batches))._replace(loss=None))
        yield
        return read()

    def _keep(self, whole: Predicted) -> Kept | None:
        predictions, targets = _as_floats(whole), whole.targets.long().numpy()
        order = whole.positions.argsort()[generator(0, Purpose.PROBE_ORDER).permutation(len(targets))]
        order = order[targets[order] != self._scoring.ignore_index]
        are_probabilities = bool(((predictions >= 0) & (predictions <= 1) | (predictions == -np.inf)).all())
        logits = forecast.comparable(predictions[order], are_probabilities)
        if not _are_usable(logits):
            return None
        return Kept(whole.positions[order], targets[order], logits, are_probabilities, self._levels.after(self.value))


def _as_floats(batch: Predicted) -> Floats:
    return batch.predictions.detach().float().numpy()  # type: ignore[no-any-return]


def _are_usable(logits: Floats) -> bool:
    return float(np.abs(logits).max()) < forecast.LARGEST_LOGIT


def _look_up(whole: Predicted, positions: Positions) -> Generator[None, None, Any]:
    yield from ()
    order = whole.positions.argsort()
    return _as_floats(whole)[order[whole.positions[order].searchsorted(positions)]]
