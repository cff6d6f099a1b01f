"""Task-incremental scoring, in which only a task's own classes compete."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stabgap_pl.core.observers import LabelError, Predicted


def masked(logits: Tensor, classes: Sequence[int]) -> Tensor:
    """
    >>> masked(torch.tensor([[9.0, 2.0, 1.0]]), [1, 2])
    tensor([[-inf, 2., 1.]])
    """
    penalty = torch.full(logits.shape[1:], -torch.inf, dtype=logits.dtype, device="cpu")
    penalty[list(classes)] = 0
    return logits + penalty.to(logits.device, non_blocking=True)  # a sum keeps NaN and infinity visible


def within_task(batch: Predicted, classes: Sequence[int]) -> Predicted:
    logits = batch.predictions
    if not (isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > max(classes)):
        raise LabelError(f"task_incremental needs logits of shape (N, classes) that cover its class {max(classes)}")
    return Predicted(batch.positions, masked(logits, classes), batch.targets)


def check_within_task(targets: Tensor, classes: Sequence[int], ignore_index: int) -> None:
    if len(strangers := targets[~torch.isin(targets, targets.new_tensor([*classes, ignore_index]))]):
        raise LabelError(f"it has the label {int(strangers[0])}, which is not among its classes in task_incremental")
