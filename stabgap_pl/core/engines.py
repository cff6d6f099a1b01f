"""Predictions for a task's samples, from the model's own forward pass."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch import nn

from stabgap_pl.core.eval_batches import EvalBatches
from stabgap_pl.core.host import Host
from stabgap_pl.core.observers import Predicted
from stabgap_pl.core.options import PredictFn
from stabgap_pl.errors import InputError


class Engine(Protocol):
    """Serves one evaluation, during which the weights stand still."""

    def predictions(self, batches: EvalBatches, task_index: int, step: int) -> Iterator[Predicted]: ...


class PlainEngine:
    def __init__(self, model: nn.Module, host: Host, predict_fn: PredictFn | None) -> None:
        self._model, self._host, self._predict_fn = model, host, predict_fn

    def predictions(self, batches: EvalBatches, task_index: int, step: int) -> Iterator[Predicted]:
        for positions, batch in batches.for_step(self._host, step):
            with self._host.predicting():
                result = self._predict(batch, task_index)
            yield Predicted(positions, *result)

    def _predict(self, batch: Any, task_index: int) -> tuple[Any, ...]:
        if self._predict_fn is None:
            return self._host.predict(self._model, batch)
        result: Any = self._predict_fn(self._model, batch, task_index)
        if not isinstance(result, list | tuple) or len(result) != 2:
            raise InputError(f"predict_fn must return (predictions, targets), got a {type(result).__name__}.")
        return tuple(result)
