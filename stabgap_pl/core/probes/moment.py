"""What a probe is given: where the run stands, and the model's answers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stabgap_pl.core.evaluator import ModelEvaluator
from stabgap_pl.core.observers import Predicted, are_logits, as_logits, at_least_float32, joined, weight_of_own_loss
from stabgap_pl.core.probes.base import check_file_name
from stabgap_pl.core.scoring import NOT_FINITE
from stabgap_pl.errors import InputError
from stabgap_pl.storage.files import RAW
from stabgap_pl.storage.probes import PROBE_COLUMNS, Cell, Row

LossFn = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Position:
    """Where a run stands. `order` has the task of each stretch that has begun, and `followed` counts the sets."""

    step: int
    steps_in_task: int
    order: tuple[int, ...]
    followed: int
    lr: float

    @property
    def tasks(self) -> list[int]:
        return sorted({task for task in self.order if task <= self.followed})

    @property
    def old_tasks(self) -> list[int]:
        return [task for task in self.tasks if task != self.order[-1]]


class Moment:
    """The run as a probe finds it. Tasks are numbered from 1.

    Attributes:
        model: The model being trained, in evaluation mode. Its weights are never the averaged ones.
        step: The run's updates so far.
        steps_in_task: Those since the switch; 0 before the task's first update.
        task: The task in training.
        tasks: Those that have arrived and have an evaluation set.
        old_tasks: The same without `task`.
        lr: That of the last update. It is None before a task's first update, and if the loop gave none.
        memory: The probe's own, for the whole run. It may hold tensors, numbers, text, and lists and dicts of them.
    """

    def __init__(self, position: Position, evaluator: ModelEvaluator, memory: dict[str, Any]) -> None:
        self.model: nn.Module = evaluator.model
        self.step, self.steps_in_task, self.task = position.step, position.steps_in_task, position.order[-1]
        self.tasks, self.old_tasks = position.tasks, position.old_tasks
        self.lr = position.lr if position.steps_in_task and math.isfinite(position.lr) else None
        self.memory = memory
        self.rows: list[tuple[str, Row]] = []
        self._evaluator = evaluator
        self._leading: Row = dict(zip(PROBE_COLUMNS, (self.step, len(position.order), self.task), strict=True))

    def record(self, table: str = "", /, **values: Any) -> None:
        """Add a row of numbers or text to `probes/NAME.csv`, or to `probes/NAME.TABLE.csv` if a table is named."""
        if table:
            check_file_name("A table's name", table)
        if taken := values.keys() & self._leading.keys():
            raise InputError(f"every row has the column {min(taken)} already")
        self.rows.append((table, self._leading | {key: _as_cell(key, value) for key, value in values.items()}))

    def score(self, task: int) -> float:
        """The task's main metric; NaN if the predictions are not finite."""
        observers = {RAW: self._evaluator.observers[""]}
        score = self._evaluator.channels(observers, [task], self.step, self.tasks, together=False)[RAW][task]
        return math.nan if score == NOT_FINITE else score

    def predictions(self, task: int) -> Predicted:
        """The task's `predictions` and `targets` as they are scored, and each sample's index as its `positions`.

        They are on the CPU, and without the samples whose target is ignored.
        """
        with self._evaluator.scoring({RAW: self._evaluator.observers[""]}, self.step, self.tasks) as scoring:
            batches = scoring.predictor.predictions(self._evaluator.followed([task])[task])
            return joined([self.counted(task, batch) for batch in batches])

    def forward(self, task: int) -> Iterator[Predicted]:
        """One plain forward pass for each of the task's batches, in full precision and with no class masked."""
        return self._evaluator.plain_predictions(task, self.step)

    def loss(self, task: int, loss_fn: LossFn | None = None) -> Tensor:
        """The task's mean loss, with its graph: `loss_fn(predictions, targets)`, the model's own, or cross-entropy."""
        with torch.enable_grad():
            losses, counts = zip(*(self._loss_of(batch, loss_fn) for batch in self.forward(task)), strict=True)
            loss = torch.stack([one * count for one, count in zip(losses, counts, strict=True) if count]).sum()
            if not loss.requires_grad:
                raise InputError("the loss has no gradient. predict_fn must not detach, and a weight must be trained")
            return loss / sum(counts)

    def counted(self, task: int, batch: Predicted, *others: Tensor) -> Predicted:
        """A classifier's batch as `predictions` gives it. One of `others` takes the place of its predictions."""
        answers, targets = batch.predictions, batch.targets
        are_labels = isinstance(answers, Tensor) and answers.ndim == 1 and not answers.is_floating_point()
        if not (are_labels or are_logits(answers, targets)) or not len(answers) == len(targets) == len(batch.positions):
            raise InputError("it needs one row of logits and one integer target for each sample. Pass a predict_fn")
        counts = targets.cpu() != self._evaluator.ignore_index
        indices = self._evaluator.indices_of(task, batch.positions)[counts.numpy()]
        return Predicted(indices, at_least_float32((*others, answers)[0]).cpu()[counts], targets.cpu().long()[counts])

    def _loss_of(self, batch: Predicted, loss_fn: LossFn | None) -> tuple[Tensor, int]:
        """The mean, and how much it weighs."""
        if loss_fn is not None:
            return loss_fn(batch.predictions, batch.targets).mean(), len(batch.positions)
        if batch.loss is not None:
            return batch.loss.mean(), int(weight_of_own_loss(batch, self._evaluator.ignore_index))
        if not (are_logits(batch.predictions, batch.targets) and batch.predictions.is_floating_point()):
            raise InputError("cross-entropy does not fit the predictions. Give the probe loss=fn(predictions, targets)")
        logits, targets, ignored = as_logits(batch.predictions), batch.targets.long(), self._evaluator.ignore_index
        return functional.cross_entropy(logits, targets, ignore_index=ignored), int((targets != ignored).sum())


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weights for name, weights in model.named_parameters() if weights.requires_grad}


def gradient(output: Tensor, weights: list[nn.Parameter], *, keep_graph: bool = False, twice: bool = False) -> Tensor:
    """As one vector, with zeros for the weights that have no part in `output`. `twice` lets it be differentiated."""
    with torch.enable_grad():
        parts = torch.autograd.grad(
            output, weights, retain_graph=keep_graph or twice, create_graph=twice, materialize_grads=True
        )
        return torch.cat([at_least_float32(part.to_dense()).flatten() for part in parts])


def _as_cell(column: str, value: Any) -> Cell:
    plain = value.item() if getattr(value, "ndim", None) is not None and math.prod(value.shape) == 1 else value
    if not isinstance(plain, int | float | str | None):
        raise InputError(f"{column} must be one number or text, got a {type(value).__name__}")
    return int(plain) if isinstance(plain, bool) else None if isinstance(plain, float) and plain * 0 != 0 else plain
