"""One point of a study, and one run of it."""

import json
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from stabgap_pl.storage.configs import flatten
from stabgap_pl.storage.identity import digest

_SCHEDULE_PREFIXES = ("model.optimizer.", "model.lr_scheduler.")


@dataclass(frozen=True)
class Function:
    """The user's own training. Its module is in the working folder, or in `folder`, which is the sweep file's."""

    name: str
    folder: str
    threads: int


@dataclass(frozen=True)
class Setting:
    """A base config with overrides. `values` are the swept ones, by which people know it."""

    base: dict[str, Any]
    overrides: dict[str, Any]
    values: dict[str, Any]
    function: Function | None = None

    @property
    def schedule_overrides(self) -> dict[str, Any]:
        """The overrides of the optimizer's and scheduler's arguments, which grids vary most."""
        return {
            key: value
            for key, value in self.overrides.items()
            if key.startswith(_SCHEDULE_PREFIXES)
            and not key.endswith(("class_path", "init_args"))
            and not self.names("model")
        }

    def names(self, section: str) -> bool:
        """Whether the `model` or the `data` is the user's own."""
        given = self.base.get(section), self.overrides.get(section)
        is_named = any(isinstance(one, str) or (isinstance(one, dict) and "class_path" in one) for one in given)
        return (
            is_named or self.function is not None or f"{section}.class_path" in self.base.keys() | self.overrides.keys()
        )

    @property
    def shared_part(self) -> str:
        """Equal for settings that differ only in the values of their schedule overrides."""
        return digest(in_order([self.base, self.overrides | dict.fromkeys(self.schedule_overrides)]))

    def merged(self) -> dict[str, Any]:
        """Every dotted key that is given, the overrides winning."""
        flat = flatten(self.base)
        for key, value in self.overrides.items():
            is_replaced = not isinstance(value, dict)
            flat = {
                old: kept
                for old, kept in flat.items()
                if not (key.startswith(f"{old}.") and kept is None) and not (is_replaced and old.startswith(f"{key}."))
            }
            flat |= flatten({key: value})
        return flat

    def for_function(self) -> dict[str, Any]:
        """The keys as they were written. A dotted one goes into the mapping that it names, if there is one."""
        setting = deepcopy(self.base)
        for key, value in deepcopy(self.overrides).items():
            owner, rest = setting, key
            while "." in rest and isinstance(owner.get(rest.partition(".")[0]), dict):
                owner, rest = owner[rest.partition(".")[0]], rest.partition(".")[2]
            owner[rest] = value
        return setting

    def without(self, keys: set[str]) -> Setting:
        overrides, values = ({k: v for k, v in own.items() if k not in keys} for own in (self.overrides, self.values))
        return replace(self, overrides=overrides, values=values)


@dataclass(frozen=True)
class Job:
    """One run to make. `expected` is the digest that its full setting had when it was checked."""

    setting: Setting
    seed: int
    name: str
    expected: str


def in_order(value: Any) -> str:
    """The order of a mapping may count: the first of several metrics is the main one."""
    return json.dumps(value, default=str)


def as_arguments(overrides: dict[str, Any]) -> list[str]:
    return [
        f"--{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for key, value in overrides.items()
    ]


def overlaid(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The second's values win, also within mappings. A class that it replaces loses its arguments.

    >>> overlaid({"data": {"name": "a", "split": "test"}}, {"data": {"split": "val"}})
    {'data': {'name': 'a', 'split': 'val'}}
    >>> overlaid({"optimizer.class_path": "SGD", "optimizer.init_args.lr": 1}, {"optimizer": "Adam"})
    {'optimizer': 'Adam'}
    """
    before, after = ({str(key).removesuffix(".class_path"): one[key] for key in one} for one in (first, second))
    replaced = tuple(f"{key}." for key in after if isinstance(before.get(key), str) and before[key] != after[key])
    kept = {key: value for key, value in first.items() if key in second or not f"{key}.".startswith(replaced)}
    inner = [key for key, value in second.items() if isinstance(value, dict) and isinstance(kept.get(key), dict)]
    return kept | second | {key: overlaid(kept[key], second[key]) for key in inner}
