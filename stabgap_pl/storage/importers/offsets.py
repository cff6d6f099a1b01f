"""What to add to a log's steps to count updates.

While they train, Lightning and Avalanche's per-iteration evaluation label the state after update n as step n - 1.
An evaluation between tasks has the true count. So the step of a switch may hold both kinds, in that order.
"""

import re

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Steps
from stabgap_pl.storage.importers.source import Origin, Series, Source

_AVALANCHE_EPOCH = re.compile(r"(Top1_Acc|Loss)_Epoch/train_phase/.*")


def usual_offset(source: Source, origin: Origin) -> int:
    if origin is Origin.PERHAPS_LIGHTNING:
        raise InputError(
            f"{source.path} may be from Lightning, which labels the state after update n as step n - 1. "
            "Pass --step-offset 1 if it is, or --step-offset 0 if its steps count updates, as stabgap's own do."
        )
    return int(origin in (Origin.LIGHTNING, Origin.AVALANCHE, Origin.AVALANCHE_TABLE))


def evident_offset(source: Source, origin: Origin, series: list[Series], switches: list[int]) -> int:
    """The usual offset, unless the series, sorted by step, show that none of them is labelled late."""
    if origin is Origin.AVALANCHE:
        return int(_is_per_iteration(source, series, switches))
    if origin is Origin.LIGHTNING and any(switches) and _only_at(series, [0, *switches]):
        return int(not np.isin(switches[-1], series[0].steps))
    return usual_offset(source, origin)


def in_updates(series: list[Series], epochs: Series | None, origin: Origin, switches: list[int]) -> list[Series]:
    """Series sorted by step, with 1 added to the steps of all but the evaluations between tasks."""
    last = max(int(one.steps[-1]) for one in series)
    bounds = sorted({0, *switches})
    shifts = [np.ones(len(one.steps), np.int64) for one in series]
    for one, shift in zip(series, shifts, strict=True):
        if origin is Origin.AVALANCHE:  # which also evaluates after each part of an online stream
            shift[:-1] = one.steps[1:] != one.steps[:-1]
        for bound, stop in zip(bounds, [*bounds[1:], last + 1], strict=True):
            first, after = one.steps.searchsorted([bound, bound + 1]).tolist()
            if after > first:
                shift[first:after] = 0
                shift[after - 1] = _is_first_update(one.steps, first, after, stop, origin)
    had_others = not shifts[0][np.isin(series[0].steps, bounds[1:])].all()
    if last not in bounds and (origin is Origin.AVALANCHE or _is_after_training(series, last, epochs, had_others)):
        for one, shift in zip(series, shifts, strict=True):
            shift[one.steps == last] = 0
    return [one._replace(steps=one.steps + shift) for one, shift in zip(series, shifts, strict=True)]


def _only_at(series: list[Series], steps: list[int]) -> bool:
    """Whether there is no point but at these steps and the last."""
    known = [*steps, max(one.steps[-1] for one in series)]
    return all(np.isin(one.steps, known).all() for one in series)


def _is_per_iteration(source: Source, series: list[Series], switches: list[int]) -> bool:
    """That mode always evaluates just before and just after an experience's first update, under one step."""
    steps = series[0].steps
    changes = [
        any(len(set(one.values[one.steps == step][-2:])) > 1 for one in series) for step in {steps[0], *switches}
    ]
    if any(changes) and np.diff(steps).max(initial=0) == 1:
        return True
    if len(steps) < 2 or steps[0] != steps[1]:
        return False
    epoch_ends = [step for name in filter(_AVALANCHE_EPOCH.fullmatch, source.names) for step in source.read(name).steps]
    at_ends_only = _only_at(series, [steps[0], *switches, *epoch_ends])
    if all(changes) or (epoch_ends and not at_ends_only):
        return True
    if at_ends_only and not any(changes):
        return False
    raise InputError(
        f"{source.path} does not show how Avalanche evaluated. Pass --step-offset 1 for peval_mode='iteration', "
        "and --step-offset 0 otherwise."
    )


def _is_first_update(steps: Steps, first: int, after: int, stop: int, origin: Origin) -> bool:
    """Whether the last of the points `first` to `after`, at a task's start, was made in training.

    It was if it keeps the pace of those that follow. With one every k updates, `validate` is only k - 1 steps ahead.
    """
    if origin is Origin.AVALANCHE:
        return after - first > 1
    if origin is Origin.OTHER and after - first == 1:
        return True
    bound = steps[first]
    strides = np.diff([bound, *np.unique(steps[after : steps.searchsorted(stop)])[:3]]).tolist()
    if len(strides) > 1:
        is_doubling = len(strides) == 3 and 4 * strides[0] <= 2 * strides[1] <= strides[2]
        return bool(strides[0] == strides[1] or is_doubling)
    before = int(bound - steps[first - 1]) if first else None
    return strides in ([1], [before]) if strides else stop == bound + 1


def _is_after_training(series: list[Series], last: int, epochs: Series | None, had_others: bool) -> bool:
    """Whether the last step's points are from `validate`. `had_others` says that it was called at a switch."""
    steps = np.unique(np.concatenate([np.unique(one.steps)[-3:] for one in series]))[-3:]
    if any(np.count_nonzero(one.steps == last) > 1 for one in series) and had_others:
        return True
    if len(steps) < 2:
        return False
    follows_at_once = bool(steps[-2] == last - 1)
    if epochs is None:
        return had_others and (not follows_at_once or all(len(set(one.values[-2:])) == 1 for one in series))
    # Once fit has returned, Lightning's epoch is one more than in its last update.
    epochs = epochs.by_step()
    at = (epochs.steps.searchsorted(steps, "right") - 1).clip(min=0)
    rises, strides = np.diff(epochs.values[at]) > 0, np.diff(steps)
    # `validate` comes no later than the next evaluation in training would have.
    keeps_pace = len(steps) == 3 and (strides[0] < strides[1] or (strides[0] == strides[1] and rises[0]))
    return bool(rises[-1] and not keeps_pace and (had_others or follows_at_once))
