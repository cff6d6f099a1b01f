"""Scoring a run's latest update: at once if it is due, or later, when a task turns out to have ended on it."""

import math
from collections.abc import Callable, Iterable

from torch import nn

from stabgap_pl.core import adaptive
from stabgap_pl.core.evaluator import Evaluator, ModelEvaluator
from stabgap_pl.core.host import Host
from stabgap_pl.core.options import Options
from stabgap_pl.core.run import Run
from stabgap_pl.core.scoring import Scores
from stabgap_pl.core.snapshot import Snapshot
from stabgap_pl.storage.schemas import KeptState, MonitorState, StoredScores

LaterLoss = Callable[[], float]


class LastUpdate:
    """By the time that a task's end is known, the model may have been changed. So its weights or scores are kept.

    Attributes:
        may_be_last: Whether a task may end on it.
    """

    def __init__(self, run: Run, options: Options, warn_once: Callable[[str, str], None]) -> None:
        self._run, self._record, self._options, self._warn_once = run, run.record, options, warn_once
        self.may_be_last = False
        self._unread_loss: LaterLoss | None = None
        self._suspect_step: int | None = None  # the last whose loss was not finite
        self._left: Snapshot | Scores | None = None
        self._kept: dict[int, adaptive.Kept] = {}
        self._held_row: Scores | None = None  # an adaptive row that a checkpoint has made ahead of time

    def follow(self, evaluator: Evaluator, model: nn.Module, host: Host) -> None:
        self._evaluator, self._model, self._host = evaluator, model, host

    @property
    def lacks_row(self) -> bool:
        return len(self._record) > 0 and not (self._record.has_row_for_step or self._run.has_diverged)

    @property
    def is_due(self) -> bool:
        record, options = self._record, self._options
        is_dense = len(record.task_order) > 1 and record.step - record.task_start <= options.dense_steps
        return is_dense or record.step % options.every_n_steps == 0

    @property
    def may_end_a_task(self) -> bool:
        return self.may_be_last or not self._host.knows_task_ends

    @property
    def held_row(self) -> Scores | None:
        """The row that it is owed, if a checkpoint was saved between the halves of its step."""
        held = self._held_row or self._left
        return held if isinstance(held, dict) and self.lacks_row and self.is_due else None

    def due_tasks(self, arrived: Iterable[int]) -> list[int]:
        followed = range(1, len(self._evaluator.sizes) + 1)
        return sorted({*arrived} & {*followed}) if self._options.seen_only else list(followed)

    def replace(self, loss: LaterLoss | None, may_be_last: bool) -> None:
        """Another update has been made."""
        self._unread_loss, self._left, self.may_be_last = loss, None, may_be_last

    def read_loss(self) -> None:
        record = self._record
        if self._unread_loss is not None:
            record.loss, self._unread_loss = self._unread_loss(), None
            self._suspect_step = None if math.isfinite(record.loss) else record.step

    def has_ruined_the_weights(self) -> bool:
        self.read_loss()
        return self._suspect_step == self._record.step and not self._evaluator.weights_are_finite()

    def keep_weights(self) -> None:
        if self._left is None and self._lacks_exact_row:
            self._left, self.may_be_last = self._evaluator.keep_weights(), True

    def keep_scores(self, scores: Scores | None) -> None:
        self._left = scores

    def row_added(self) -> None:
        self._held_row, self._left = None, self._left if self._record.estimated_tasks() else None

    def scores_for_row(self) -> Scores:
        if not self._options.adaptive:
            return self.exact_scores(together=True)
        row = self._adaptive_row()
        self._kept = row.kept
        if row.dependent_tasks:
            found = f"The answers for {row.dependent_tasks[0]!r} depend on the batch, on chance or on earlier passes"
            self._warn_once(f"{found}, so adaptive evaluation has to score all its samples.", "dependent")
        return row.scores

    def exact_scores(self, together: bool = False) -> Scores:
        """Of the weights as the update left them."""
        if isinstance(self._left, dict):
            return self._left
        asked = self._tasks_of_row(), self._record.step, self._record.seen
        if self._left is None:
            return self._without_changed_tasks(self._evaluator.scores(*asked, together))
        self._evaluator.follow(self._left.model, self._host)
        with self._left.applied():
            self._left = self._without_changed_tasks(self._evaluator.scores(*asked))
        self._evaluator.follow(self._model, self._host)
        return self._left

    def ahead_of_time(self) -> tuple[Scores | None, Scores | None, list[tuple[int, KeptState]]]:
        """For a checkpoint: its exact scores and its adaptive row, if they may be needed, and what that row leaves."""
        is_adaptive = self._options.adaptive
        row = self._adaptive_row() if is_adaptive and self.lacks_row and self.is_due else None
        is_needed = self.may_end_a_task or (self.is_due and not is_adaptive)
        exact = self.exact_scores() if self._lacks_exact_row and is_needed else None
        self.read_loss()
        kept = [(task, own.state_dict()) for task, own in (row.kept if row else self._kept).items()]
        return exact, row.scores if row else None, kept

    def restore(self, state: MonitorState) -> None:
        self._left, self._held_row = _loaded(state["held_scores"]), _loaded(state["held_row"])
        self._kept = {task: adaptive.Kept.load(kept) for task, kept in state["kept"]}
        self.may_be_last = self._left is not None

    @property
    def _lacks_exact_row(self) -> bool:
        record = self._record
        return self.lacks_row or bool(len(record) and not self._run.has_diverged and record.estimated_tasks())

    def _tasks_of_row(self) -> list[int]:
        return [task for task in self.due_tasks(self._record.seen) if task <= len(self._record.task_names)]

    def _adaptive_row(self) -> adaptive.Row:
        if self._held_row is not None:
            return adaptive.Row(self._held_row, self._kept)
        assert isinstance(self._evaluator, ModelEvaluator)
        is_last = self.may_be_last and self._host.knows_task_ends
        return adaptive.next_row(self._evaluator, self._record, self._kept, self._tasks_of_row(), in_full=is_last)

    def _without_changed_tasks(self, scores: Scores) -> Scores:
        """An estimate is not replaced if the model turns out to have been changed since."""
        record = self._record
        if record.has_row_for_step and isinstance(self._evaluator, ModelEvaluator):
            for task in adaptive.changed_tasks(self._evaluator, record, self._kept):
                del scores[""][task]
                found = f"The predictions were changed after step {record.step} in a way that cannot be undone"
                self._warn_once(f"{found}, so its scores stay estimates. Call end_task() before such a change.", "lost")
        return scores


def stored(scores: Scores | None) -> StoredScores | None:
    return {channel: list(own.items()) for channel, own in scores.items()} if scores else None


def _loaded(scores: StoredScores | None) -> Scores | None:
    return {channel: dict(own) for channel, own in scores.items()} if scores else None
