"""Set-ups in which the curves would be wrong, refused before training."""

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from stabgap_pl.errors import InputError
from stabgap_pl.storage.schemas import Environment


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, got a {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):
            raise InputError(
                f"{name} is lazy: the first evaluation would initialise it, and so change training. "
                "Run one batch through the model before training."
            )
        if hasattr(parameter, "ds_id") or hasattr(parameter, "device_mesh") or hasattr(parameter, "_fsdp_flattened"):
            raise InputError("Evaluating at each step needs the whole model in every process, but this one is sharded.")


def check_same_model(earlier: Sequence[nn.Parameter], model: nn.Module) -> None:
    if earlier and set(map(id, earlier)).isdisjoint(map(id, model.parameters())):
        raise InputError(
            "This model shares no parameter with the last one that was followed. Call reset() or make a new object "
            "to start another task sequence, or pass allow_new_module=True if it is a copy that continues this one."
        )


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} {platform.machine()}"


def describe_environment(device: torch.device, processes: int) -> Environment:
    """What has to match, beside config and seed, for two runs to be identical."""
    return {
        "device": describe_device(device),
        "processes": processes,
        "threads": torch.get_num_threads(),
        **{package: version(package) for package in ("torch", "torchvision", "lightning", "numpy")},
    }


def changes(now: Mapping[str, Any], saved: Mapping[str, Any]) -> str:
    """
    >>> changes({"seed": 1, "resample": True}, {"seed": 0})
    'seed was 0, is 1'
    """
    return "; ".join(f"{key} was {saved[key]}, is {now[key]}" for key in now if key in saved and now[key] != saved[key])
