"""From the predictions that all metrics share to one number for each."""

import math
import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn import functional

from stabgap_pl.core.eval_sets import Positions
from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Measure

PREDICT_FN_HINT = "Pass predict_fn=lambda model, batch, task_index: (predictions, targets)"


class Predicted(NamedTuple):
    """One batch, of the samples at `positions` in their set. `loss` is the model's own mean, if it gives one."""

    positions: Positions
    predictions: Any
    targets: Any
    loss: Tensor | None = None


def joined(batches: list[Predicted]) -> Predicted:
    """As one batch. Only a batch that stands alone keeps its loss."""
    positions, predictions, targets, (loss, *others) = zip(*batches, strict=True)
    return Predicted(
        np.concatenate(positions),
        torch.cat(predictions).contiguous(),
        torch.cat(targets).contiguous(),
        None if others else loss,
    )


class LabelError(InputError):
    """The targets of a set cannot be scored."""


class Observer(ABC):
    """Reads what it has extracted from one task's batches after a `reset`, and gives its score; NaN if undefined."""

    def __init__(self, measure: Measure, ignore_index: int) -> None:
        self.measure = measure
        self._scale = 100 if measure.percent else 1
        self._ignore_index = ignore_index

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def extract(self, batch: Predicted) -> tuple[Any, ...]:
        """The little that `update` needs of a batch, without waiting for the device."""

    @abstractmethod
    def update(self, *extracted: Any) -> None: ...

    @abstractmethod
    def compute(self) -> float: ...

    def _check_labels(self, labels: Tensor, classes: int) -> None:
        if (beyond := (labels != self._ignore_index) & ((labels < 0) | (labels >= classes))).any():
            raise LabelError(
                f"it has the label {int(labels[beyond][0])}, but there are only {classes} logits, for the labels from "
                "0. Grow the head before the task begins, map the labels in predict_fn, or pass ignore_index="
            )

    def _mean(self, total: float, count: float) -> float:
        if not count:
            raise LabelError(f"all its targets are {self._ignore_index}, the ignore_index")
        return self._scale * total / count


class Accuracy(Observer):
    """The share of correct samples."""

    def reset(self) -> None:
        self._by_classes: dict[int | None, list[tuple[Tensor, Tensor]]] = {}

    def extract(self, batch: Predicted) -> tuple[Any, ...]:
        answers, targets = batch.predictions, batch.targets
        if are_logits(answers, targets):
            return answers.shape[1], answers.max(1).indices, targets
        if _are_labels(answers) and isinstance(targets, Tensor) and answers.shape == targets.shape:
            return None, answers, targets
        # Other shapes would broadcast into nonsense.
        raise unfit("Accuracy needs integer targets (N,) with logits (N, classes) or integer labels (N,)", batch)

    def update(self, *extracted: Any) -> None:
        classes, answers, targets = extracted
        self._by_classes.setdefault(classes, []).append((answers, targets))

    def compute(self) -> float:
        correct = counted = 0
        for classes, pairs in self._by_classes.items():
            answers, targets = (torch.cat(part).cpu() for part in zip(*pairs, strict=True))
            targets = targets if classes is None and targets.is_floating_point() else targets.long()
            lowest, highest = map(float, targets.aminmax())
            if classes is not None and (lowest < 0 or highest >= classes):
                self._check_labels(targets, classes)
            if lowest <= self._ignore_index <= highest:
                answers, targets = (part[targets != self._ignore_index] for part in (answers, targets))
            correct, counted = correct + int((answers == targets).sum()), counted + len(targets)
        return self._mean(correct, counted)


class AccuracyOfLogits(Accuracy):
    """For adaptive evaluation, which has to know how close each sample is to another answer."""

    def extract(self, batch: Predicted) -> tuple[Any, ...]:
        predictions = batch.predictions
        if not (are_logits(predictions, batch.targets) and len(predictions) == len(batch.positions)):
            found = f"{len(batch.positions)} samples gave {_describe(predictions)} for {_describe(batch.targets)}"
            raise InputError(f"adaptive needs one row of logits and one integer target for each sample, but {found}.")
        return super().extract(batch)


class Loss(Observer):
    """The mean cross-entropy. A model's own loss takes its place, each batch weighing as much as it has samples."""

    def reset(self) -> None:
        self._total = self._weight = 0.0

    def extract(self, batch: Predicted) -> tuple[Any, ...]:
        if batch.loss is not None:
            return None, batch.loss.mean(), weight_of_own_loss(batch, self._ignore_index)
        if not are_logits(batch.predictions, batch.targets):
            raise unfit("The loss needs integer targets (N,) with logits (N, classes)", batch)
        logits, targets = as_logits(batch.predictions), batch.targets.long()
        # A label that is out of range would end the process on a GPU. `update` refuses it.
        safe = targets.where(targets == self._ignore_index, targets.clamp(0, logits.shape[1] - 1))
        total = functional.cross_entropy(logits, safe, ignore_index=self._ignore_index, reduction="sum")
        return logits.shape[1], total, targets

    def update(self, *extracted: Any) -> None:
        classes, loss, counted = extracted
        if classes is not None:
            self._check_labels(counted, classes)
            self._total += loss.item()
            self._weight += int((counted != self._ignore_index).sum())
        elif weight := int(counted):
            self._total += loss.item() * weight
            self._weight += weight

    def compute(self) -> float:
        return self._mean(self._total, self._weight)


class TorchMetric(Observer):
    """A copy of the user's metric. It never syncs, since each process is given all predictions."""

    def __init__(self, metric: Any, measure: Measure, ignore_index: int) -> None:
        super().__init__(measure, ignore_index)
        self._metric = metric.clone()
        for part in self._metric.modules():
            if hasattr(part, "distributed_available_fn"):
                part.distributed_available_fn = _not_distributed
        if getattr(metric, "ignore_index", None) is not None:
            self._ignore_index = metric.ignore_index

    def reset(self) -> None:
        self._metric.reset()
        self._has_nan, self._batches = False, 0

    def extract(self, batch: Predicted) -> tuple[Any, ...]:
        is_small = isinstance(batch.predictions, Tensor) and batch.predictions.ndim <= 2
        # A copy, since it may wait, and a compiled model may write its next output to the same memory.
        return batch.predictions.clone() if is_small else batch.predictions, batch.targets

    def update(self, *extracted: Any) -> None:
        predictions, targets = apply_to_collection(extracted, Tensor, at_least_float32)
        if isinstance(predictions, Tensor):
            self._metric.to(predictions.device)
            self._has_nan |= bool(predictions.isnan().any())
        classifies = hasattr(self._metric, "ignore_index")
        if classifies and are_logits(predictions, targets):
            self._check_labels(targets.long(), predictions.shape[1])
        is_integer = isinstance(targets, Tensor) and not targets.is_floating_point()
        if (classifies or are_logits(predictions, targets)) and is_integer:
            ignored = targets.long() == self._ignore_index
            if targets.ndim == 1 and isinstance(predictions, Tensor):
                predictions, targets = predictions[~ignored], targets[~ignored]
                if not len(targets):
                    return
            elif ignored.any():  # single tokens, pixels or labels, which only the metric can leave out
                self._metric.ignore_index = self._ignore_index
        self._batches += 1
        if type(self._metric).__name__ == "Perplexity" and are_logits(predictions, targets):  # it wants sequences
            predictions, targets = predictions[None], targets[None]
        if not self._has_nan:
            self._metric.update(predictions, targets)

    def compute(self) -> float:
        if self._has_nan:
            return math.nan
        value = self._metric.compute() if self._batches else torch.zeros(())
        if not isinstance(value, Tensor) or value.numel() != 1:
            name = type(self._metric).__name__
            raise InputError(f"{name} gives {_describe(value)}; a curve needs one number (see `average`).")
        return self._mean(float(value.item()), min(self._batches, 1))


def make_observer(
    metric: Any, name: str | None, higher_is_better: bool | None, percent: bool | None, ignore_index: int
) -> Observer:
    """Fills in, from the metric, whatever the user did not say."""

    def measure(own: Measure) -> Measure:
        is_higher = own.higher_is_better if higher_is_better is None else bool(higher_is_better)
        return Measure(name or own.name, is_higher, own.percent if percent is None else bool(percent))

    if metric is None or isinstance(metric, str):
        if metric not in (None, "accuracy", "loss"):
            raise InputError(f'metric is {metric!r}; give "accuracy", "loss" or a torchmetrics Metric object.')
        if metric == "loss":
            return Loss(measure(Measure("loss", higher_is_better=False, percent=False)), ignore_index)
        return Accuracy(measure(Measure()), ignore_index)
    from torchmetrics import Metric  # late, as it is slow to import

    kind = type(metric).__name__
    if not isinstance(metric, Metric):
        raise InputError(f"metric must be one torchmetrics Metric object or a dict of them by name, got a {kind}.")
    if higher_is_better is None and metric.higher_is_better is None:
        remedy = f"higher_is_better= (among several metrics, as {{{name or 'name'!r}: True}})"
        raise InputError(f"{kind} does not say which way is better: pass {remedy}.")
    own = Measure(snake_case(kind), bool(metric.higher_is_better), _is_a_share(metric))
    return TorchMetric(metric, measure(own), ignore_index)


def _is_a_share(metric: Any) -> bool:
    own = [cls.__name__ for cls in type(metric).__mro__ if cls.__module__.startswith("torchmetrics.classification")]
    # These declare the range 0..1 for their plots, but are not shares.
    is_signed_or_unbounded = re.search("Kappa|Matthews|Loss|Coverage", " ".join(own))
    return bool(own) and (metric.plot_lower_bound, metric.plot_upper_bound) == (0, 1) and not is_signed_or_unbounded


def _are_labels(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point()


def are_logits(predictions: Any, targets: Any) -> bool:
    is_table = isinstance(predictions, Tensor) and predictions.ndim == 2 and predictions.shape[1] > 1
    return is_table and _are_labels(targets) and predictions.shape[0] == targets.shape[0]


def as_logits(predictions: Tensor) -> Tensor:
    """Cross-entropy would take a second softmax of a model that ends in one.

    >>> as_logits(torch.tensor([[0.5, 0.5]])).exp(), as_logits(torch.tensor([[0.5, 0.7]]))
    (tensor([[0.5000, 0.5000]]), tensor([[0.5000, 0.7000]]))
    """
    values = at_least_float32(predictions)
    rounding = max(1e-4, torch.finfo(predictions.dtype).eps)
    are_probabilities = (values >= 0).all() & ((values.sum(1) - 1).abs() < rounding).all()
    return values.clamp(min=torch.finfo(values.dtype).tiny).log().where(are_probabilities, values)


def weight_of_own_loss(batch: Predicted, ignore_index: int) -> Tensor | int:
    """Its samples, or 0 if all its targets are ignored, since that loss is NaN."""
    return (not _are_labels(batch.targets) or (batch.targets != ignore_index).any()) * len(batch.positions)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def unfit(need: str, batch: Predicted) -> InputError:
    found = f"predictions are {_describe(batch.predictions)} and targets {_describe(batch.targets)}"
    return InputError(f"{need}, but {found}. {PREDICT_FN_HINT}, or a torchmetrics metric.")


def _describe(value: Any) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _not_distributed() -> bool:
    return False
