"""Telling optimizer updates from training batches."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class Update(NamedTuple):
    lr: float
    loss: float | None


class StepWatcher:
    """Notes whether any optimizer stepped in a batch.

    `global_step` cannot serve: it counts twice with two optimizers, and restarts with a new Trainer.
    """

    def __init__(self) -> None:
        self._lr: float | None = None
        self._hooks: list[RemovableHandle] = []

    def start_batch(self, trainer: Trainer) -> None:
        if not trainer.lightning_module.automatic_optimization:
            # Lightning does not hear of steps taken on `self.optimizers(use_pl_optimizer=False)`.
            self._hooks += [optimizer.register_step_post_hook(self.note_step) for optimizer in trainer.optimizers]

    def note_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._lr is None:  # by the batch's end the scheduler has moved on to the next update's LR
            self._lr = float(optimizer.param_groups[0]["lr"])

    def end_batch(self) -> float | None:
        """The LR of the batch's update, or None if it had none."""
        while self._hooks:
            self._hooks.pop().remove()
        lr, self._lr = self._lr, None
        return lr


class UpdateWatcher(StepWatcher):
    """Also gathers each update's loss, over accumulated batches and processes."""

    def __init__(self) -> None:
        super().__init__()
        self._losses: list[float] = []

    def update_of(self, trainer: Trainer, outputs: Any) -> Update | None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(loss.item() * trainer.accumulate_grad_batches)  # Lightning has divided it
        lr = self.end_batch()
        if lr is None:
            return None
        losses, self._losses = self._losses, []
        return Update(lr, _mean_over_processes(trainer, losses))


def has_diverged(trainer: Trainer, update: Update) -> bool:
    """A gradient scaler skips a batch that overflows, so under one the predictions have to tell."""
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    return update.loss is not None and not math.isfinite(update.loss) and not has_scaler


def _mean_over_processes(trainer: Trainer, losses: list[float]) -> float | None:
    if trainer.world_size == 1:
        return sum(losses) / len(losses) if losses else None
    local = torch.tensor([sum(losses), len(losses)], device=trainer.strategy.root_device, dtype=torch.float32)
    total, count = trainer.strategy.reduce(local, reduce_op="sum").tolist()
    return total / count if count else None
