"""From a task's batches to one number."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Measure

PredictFn = Callable[[LightningModule, Any, int], tuple[Any, Any]]

_PREDICT_FN_HINT = "Pass predict_fn=lambda module, batch, task_index: (predictions, targets)"


def describe_measure(
    metric: Metric | None, name: str | None, higher_is_better: bool | None, percent: bool | None
) -> Measure:
    """Fill in, from the metric, whatever the user did not say."""
    if metric is not None and not isinstance(metric, Metric):
        raise InputError(f"metric must be one torchmetrics Metric object, got {type(metric).__name__}.")
    if name is not None and not re.fullmatch(r"\w[\w-]*", name):
        raise InputError(f"name may hold letters, digits, _ and - only, got {name!r}.")
    if higher_is_better is None:
        higher_is_better = True if metric is None else metric.higher_is_better
    if higher_is_better is None:
        raise InputError(f"{type(metric).__name__} does not say which way is better: pass higher_is_better=.")
    if metric is None:
        return Measure(name or "accuracy", higher_is_better, percent is not False)
    snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(metric).__name__).lower()
    return Measure(name or snake_case, higher_is_better, _is_a_share(metric) if percent is None else percent)


class Scorer:
    """Scores batches with the user's metric, or as the share of correct samples."""

    def __init__(self, predict_fn: PredictFn | None, metric: Metric | None, percent: bool) -> None:
        self.calls_module = predict_fn is None
        self._predict = predict_fn or _predict_from_pair
        self._metric = None if metric is None else _local_copy(metric)
        self._scale = 100 if percent else 1

    def predictions(self, trainer: Trainer, batches: Iterable[Any], task_index: int) -> Iterator[tuple[Any, Any]]:
        for batch in batches:
            with trainer.precision_plugin.val_step_context():
                pair = _as_pair(self._predict(trainer.lightning_module, batch, task_index))
            yield pair

    def score(self, pairs: Iterable[tuple[Any, Any]], device: torch.device) -> float:
        """NaN if any prediction is NaN: the argmax of NaNs would pass for a poor but steady model."""
        if self._metric is None:
            return self._accuracy(pairs)
        return self._scale * _metric_value(self._metric.to(device), pairs)

    def _accuracy(self, pairs: Iterable[tuple[Any, Any]]) -> float:
        correct: Any = 0
        any_nan: Any = False
        total = 0
        for predictions, targets in pairs:
            hits, has_nan = _hits(predictions, targets)
            correct, total, any_nan = correct + hits.sum(), total + hits.numel(), any_nan | has_nan
        return math.nan if any_nan else self._scale * int(correct) / total


def _metric_value(metric: Metric, pairs: Iterable[tuple[Any, Any]]) -> float:
    metric.reset()
    for predictions, targets in pairs:
        if isinstance(predictions, Tensor) and predictions.isnan().any():
            return math.nan
        metric.update(*apply_to_collection((predictions, targets), Tensor, _at_least_float32))
    return _one_number(metric)


def _predict_from_pair(module: LightningModule, batch: Any, task_index: int) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise InputError(f"An evaluation batch is a {type(batch).__name__}, not (inputs, targets). {_PREDICT_FN_HINT}.")
    try:
        return module(batch[0]), batch[1]
    except (NotImplementedError, TypeError) as error:
        raise InputError(f"module(batch[0]) failed: {error}. {_PREDICT_FN_HINT}.") from error


def _as_pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, list | tuple) or len(result) != 2:
        raise InputError(f"predict_fn must return (predictions, targets), got a {type(result).__name__}.")
    return result[0], result[1]


def _hits(predictions: Any, targets: Any) -> tuple[Tensor, Tensor | bool]:
    """Which samples are right, and whether a prediction is NaN. Other shapes would broadcast into nonsense."""
    if isinstance(predictions, Tensor) and isinstance(targets, Tensor) and targets.ndim == 1:
        if predictions.shape == targets.shape and not predictions.is_floating_point():
            return predictions == targets, False
        is_logits = predictions.ndim == 2 and len(predictions) == len(targets) and predictions.shape[1] > 1
        if is_logits and not targets.is_floating_point():
            best, classes = predictions.max(1)
            return classes == targets, best.isnan().any()
    raise InputError(
        "Accuracy needs integer targets (N,) with logits (N, classes) or integer labels (N,), but predictions are "
        f"{_describe(predictions)} and targets {_describe(targets)}. {_PREDICT_FN_HINT}, or a torchmetrics metric."
    )


def _describe(value: Any) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _one_number(metric: Metric) -> float:
    value = metric.compute()
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise InputError(f"{type(metric).__name__} gives {_describe(value)}; a curve needs one number (see `average`).")
    return float(value.item())


def _local_copy(metric: Metric) -> Metric:
    """A copy that never syncs, since each process scores all samples."""
    copy = metric.clone()
    for part in copy.modules():
        if isinstance(part, Metric):
            part.distributed_available_fn = _not_distributed
    return copy


def _not_distributed() -> bool:
    return False


def _is_a_share(metric: Metric) -> bool:
    is_classification = any(cls.__module__.startswith("torchmetrics.classification") for cls in type(metric).__mro__)
    # These declare the range 0..1 for their plots, but are not shares.
    is_signed_or_unbounded = any(word in type(metric).__name__ for word in ("Kappa", "Matthews", "Loss"))
    return (
        is_classification
        and (metric.plot_lower_bound, metric.plot_upper_bound) == (0, 1)
        and not is_signed_or_unbounded
    )
