"""Set-ups in which the curves would be wrong or lost, refused before training."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch.nn.parameter import is_lazy

from stabgap_pl.errors import InputError


def check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, DeepSpeedStrategy) or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
        raise InputError(
            f"Evaluating at each step needs the whole model in every process, which {type(strategy).__name__} "
            'does not give. Use strategy="ddp" or one device.'
        )
    if type(strategy.launcher).__name__ == "_MultiProcessingLauncher":
        raise InputError(
            'ddp_spawn, ddp_fork and ddp_notebook discard the callbacks\' state after each fit. Use strategy="ddp".'
        )


def check_trainer_can_train(trainer: Trainer) -> None:
    if trainer.ckpt_path is not None or trainer.global_step == 0:
        return
    for limit, reached in (("max_epochs", trainer.current_epoch), ("max_steps", trainer.global_step)):
        allowed = getattr(trainer, limit)
        if allowed is not None and 0 <= allowed <= reached:
            owner = "trainer.fit_loop" if limit == "max_epochs" else "trainer.fit_loop.epoch_loop"
            raise InputError(
                f"This Trainer has reached {limit}={allowed}, so another fit would train nothing. "
                f"Raise {owner}.{limit} first, or use a new Trainer."
            )


def check_initialised(module: LightningModule) -> None:
    for name, parameter in module.named_parameters():
        if is_lazy(parameter):
            raise InputError(
                f"{name} is lazy: the first evaluation would initialise it, and so change training. "
                "Run one batch through the module before fit."
            )


def check_same_module(earlier: Sequence[torch.nn.Parameter], module: LightningModule) -> None:
    if earlier and set(map(id, earlier)).isdisjoint(map(id, module.parameters())):
        raise InputError(
            "This module shares no parameter with the last one that the callback followed. Call reset() to start "
            "another task sequence, or pass allow_new_module=True if it is a copy that continues this one."
        )


def describe_environment(device: torch.device, processes: int) -> dict[str, Any]:
    """What has to match, beside config and seed, for two runs to be identical."""
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} {platform.machine()}",
        "processes": processes,
        "threads": torch.get_num_threads(),
        **{package: version(package) for package in ("torch", "torchvision", "lightning", "numpy")},
    }


def check_same_conditions(now: dict[str, Any], saved: dict[str, Any]) -> None:
    if changes := _changes(now, saved):
        raise InputError(f"The checkpoint's curves were measured differently: {changes}. Keep its settings.")


def warn_of_other_environment(now: dict[str, Any], saved: dict[str, Any]) -> None:
    if changes := _changes(now, saved):
        rank_zero_warn(f"This run goes on in another environment, so its rounding will differ: {changes}.")


def _changes(now: dict[str, Any], saved: dict[str, Any]) -> str:
    return "; ".join(f"{key} was {saved[key]}, is {now[key]}" for key in now if key in saved and now[key] != saved[key])
