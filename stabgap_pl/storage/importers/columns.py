"""Deciding which series are the tasks' scores, and in which order."""

import re
from collections import defaultdict

from stabgap_pl.errors import InputError
from stabgap_pl.storage.files import OWN_TAG_PREFIX
from stabgap_pl.storage.importers.source import Origin, Source, words

_NOT_A_SCORE = {"step", "epoch", "lr", "time", "runtime", "timestamp", "train", "training", "hp", "unnamed", "stabgap"}
_OWN_TAG = re.compile(r"([\w-]+?)(?<!_final)/task_(\d+)(_\w+)?")


def find_column(source: Source, *candidates: str) -> str | None:
    """The first of `candidates` that the source has, whatever its letter case and punctuation."""
    for candidate in candidates:
        if candidate in source.names:
            return candidate
        alike = [name for name in source.names if words(name) == words(candidate)]
        if len(alike) == 1:
            return alike[0]
    return None


def is_own_tag(source: Source, name: str) -> bool:
    """Whether the callbacks logged this series, so that it counts updates even in a Lightning logger's file."""
    return find_column(source, f"{OWN_TAG_PREFIX}train_task") is not None and bool(_OWN_TAG.fullmatch(name.lower()))


def choose_columns(source: Source, requested: list[str] | None, lower_is_better: bool) -> list[str]:
    if requested:
        return [find_column(source, name) or _refuse(source, f"has no column {name!r}") for name in requested]
    own = [name for name in source.names if is_own_tag(source, name)]
    tasks = [name for name in source.names if source.origin is Origin.STABGAP and words(name)[:-1] == ["task"]]
    candidates = own or tasks or _plausible_scores(source.names, lower_is_better)
    families: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for name in candidates:
        if place := _place_in_family(name, is_own=bool(own)):
            families[place[0]][place[1]] = name
    if len(families) == 1:
        (family,) = families.values()
        if min(family) <= 1 and max(family) - min(family) + 1 == len(family):
            return [family[number] for number in sorted(family)]
    elif len(candidates) == 1:
        return candidates
    return [_refuse(source, "does not say which columns are the tasks, in which order")]


def check_task_order(source: Source, names: list[str]) -> None:
    """Our own columns say which task they are, so their place in the list must agree."""
    for task, name in enumerate(names, 1):
        place = _place_in_family(name, is_own_tag(source, name))
        if place is not None and place[1] != task:
            raise InputError(f"--columns has {name!r} in the place of task {task}. List the tasks from the first on.")


def _plausible_scores(names: list[str], lower_is_better: bool) -> list[str]:
    # W&B adds __MIN and __MAX to every column of an export.
    names = [name for name in names if _NOT_A_SCORE.isdisjoint(words(name)) and not re.search("(?i)__m(in|ax)$", name)]
    names = [name for name in names if lower_is_better or "loss" not in words(name)]
    telling = ("loss", "err") if lower_is_better else ("acc",)
    return [name for name in names if any(word.startswith(telling) for word in words(name))] or names


def _place_in_family(name: str, is_own: bool) -> tuple[str, int] | None:
    """
    >>> _place_in_family("run-7 - val_acc/dataloader_idx_2", False)
    ('run 7 val acc dataloader idx #', 2)
    """
    if is_own and (match := _OWN_TAG.fullmatch(name.lower())):
        return match[1], int(match[2])
    run, dash, metric = name.rpartition(" - ")  # in a W&B export, a run's number is not a task's
    parts = words(metric)
    numbered = [i for i, part in enumerate(parts) if part.isdecimal() and parts[i - 1] not in ("top", "seed", "run")]
    if not numbered:
        return None
    number, parts[numbered[-1]] = int(parts[numbered[-1]]), "#"
    return " ".join(words(run + dash) + parts), number


def _refuse(source: Source, problem: str) -> str:
    listed = ", ".join(map(repr, source.names[:12])) + (", ..." if source.names[12:] else "")
    raise InputError(f"{source.path} {problem}. Name them with --columns, first task first; it has {listed or 'none'}.")
