"""Evaluation mode that leaves a module exactly as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """Sets the flags directly: `train()` would unfreeze frozen BatchNorm, and overrides of it may merge weights."""
    in_training = [part for part in module.modules() if part.training]
    try:
        for part in in_training:
            part.training = False
        yield
    finally:
        for part in in_training:
            part.training = True
