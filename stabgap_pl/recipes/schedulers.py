"""Learning-rate schedules that torch lacks, or cannot build from a config."""

import math
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau, SequentialLR

from stabgap_pl.errors import InputError
from stabgap_pl.limits import check_count


class IncreaseLROnPlateau(ReduceLROnPlateau):
    """Start at `min_lr` and raise the LR whenever a metric stops improving.

    Plateaus are detected by `ReduceLROnPlateau` itself. The defaults are the thesis's best setting.

    Args:
        optimizer: Its LR is set to `min_lr` in every parameter group.
        min_lr: The LR to start from.
        max_lr: The LR never exceeds this.
        factor: Multiplies the LR at each plateau.
        patience: Steps without improvement that are tolerated; the next one is a plateau.
        threshold: The least change that counts as an improvement.
        mode: "min" for a loss, "max" for an accuracy.
        threshold_mode: Whether `threshold` is relative to the best value or absolute.
        cooldown: Steps to wait after an increase before counting again.

    >>> import torch
    >>> optimizer = torch.optim.SGD([torch.zeros(1)])
    >>> scheduler = IncreaseLROnPlateau(optimizer, min_lr=0.1, max_lr=0.3, factor=2, patience=0)
    >>> for loss in [1.0, 0.5, 0.5, 0.5]:
    ...     scheduler.step(loss)
    ...     print(optimizer.param_groups[0]["lr"])
    0.1
    0.1
    0.2
    0.3
    """

    def __init__(
        self,
        optimizer: Optimizer,
        min_lr: float = 0.05,
        max_lr: float = 0.9,
        factor: float = 1.5,
        patience: int = 5,
        threshold: float = 1e-5,
        mode: Literal["min", "max"] = "min",
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
    ) -> None:
        if not 0 < min_lr <= max_lr < math.inf:
            raise InputError(f"IncreaseLROnPlateau needs 0 < min_lr <= max_lr, got {min_lr=} and {max_lr=}.")
        if not factor > 1:
            raise InputError(f"IncreaseLROnPlateau needs a factor above 1, got {factor=}.")
        if not threshold >= 0:
            raise InputError(f"IncreaseLROnPlateau needs a threshold of at least 0, got {threshold=}.")
        check_count("patience", patience, least=0)
        check_count("cooldown", cooldown, least=0)
        for group in optimizer.param_groups:
            _set_lr(group, min_lr)
        super().__init__(
            optimizer,
            mode=mode,
            patience=patience,
            threshold=threshold,
            threshold_mode=threshold_mode,
            cooldown=cooldown,
            min_lr=min_lr,
        )
        self.factor = factor  # the parent's constructor refuses a factor above 1
        self.max_lr = max_lr

    def _reduce_lr(self, epoch: int) -> None:
        """The parent calls this at each plateau."""
        for group in self.optimizer.param_groups:
            _set_lr(group, min(float(group["lr"]) * self.factor, self.max_lr))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # The constructor overwrote the LR, even if the optimizer's state had been loaded first.
        for group, lr in zip(self.optimizer.param_groups, self.get_last_lr(), strict=False):
            _set_lr(group, float(lr))


def _set_lr(group: dict[str, Any], lr: float) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(lr)
    else:
        group["lr"] = lr


class SequentialSchedule(SequentialLR):
    """torch's `SequentialLR` for a config, which cannot hold schedulers that are already built.

    Args:
        optimizer: The optimizer that all the schedulers share.
        schedulers: The schedulers to use in turn, such as a warm-up and then a decay.
        milestones: The step at which each scheduler after the first takes over.
    """

    def __init__(
        self, optimizer: Optimizer, schedulers: list[Callable[[Optimizer], LRScheduler]], milestones: list[int]
    ) -> None:
        super().__init__(optimizer, [make(optimizer) for make in schedulers], milestones)


class ChainedSchedule(ChainedScheduler):
    """torch's `ChainedScheduler` for a config.

    Args:
        optimizer: The optimizer that all the schedulers share.
        schedulers: The schedulers to apply together at each step.
    """

    def __init__(self, optimizer: Optimizer, schedulers: list[Callable[[Optimizer], LRScheduler]]) -> None:
        super().__init__([make(optimizer) for make in schedulers], optimizer)
