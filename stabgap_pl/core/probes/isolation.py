"""Letting a probe differentiate the model, and do as it likes, without a trace on training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from stabgap_pl.core import random_state
from stabgap_pl.core.host import Host
from stabgap_pl.core.model_state import Guard, eval_mode
from stabgap_pl.core.torch_internals import hook_tables, is_compiled


@contextmanager
def isolated(model: nn.Module, host: Host, device: torch.device, seed: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(host.evaluating(device))
        stack.enter_context(random_state.seeded(seed, device))
        stack.enter_context(eval_mode(model))
        stack.enter_context(Guard().guarding(model))(seed)
        # A cached cast would be of other weights than those that a probe has put in.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        _set_gradients_aside(model, stack)
        _allow_second_derivatives(model, stack)
        yield


def _set_gradients_aside(model: nn.Module, stack: ExitStack) -> None:
    """Also the hooks on them, which may mask a gradient or sum it up for a method."""
    for weights in model.parameters():
        stack.callback(setattr, weights, "grad", weights.grad)
        stack.callback(weights.requires_grad_, weights.requires_grad)
        weights.grad = None
    for name, table in hook_tables(model).items():
        if table and "forward" not in name.rpartition(":")[2]:
            stack.callback(table.update, dict(table))
            table.clear()


def _allow_second_derivatives(model: nn.Module, stack: ExitStack) -> None:
    """Fused kernels have none."""
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    if any(isinstance(part, nn.RNNBase) for part in model.modules()):
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
    if any(map(is_compiled, model.modules())):
        stack.enter_context(torch.compiler.set_stance("force_eager"))
