"""Saving and restoring the global random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def capture(device: torch.device) -> dict[str, Any]:
    """The generators' state, in types that a checkpoint loads with `weights_only=True`."""
    numpy_state: Any = np.random.get_state()
    algorithm, keys, *rest = numpy_state
    state = {"python": random.getstate(), "numpy": (algorithm, keys.tolist(), *rest), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    algorithm, keys, *rest = state["numpy"]
    numpy_state: Any = (algorithm, np.array(keys, np.uint32), *rest)
    np.random.set_state(numpy_state)
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Undo the block's random draws, also when it raises."""
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)


def seed_cpu(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
