"""Making an optimizer forget what it has learned, such as momentum, while it keeps its settings."""

import inspect
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from stabgap_pl.errors import InputError

_SET_BY_SCHEDULERS = {
    *("lr", "momentum", "betas", "weight_decay"),
    *("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"),
}


class _InitialState:
    """Optimizers from outside torch also count in their parameter groups, and in attributes of their own."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._state = _copied(optimizer.state)  # most start empty; Adagrad does not
        self._groups = deepcopy(_state_in_groups(optimizer))
        self._numbers = {name: one for name, one in vars(optimizer).items() if type(one) in (int, float)}

    def restore(self, optimizer: Optimizer) -> None:
        optimizer.state.clear()
        optimizer.state.update(_copied(self._state))
        vars(optimizer).update(self._numbers)
        now, first = _state_in_groups(optimizer), self._groups[0]
        changed = {key for key, value in now[0].items() if key not in first or value is not first[key]}
        for index, group in enumerate(optimizer.param_groups):
            is_known = index < len(self._groups)  # a later one, such as a new head's, starts as the first did
            initial = self._groups[index] if is_known else first
            for key in now[index].keys() if is_known else now[index].keys() & changed:
                del group[key]
                group.update({key: deepcopy(initial[key])} if key in initial else {})


# Kept with the optimizer, which may outlive whatever resets it.
_INITIAL_STATES: WeakKeyDictionary[Optimizer, _InitialState] = WeakKeyDictionary()


def remember_optimizer(optimizer: Optimizer) -> None:
    """Call before its first step, and as often as you like after."""
    if any(isinstance(one, Optimizer) for one in vars(optimizer).values()):
        raise InputError(
            f"optimizer_state cannot reset {type(optimizer).__name__}, which wraps another optimizer. Make a new "
            "optimizer for each task instead."
        )
    if optimizer not in _INITIAL_STATES:
        _INITIAL_STATES[optimizer] = _InitialState(optimizer)


def restart_optimizer(optimizer: Optimizer) -> None:
    if optimizer in _INITIAL_STATES:
        _INITIAL_STATES[optimizer].restore(optimizer)
    else:
        optimizer.state.clear()


def settings_of(optimizer: Optimizer) -> set[str]:
    """The keys of its groups that a schedule may change: its arguments, and those that torch's schedulers add."""
    constructors = (vars(kind).get("__init__") for kind in type(optimizer).__mro__)
    arguments = {name for one in constructors if one for name in inspect.signature(one).parameters}
    return arguments - {"params"} | _SET_BY_SCHEDULERS


def _state_in_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    others = settings_of(optimizer) | {"params"}
    return [{key: value for key, value in group.items() if key not in others} for group in optimizer.param_groups]


def _copied(state: dict[Tensor, Any]) -> dict[Tensor, Any]:
    return {parameter: deepcopy(values) for parameter, values in state.items()}
