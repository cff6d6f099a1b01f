"""Returning LR schedulers to their initial state."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau, SequentialLR

from stabgap_pl.core.optimizer_reset import settings_of
from stabgap_pl.core.torch_internals import chained_parts, lrs_when_built


class _InitialState:
    """A scheduler's state and its optimizer's settings: restoring either alone leaves the LR wrong."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._state = _copied_state(scheduler.state_dict(), scheduler)
        self._groups: list[dict[str, Any]] = []
        self.note_new_groups(scheduler)
        self.inherited_lr = False

    def note_new_groups(self, scheduler: LRScheduler) -> None:
        """Take in parameter groups added since, such as a new head's."""
        known, groups = len(self._groups), scheduler.optimizer.param_groups
        if len(groups) == known:
            return
        settings = settings_of(scheduler.optimizer)
        self._groups += [deepcopy({key: group[key] for key in settings & group.keys()}) for group in groups[known:]]
        for key, now in scheduler.state_dict().items():  # lists with an entry for each group, such as base_lrs
            initial = self._state.get(key)
            if isinstance(initial, list) and len(initial) == known and len(now) == len(groups):
                initial += deepcopy(now[known:])

    def start_from(self, group: int, lr: float) -> None:
        self.inherited_lr = True
        self._groups[group]["lr"] = lr
        if "_last_lr" in self._state:
            self._state["_last_lr"][group] = lr

    def restore(self, scheduler: LRScheduler) -> None:
        # Copies, because some schedulers keep or pop from what they load.
        scheduler.load_state_dict(_copied_state(self._state, scheduler))
        for group, initial in zip(scheduler.optimizer.param_groups, deepcopy(self._groups), strict=False):
            if isinstance(group["lr"], Tensor):  # a captured CUDA graph reads this very tensor
                initial["lr"] = group["lr"].fill_(float(initial["lr"]))
            group.update(initial)


@dataclass
class _History:
    """An optimizer's LRs before any scheduler touched them, and as the last scheduler left them."""

    first: list[float]
    last: list[float]
    chosen: dict[int, float] = field(default_factory=dict)  # by group, where the user has set another since


# Kept with the scheduler or optimizer, which may outlive whatever resets it.
_INITIAL_STATES: WeakKeyDictionary[LRScheduler, _InitialState] = WeakKeyDictionary()
_HISTORIES: WeakKeyDictionary[Optimizer, _History] = WeakKeyDictionary()


def remember_scheduler(scheduler: LRScheduler) -> bool:
    """Call before a scheduler's first step, and as often as you like after. True if it is new and at its start."""
    if scheduler in _INITIAL_STATES:
        _INITIAL_STATES[scheduler].note_new_groups(scheduler)
        return False
    initial = _INITIAL_STATES[scheduler] = _InitialState(scheduler)
    if (history := _HISTORIES.get(scheduler.optimizer)) is not None:
        _undo_inheritance(scheduler, history, initial)
    return not initial.inherited_lr


def note_lrs(scheduler: LRScheduler) -> None:
    """Call after its steps, so that the next scheduler on this optimizer can be told from the user's own choice."""
    groups = scheduler.optimizer.param_groups
    history = _HISTORIES.setdefault(scheduler.optimizer, _History([], []))
    history.first += [float(group.get("initial_lr", group["lr"])) for group in groups[len(history.first) :]]
    history.last = _lrs(scheduler)


def restart_scheduler(scheduler: LRScheduler) -> None:
    _INITIAL_STATES[scheduler].restore(scheduler)


def _undo_inheritance(scheduler: LRScheduler, history: _History, initial: _InitialState) -> None:
    """Most schedulers start from the optimizer's present LR, which on a kept optimizer is the last schedule's end."""
    now = _lrs(scheduler)
    groups = scheduler.optimizer.param_groups
    first = [float(group.get("initial_lr", lr)) for group, lr in zip(groups, history.first, strict=False)]
    first = [history.chosen.get(group, lr) for group, lr in enumerate(first)]
    inherited, fresh, factors = (_opening_lrs(scheduler, lrs) for lrs in (history.last, first, [1.0] * len(now)))
    for group in range(min(len(now), len(history.last))):
        if now[group] != inherited[group] and factors[group]:  # the user has set it
            history.chosen[group] = now[group] / factors[group]
        elif now[group] == inherited[group] != fresh[group]:
            initial.start_from(group, fresh[group])


def _opening_lrs(scheduler: LRScheduler, lrs: list[float]) -> list[float]:
    """The LRs that a new scheduler would have set, had the optimizer's been `lrs`."""
    groups = scheduler.optimizer.param_groups
    present = [group["lr"] for group in groups]
    try:
        for part in [None, *chained_parts(scheduler)]:
            if part is not None and not isinstance(part, ReduceLROnPlateau | SequentialLR):
                lrs = lrs_when_built(part)
            for group, lr in zip(groups, lrs, strict=False):
                group["lr"] = lr
        return _lrs(scheduler)
    except AttributeError, NotImplementedError:  # another library's scheduler, which sets the LR outright
        return [float(lr) for lr in present]
    finally:
        for group, lr in zip(groups, present, strict=True):
            group["lr"] = lr


def _copied_state(state: dict[str, Any], scheduler: LRScheduler) -> dict[str, Any]:
    """A scheduler within the state must go on stepping the real optimizer."""
    return deepcopy(state, {id(scheduler.optimizer): scheduler.optimizer})


def _lrs(scheduler: LRScheduler) -> list[float]:
    return [float(group["lr"]) for group in scheduler.optimizer.param_groups]
