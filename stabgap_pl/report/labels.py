"""Short names for settings, from the values that tell them apart."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.report.groups import Group
from stabgap_pl.storage.configs import CONFIG_SUFFIXES
from stabgap_pl.storage.files import LOGS_FOLDER
from stabgap_pl.storage.identity import CONTENT_OF, canonical
from stabgap_pl.storage.sweeps import ROW_KEY

FOLDER_KEY = "folder"
_MOST_NAMES_IN_AN_ERROR = 6

Values = dict[str, Any]


def find_by_label(option: str, text: str, *namings: Mapping[Group, str]) -> Group:
    """A whole label wins over a whole word in it, and that over any part: lr=0.1 does not mean lr=0.15."""
    for fits in (str.__eq__, _has_word, str.__contains__):
        for names in namings:
            found = [group for group, name in names.items() if fits(name, text)]
            if len(found) == 1:
                return found[0]
            if found:
                raise InputError(
                    f"{option} {text!r} fits {len(found)} settings: {listed(map(namings[0].__getitem__, found))}."
                )
    raise InputError(f"{option} {text!r} is part of no setting's label: {listed(namings[0].values())}.")


def listed(names: Iterable[str]) -> str:
    """The first few, for an error."""
    quoted = [repr(name[:80]) for name in names]
    return ", ".join(quoted[:_MOST_NAMES_IN_AN_ERROR] + ["..."] * (len(quoted) > _MOST_NAMES_IN_AN_ERROR))


def _has_word(name: str, word: str) -> bool:
    """
    >>> [_has_word(name, "ER") for name in ("method=ER", "method=ER(new_weight=1)", "method=ERACE")]
    [True, True, False]
    """
    return bool(re.search(rf"(?<![\w.]){re.escape(word)}(?![\w.])", name))


def label_apart(groups: Sequence[Group]) -> None:
    """Give each group a label that no other of its source and stage has, spelled out only as far as that takes."""

    def alike(group: Group) -> tuple[str, bool, str]:
        return group.source, group.stage == "rerun", group.label

    for group in groups:
        name = group.values.get(ROW_KEY) if group.stage == "grid" else None
        group.label = name or describe_values(group.values) or group.source
    counts, numbers = Counter(map(alike, groups)), Counter[tuple[str, bool, str]]()
    for group in groups:
        if counts[alike(group)] > 1 and group.values:
            group.label = ", ".join(f"{key}={json.dumps(value, default=str)}" for key, value in group.values.items())
        numbers[alike(group)] += 1
        group.label += f" ({numbers[alike(group)]})" if numbers[alike(group)] > 1 else ""


def distinguishing_values(settings: Sequence[Values]) -> list[Values]:
    """Of each setting, the values in which another differs. A class's arguments count only within that class.

    >>> distinguishing_values([{"a": 1, "b": 2}, {"a": 1, "b": 3, "c": 4}, {"a": 1, "b": 3}])
    [{'b': 2}, {'b': 3, 'c': 4}, {'b': 3, 'c': None}]
    """

    def peers(key: str, setting: Values) -> tuple[str, Any]:
        owner, is_argument, _ = key.rpartition(".init_args.")
        is_of_class = is_argument and isinstance(setting.get(f"{owner}.class_path"), str)
        return (f"{owner}.class_path", setting[f"{owner}.class_path"]) if is_of_class else ("", None)

    seen: defaultdict[tuple[str, Any], Counter[str]] = defaultdict(Counter)
    classes = Counter(pair for setting in settings for pair in setting.items() if _is_class(*pair))
    for setting in settings:
        for key, value in setting.items():
            seen[key, peers(key, setting)][canonical(value)] += 1

    def differs(key: str, setting: Values) -> bool:
        values = seen[key, peers(key, setting)]
        is_lacked = values.total() < classes.get(peers(key, setting), len(settings))
        return len(values) > 1 or (is_lacked and not key.startswith(CONTENT_OF))

    return _with_what_is_lacking([{k: v for k, v in one.items() if differs(k, one)} for one in settings])


def _is_class(key: str, value: Any) -> bool:
    return key.endswith(".class_path") and isinstance(value, str)


def _with_what_is_lacking(settings: list[Values]) -> list[Values]:
    """Values that another setting has too, along with more, would also describe that one."""
    by_keys = defaultdict(list)
    for setting in settings:
        by_keys[tuple(setting)].append(setting)

    @cache
    def parts(of_keys: tuple[str, ...], keys: tuple[str, ...]) -> set[str]:
        return {canonical([setting[key] for key in keys]) for setting in by_keys[of_keys]}

    def lacking(setting: Values) -> list[str]:
        wider = (keys for keys in by_keys if setting.keys() < {*keys})
        alike = (keys for keys in wider if canonical([*setting.values()]) in parts(keys, tuple(setting)))
        return [next(key for key in keys if key not in setting) for keys in alike]

    return [setting | dict.fromkeys(lacking(setting)) for setting in settings]


def folder_names(folders: Sequence[Path]) -> list[str]:
    """The parts of their paths in which they differ.

    >>> folder_names([Path("/exp/ewc/lightning_logs/version_0"), Path("/exp/naive/lightning_logs/version_0")])
    ['ewc', 'naive']
    """
    paths = [tuple(part for part in folder.parts if part != LOGS_FOLDER) for folder in folders]
    if len(set(paths)) < len(paths):
        paths = [folder.parts for folder in folders]
    shortest = min(map(len, paths), default=0)
    start = min(_shared_parts(paths), shortest - 1)
    end = min(_shared_parts([path[::-1] for path in paths]), shortest - start - 1)
    return ["/".join(path[start : len(path) - end]) for path in paths]


def _shared_parts(paths: list[tuple[str, ...]]) -> int:
    return len([*takewhile(lambda parts: len({*parts}) == 1, zip(*paths, strict=False))])


def short_key(key: str) -> str:
    """
    >>> short_key("model.optimizer.init_args.lr"), short_key("model.lr_scheduler.class_path"), short_key("gap.window")
    ('lr', 'lr_scheduler', 'window')
    """
    return key if key.startswith(CONTENT_OF) else key.removesuffix(".class_path").rpartition(".")[2]


def describe_values(values: Values) -> str:
    short = Counter(map(short_key, values))
    names = [short_key(key) if short[short_key(key)] == 1 else key.replace(".init_args", "") for key in values]
    return ", ".join(_describe_pair(name, key, value) for name, (key, value) in zip(names, values.items(), strict=True))


def _describe_pair(name: str, key: str, value: Any) -> str:
    if key == "base" and str(value).endswith(CONFIG_SUFFIXES):
        return Path(value).stem
    return str(value) if key in (FOLDER_KEY, ROW_KEY) else f"{name}={describe_value(value, key)}"


def describe_value(value: Any, key: str = "") -> str:
    if isinstance(value, dict) and "class_path" in value:
        arguments = describe_values(value.get("init_args") or {})
        return describe_value(value["class_path"], "class_path") + (f"({arguments})" if arguments else "")
    if isinstance(value, list):
        return f"[{', '.join(map(describe_value, value))}]"
    if isinstance(value, str):
        is_class = key.endswith("class_path") or re.fullmatch(r"([a-z_]\w*\.)+[A-Z]\w*", value)
        return value.rpartition(".")[2] if is_class else value
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, default=str)
