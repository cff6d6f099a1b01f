"""A copy of a network that no longer learns."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def frozen_copy(network: nn.Module) -> nn.Module:
    """In evaluation mode, and without gradients."""
    with _DetachedCopies():
        copy = deepcopy(network)
    copy.eval()
    return copy.requires_grad_(False)


class _DetachedCopies(TorchFunctionMode):
    """torch refuses to copy a tensor that is part of a graph, such as a loss that the module has kept."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
