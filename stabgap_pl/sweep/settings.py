"""One point of a study, and what identifies its runs."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from stabgap_pl.storage.configs import flatten

_SCHEDULE_PREFIXES = ("model.optimizer.", "model.lr_scheduler.")
_CLASS_KEYS = ("class_path", "model.network", "model.optimizer", "model.lr_scheduler", "trainer.callbacks")


@dataclass(frozen=True)
class Setting:
    """A base config with overrides. `values` are the swept ones, by which people know it."""

    base: dict[str, Any]
    overrides: dict[str, Any]
    values: dict[str, Any]

    @property
    def schedule_overrides(self) -> dict[str, Any]:
        """The overrides of the optimizer's and scheduler's arguments, which grids vary most."""
        return {
            key: value
            for key, value in self.overrides.items()
            if key.startswith(_SCHEDULE_PREFIXES) and not key.endswith(("class_path", "init_args"))
        }

    @property
    def shared_part(self) -> str:
        """Equal for settings that differ only in the values of their schedule overrides."""
        return digest([self.base, self.overrides | dict.fromkeys(self.schedule_overrides)])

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

    def outside_inputs(self) -> set[str]:
        """The class paths and the data set that it names: their content decides results too."""
        merged = self.merged()
        return {*_class_paths(merged), *([str(merged["data.dataset"])] if "data.dataset" in merged else [])}

    def identity(self, environment: dict[str, Any], fingerprints: dict[str, str]) -> str:
        config = {key: value for key, value in self.merged().items() if key != "seed_everything"}
        return digest([config, environment, {name: fingerprints[name] for name in self.outside_inputs()}])


@dataclass(frozen=True)
class Job:
    """One run to make. `name` is its folder's."""

    setting: Setting
    seed: int
    name: str


def as_arguments(overrides: dict[str, Any]) -> list[str]:
    return [
        f"--{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for key, value in overrides.items()
    ]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _class_paths(value: Any, key: str = "") -> list[str]:
    if isinstance(value, dict):
        return [path for inner, item in value.items() for path in _class_paths(item, str(inner))]
    if isinstance(value, list):
        return [path for item in value for path in _class_paths(item, key)]
    return [value] if isinstance(value, str) and key.endswith(_CLASS_KEYS) else []
