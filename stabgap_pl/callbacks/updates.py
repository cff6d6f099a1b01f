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


class UpdateWatcher:
    """Counts a batch as one update if any optimizer stepped in it.

    `global_step` cannot serve: it counts twice with two optimizers, and restarts with a new Trainer.
    """

    def __init__(self) -> None:
        self._lr: float | None = None
        self._losses: list[float] = []
        self._hooks: list[RemovableHandle] = []

    def start_batch(self, trainer: Trainer) -> None:
        if not trainer.lightning_module.automatic_optimization:
            # Lightning does not hear of steps taken on `self.optimizers(use_pl_optimizer=False)`.
            self._hooks += [optimizer.register_step_post_hook(self.note_step) for optimizer in trainer.optimizers]

    def note_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._lr is None:  # by the batch's end the scheduler has moved on to the next update's LR
            self._lr = float(optimizer.param_groups[0]["lr"])

    def end_batch(self, trainer: Trainer, outputs: Any) -> Update | None:
        self.remove_hooks()
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(loss.item() * trainer.accumulate_grad_batches)  # Lightning has divided it
        if self._lr is None:
            return None
        update = Update(self._lr, _mean_over_processes(trainer, self._losses))
        self._lr, self._losses = None, []
        return update

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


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
