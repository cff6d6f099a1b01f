"""Saving, restoring and seeding the global random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_CPU = torch.device("cpu")


def capture(device: torch.device) -> dict[str, Any]:
    """The generators' state, in types that a checkpoint loads with `weights_only=True`."""
    state = _capture(device)
    algorithm, keys, *rest = state["numpy"]
    return state | {"numpy": (algorithm, keys.tolist(), *rest)}


def restore(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def seed(value: int, device: torch.device) -> None:
    """Unlike `torch.manual_seed`, this leaves other devices alone."""
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)
    elif device.type != "cpu" and hasattr(backend := torch.get_device_module(device), "manual_seed"):
        backend.manual_seed(value)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Undo the block's random draws, also when it raises."""
    state = _capture(device)
    try:
        yield
    finally:
        restore(state, device)


@contextmanager
def seeded(value: int, device: torch.device = _CPU) -> Iterator[None]:
    with preserved(device):
        seed(value % 2**32, device)
        yield


def _capture(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state
