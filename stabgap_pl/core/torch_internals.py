"""Every private part of torch that stabgap cannot do without."""

from collections.abc import Collection
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_source
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler

_HOOKS_OF_WEIGHTS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
_HOOK_TABLES = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_backward_pre_hooks", *_HOOKS_OF_WEIGHTS),
)


def edit_count(tensor: Tensor) -> int:
    """Rises with each operation in place."""
    return 0 if tensor.is_inference() else tensor._version


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers by name, those that are None included. Writing to it replaces them."""
    return module._buffers


def own_tensors(module: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """Its weights and its buffers, at a tenth of the cost of asking for them."""
    weights, buffers = (
        [one for one in slots.values() if one is not None] for slots in (module._parameters, module._buffers)
    )
    return weights, buffers


def list_states(module: nn.Module) -> list[list[Any]]:
    """The lists in which a torchmetrics metric, such as AUROC, collects what it is given."""
    states = (
        (vars(module).get(name) for name in vars(module).get("_defaults", ())) if "_reductions" in vars(module) else ()
    )
    return [state for state in states if isinstance(state, list)]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one kernel, where the device allows it."""
    if targets:
        torch._foreach_copy_(targets, sources)


def runs_only(module: nn.Module, forward: object) -> bool:
    """Whether calling `module` runs the function `forward`, with no override and no hook, its own or global."""
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module_source._global_forward_hooks,
        module_source._global_forward_pre_hooks,
    )
    is_plain_call = type(module).__call__ is nn.Module.__call__ and type(module)._call_impl is nn.Module._call_impl
    return is_plain_call and getattr(module.forward, "__func__", None) is forward and not any(hooks)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None


def has_no_running_statistics(module: nn.Module) -> bool:
    """Whether it is a BatchNorm that uses its batch's statistics even in evaluation."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None


def shared_store() -> Any:
    """The keys and values that all processes of a distributed job can read, without waiting for each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def hook_tables(network: nn.Module) -> dict[str, dict[int, Any]]:
    """Each table of hooks that its modules and weights have, by name. A hook's key is its handle's id."""
    parts = (*network.named_modules(), *network.named_parameters())
    found = ((f"{name}:{kind}", getattr(part, kind, None)) for name, part in parts for kind in _HOOK_TABLES)
    return {name: table for name, table in found if table is not None}


def open_hook_tables(network: nn.Module, names: Collection[str]) -> None:
    """A weight gets such a table, and a module its kind of backward hook, only with its first hook."""
    for name, weights in network.named_parameters():
        for kind, register in _HOOKS_OF_WEIGHTS.items():
            if f"{name}:{kind}" in names:
                was_trained = weights.requires_grad
                getattr(weights.requires_grad_(), register)(print).remove()
                weights.requires_grad_(was_trained)
    for name, module in network.named_modules():
        if f"{name}:_backward_hooks" in names and module._is_full_backward_hook is None:
            module.register_full_backward_hook(print).remove()


def chained_parts(scheduler: LRScheduler) -> list[LRScheduler]:
    """The schedulers that all act at each step of this one."""
    if isinstance(scheduler, ChainedScheduler):
        return [part for inner in scheduler._schedulers for part in chained_parts(inner)]
    return [scheduler]


def lrs_when_built(scheduler: LRScheduler) -> list[float]:
    """What a scheduler that has not stepped yet would set, were it built on the optimizer's present LRs."""
    twin: Any = copy(scheduler)
    twin._is_initial = twin._get_lr_called_within_step = True
    return [float(lr) for lr in twin.get_lr()]
