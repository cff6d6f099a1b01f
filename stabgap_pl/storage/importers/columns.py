"""Deciding which series are the tasks' scores, and in which order."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from typing import NoReturn

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.storage.files import OWN_TAG_PREFIX
from stabgap_pl.storage.importers.names import (
    OWN_TAG,
    SUMMARY_WORDS,
    TASK_WORDS,
    is_alike,
    is_lower_better,
    is_summary,
    listed,
    metric_of,
    numbering,
    split_run,
    words,
)
from stabgap_pl.storage.importers.options import Options
from stabgap_pl.storage.importers.series import on_steps
from stabgap_pl.storage.importers.source import Origin, Source, concatenate

_NOT_A_SCORE = frozenset(
    {"step", "epoch", "lr", "learning", "time", "runtime", "timestamp", "train", "training", "hp"}
    | {"unnamed", "stabgap", "grad", "std", "stderr", "sem", "forgetting", "bwt", "fwt", "gap", "delta", "diff"}
)
_HELD_OUT = frozenset({"test", "val", "valid", "validation", "eval"})
_PLAIN = TASK_WORDS | SUMMARY_WORDS | _HELD_OUT | {"#", "score"}
_AVALANCHE_SCORE = re.compile(r"(Top1_Acc|Loss)_Exp/eval_phase/.*/Exp\d+")
_WANDB_RANGE = re.compile(r"__m(in|ax)$", re.IGNORECASE)


@dataclass(frozen=True)
class _Reading:
    """Names that differ only in their numbers, in the order of those. A name without a number stands alone."""

    pattern: tuple[str, ...]
    numbers: list[tuple[int, ...]]
    names: list[str]

    @property
    def first_number(self) -> int | None:
        """None unless the names count up by one, and none of their other numbers suggests another order."""
        places = list(zip(*self.numbers, strict=True))
        if any(list(one) != sorted(one) for one in places):
            return None
        return min((one[0] for one in places if one == tuple(range(one[0], one[0] + len(one)))), default=None)

    def __str__(self) -> str:
        return " to ".join(repr(name[:80]) for name in dict.fromkeys([self.names[0], self.names[-1]]))


def is_own_tag(source: Source, name: str) -> bool:
    """Whether the callbacks logged this series, so that it counts updates even in a Lightning logger's file."""
    return bool(OWN_TAG.fullmatch(split_run(name)[1]) and source.find(f"{OWN_TAG_PREFIX}train_task", beside=name))


def choose_columns(source: Source, options: Options) -> tuple[Source, list[str]]:
    """Each task's column, and the source to read them from."""
    readings = _readings(source, _candidates(source))
    if options.columns:
        names = [_named(source, name) for name in options.columns]
    else:
        best = _best(source, readings, options)
        names = _with_unnumbered(source, best, readings, options)
        _check_none_left_out(source, replace(best, names=names), readings, options)
        _check_not_averaged(source, names)
    return _with_beginning(source, names, readings), names


def numbered_in_order(names: list[str]) -> list[str] | None:
    """The names that count from 0 or 1, if the others are only averages."""
    readings = [one for one in _by_pattern(names, own=set()) if not is_summary(one.names[0])]
    if len(readings) != 1 or any(name.startswith("-") for name in names):  # -1 may be a first task, or all
        return None
    return readings[0].names if readings[0].first_number in (0, 1) else None


def check_task_order(source: Source, names: list[str]) -> None:
    """Our own columns say which task they are, so their place in the list must agree."""
    for task, name in enumerate(names, 1):
        _, numbers = _place(name, is_own_tag(source, name))
        if numbers and numbers[-1] != task:
            raise InputError(f"--columns has {name!r} in the place of task {task}. List the tasks from the first on.")


def _named(source: Source, name: str) -> str:
    in_any_run = [other for other in source.names if is_alike(split_run(other)[1], name)]
    found = source.find(name) or (in_any_run[0] if len(in_any_run) == 1 else None)
    return found or _refuse(source, f"has no single column {name!r}", f"it has {listed(source.names)}")


def _candidates(source: Source) -> list[str]:
    if own := [name for name in source.names if is_own_tag(source, name) and not _WANDB_RANGE.search(name)]:
        return own
    if source.origin is Origin.STABGAP:
        return [name for name in source.names if words(name)[:-1] == ("task",)]
    names = [name for name in source.names if _may_be_score(name)]
    # Avalanche's other tags are of classes or whole streams, though they have a task's number too.
    return list(filter(_AVALANCHE_SCORE.fullmatch, names)) if source.origin is Origin.AVALANCHE else names


def _may_be_score(name: str) -> bool:
    run, key = map(words, split_run(name))
    is_label = set(key) <= TASK_WORDS | {"id", "seed", "run", "current"}
    is_other = is_label or key[-2:] == ("per", "second") or _WANDB_RANGE.search(name)
    found = {*key, *run} if len(run) == 1 else set(key)
    if found & _HELD_OUT and metric_of(name):
        found.discard("epoch")  # Lightning's val_acc_epoch is the score of a whole validation
    return _NOT_A_SCORE.isdisjoint(found) and not is_other


def _place(name: str, is_own: bool) -> tuple[tuple[str, ...], tuple[int, ...]]:
    run, key = split_run(name)  # a run's number is not a task's
    own = OWN_TAG.fullmatch(key) if is_own else None
    pattern, numbers = ((own[1], "task", "#"), (int(own[2]),)) if own else numbering(key)
    return (run,) * bool(run) + pattern, numbers


def _readings(source: Source, names: list[str]) -> list[_Reading]:
    return _by_pattern(names, own={name for name in names if is_own_tag(source, name)})


def _by_pattern(names: list[str], own: set[str]) -> list[_Reading]:
    found: defaultdict[tuple[str, ...], list[tuple[tuple[int, ...], str]]] = defaultdict(list)
    for name in names:
        pattern, numbers = _place(name, name in own)
        found[pattern].append((numbers, name))
    return [
        _Reading(pattern, [numbers for numbers, _ in sorted(members)], [name for _, name in sorted(members)])
        for pattern, members in found.items()
    ]


def _rank(reading: _Reading, lower_is_better: bool) -> int:
    """How surely these are the tasks' scores; 0 is best."""
    name = reading.names[0]
    pattern = set(numbering(split_run(name)[1])[0])
    is_wanted = is_lower_better(name) if lower_is_better else metric_of(name) == "accuracy"
    is_numbered = "#" in pattern
    if is_numbered and (is_wanted or pattern <= _PLAIN):
        return 1 if is_summary(name) else 0
    may_count_tasks = len(reading.names) > 1 and reading.first_number in (0, 1) and metric_of(name) is None
    if (is_wanted and not is_summary(name)) or (is_numbered and pattern & TASK_WORDS) or may_count_tasks:
        return 2
    return 3 if is_wanted or is_numbered or metric_of(name) is None else 4


def _best(source: Source, readings: list[_Reading], options: Options) -> _Reading:
    ranks = [_rank(reading, options.lower_is_better) for reading in readings]
    top = min(ranks, default=0)
    best = [reading for reading, rank in zip(readings, ranks, strict=True) if rank == top]
    if not best:
        _refuse(source, "has no column that looks like a task's score", f"it has {listed(source.names)}")
    if len(best) == 1 and not best[0].numbers[0] and (metric := metric_of(best[0].names[0])):
        # Beside an average, a column without a number may well follow whichever task is being trained.
        best = [one for one in readings if metric_of(one.names[0]) == metric]
        unnamed = [one for one in readings if metric_of(one.names[0]) is None]
        if len(unnamed) > 1 and _is_mean(source, best[0].names[0], [one.names[0] for one in unnamed]):
            best += unnamed
    if len(best) > 1:
        _refuse_readings(source, best, options)
    return best[0]


def _unnumbered(reading: _Reading, readings: list[_Reading]) -> str | None:
    """`acc` for `acc_1` or `acc/dataloader_idx_0`."""
    stem = [word for word in reading.pattern if word != "#"]
    stems = (stem, [word for word in stem if word not in TASK_WORDS])
    return next((one.names[0] for one in readings if one is not reading and list(one.pattern) in stems), None)


def _with_unnumbered(source: Source, reading: _Reading, readings: list[_Reading], options: Options) -> list[str]:
    """The reading's names, after that of a first task which has no number."""
    names, first, bare = reading.names, reading.first_number, _unnumbered(reading, readings)
    if "#" not in reading.pattern and len(names) == 1:
        return names
    if bare and first == 2:
        return [bare, *names]
    if first not in (0, 1):
        _refuse(source, "does not number its tasks one by one from 0 or 1", f"it has {listed(names)}")
    # "Task 1" is the first task, but `acc_1` may be the second.
    may_follow = first == 1 and {"task", "t"}.isdisjoint(reading.pattern)
    if not (bare and may_follow) or _ends_before(source, bare, names[0]) or _is_mean(source, bare, names):
        return names
    if len(options.switches or ()) < len(names):
        _refuse_readings(source, [replace(reading, names=[bare, *names]), reading], options)
    return [bare, *names]


def _check_none_left_out(source: Source, chosen: _Reading, readings: list[_Reading], options: Options) -> None:
    """With more tasks than columns, a column without a number, such as `base_acc`, may be the first task's."""
    names = chosen.names
    if "#" not in chosen.pattern or len(options.switches or ()) < len(names):
        return
    for name in (one.names[0] for one in readings if "#" not in one.pattern):
        is_like_them = metric_of(name) in (metric_of(names[0]), metric_of(names[0]) or "accuracy")
        if not is_like_them or name in names or is_summary(name):
            continue
        if not (_ends_before(source, name, names[0]) or _is_mean(source, name, names)):
            _refuse_readings(source, [replace(chosen, names=[name, *names]), chosen], options)


def _with_beginning(source: Source, names: list[str], readings: list[_Reading]) -> Source:
    """Lightning adds no number to a name while there is only one loader, so the first task's curve has two names."""
    reading = next((one for one in readings if one.names[0] == names[0] and one.first_number in (0, 1)), None)
    bare = _unnumbered(reading, readings) if reading else None
    if bare is None or bare in names or not _ends_before(source, bare, names[0]):
        return source
    whole = concatenate([source.read(bare), source.read(names[0])])
    return replace(source, read=lambda name: whole if name == names[0] else source.read(name))


def _ends_before(source: Source, earlier: str, later: str) -> bool:
    first, second = source.read(earlier).rows, source.read(later).rows
    return bool(len(first) and len(second) and first[-1] < second[0])


def _is_mean(source: Source, name: str, others: list[str]) -> bool:
    """Whether a column is, at every step, the mean of the others or of the first two or more of them."""
    own, *parts = (source.read(one) for one in (name, *others))
    steps = reduce(np.intersect1d, (part.steps for part in parts), own.steps)
    values = on_steps(own, steps)[:, None]
    means = np.column_stack([on_steps(part, steps) for part in parts]).cumsum(axis=1) / np.arange(1, len(parts) + 1)
    fits = np.isclose(values, means, rtol=0, atol=1e-3 * abs(values).max(initial=0))  # as rounded in a file
    return bool(fits.any(axis=1).all() and fits[-1:, 1:].any())


def _check_not_averaged(source: Source, names: list[str]) -> None:
    for name in names:
        low, high = source.find(f"{name}__MIN"), source.find(f"{name}__MAX")
        if low and high and not np.array_equal(source.read(low).values, source.read(high).values):
            raise InputError(
                f"W&B averaged {name!r} over steps or runs, which hides the gap's depth: its __MIN and __MAX differ. "
                "Export one run's full history, or name the columns with --columns to measure the averages."
            )


def _refuse_readings(source: Source, readings: list[_Reading], options: Options) -> NoReturn:
    choices = "; or ".join(map(str, readings[:3])) + f"; or {len(readings) - 3} more" * (len(readings) > 3)
    has_losses = not options.lower_is_better and any(is_lower_better(one.names[0]) for one in readings)
    hint = " (a loss or an error also needs --lower-is-better)" * has_losses
    _refuse(source, "does not say which columns are the tasks, in which order", f"it has {choices}{hint}")


def _refuse(source: Source, problem: str, choices: str) -> NoReturn:
    raise InputError(f"{source.path} {problem}. Name them with --columns, first task first; {choices}.")
