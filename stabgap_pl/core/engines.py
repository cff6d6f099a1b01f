"""Predictions for a task's samples, from the model's own forward pass."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch import nn

from stabgap_pl.core.eval_batches import EvalBatches, split
from stabgap_pl.core.eval_sets import Positions
from stabgap_pl.core.host import Host
from stabgap_pl.core.observers import Predicted
from stabgap_pl.core.options import PredictFn
from stabgap_pl.errors import InputError


class Engine(Protocol):
    """Serves one evaluation, during which the weights stand still."""

    def predictions(self, batches: EvalBatches, step: int, part: slice) -> Iterator[Predicted]:
        """For that `part` of the batches that are scored at `step`."""

    def select(self, batches: EvalBatches, positions: Positions) -> Iterator[Predicted]:
        """For any of those samples, in the order given."""


class PlainEngine:
    def __init__(self, model: nn.Module, host: Host, predict_fn: PredictFn | None) -> None:
        self._model, self._host, self._predict_fn = model, host, predict_fn

    def predictions(self, batches: EvalBatches, step: int, part: slice) -> Iterator[Predicted]:
        for positions, batch in batches.for_step(self._host, step, part):
            yield self._predicted(positions, batch, batches.task_index)

    def select(self, batches: EvalBatches, positions: Positions) -> Iterator[Predicted]:
        for chunk in (positions[rows] for rows in split(len(positions), batches.largest_batch)):
            if len(chunk) > 1 or batches.largest_batch == 1:
                yield self._predicted(chunk, batches.select(self._host, chunk), batches.task_index)
            else:  # a model that squeezes its output cannot take a single sample
                _, predictions, targets, _ = next(self.select(batches, chunk.repeat(2)))
                yield Predicted(chunk, predictions[:1], targets[:1])

    def _predicted(self, positions: Positions, batch: Any, task_index: int) -> Predicted:
        with self._host.predicting():
            if self._predict_fn is None:
                return Predicted(positions, *self._host.predict(self._model, batch))
            result: Any = self._predict_fn(self._model, batch, task_index)
        if not isinstance(result, list | tuple) or len(result) != 2:
            raise InputError(f"predict_fn must return (predictions, targets), got a {type(result).__name__}.")
        return Predicted(positions, *result)
