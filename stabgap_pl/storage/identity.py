"""What a run is. `fit` stores the answer, and a resume, a sweep and a report all compare it."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from stabgap_pl.storage.configs import flatten, read_run_config
from stabgap_pl.storage.schemas import Identity, Setting

# The start of the keys that hold a digest of code or data which the config only names.
CONTENT_OF = "content of "
OWN_CODE = f"{CONTENT_OF}stabgap"

# Every other key counts. These decide only where a run is made, what it shows and when it pauses.
_OUTSIDE_THE_SETTING = (
    *("seed_everything", "gap.", "checkpoint.", "data.root"),
    *("threads", "trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("trainer.deterministic", "trainer.benchmark", "trainer.detect_anomaly", "trainer.fast_dev_run"),
    *("trainer.logger", "trainer.log_every_n_steps", "trainer.default_root_dir", "trainer.enable_", "trainer.profiler"),
    *("trainer.max_", "trainer.min_"),
)
_STARTS_OUTSIDE = tuple(key if key.endswith((".", "_")) else f"{key}." for key in _OUTSIDE_THE_SETTING)
_ONLOOKERS = (
    *("ModelCheckpoint", "OnExceptionCheckpoint", "Timer", "LearningRateMonitor", "DeviceStatsMonitor"),
    *("ModelSummary", "RichModelSummary", "TQDMProgressBar", "RichProgressBar"),
)
# With the user's own datamodule, nothing else says how long a run is.
_LENGTH_OF_OWN_DATA = ("trainer.max_epochs", "trainer.max_steps", "trainer.min_epochs", "trainer.min_steps")
# Runs that were stored before a key existed had this value of it. A key whose default is null needs no entry.
LATER_KEYS: Setting = {
    "data.buffer_type": "per_task",
    "data.shuffle_classes": False,
    "data.normalize": False,
    "eval.adaptive": False,
    "eval.task_incremental": False,
    "eval.ignore_index": -100,
    "eval.pretrained_tasks": 0,
}
_FIRST_RESULTS_VERSION = "1"


def is_in_setting(key: str, has_own_data: bool = False) -> bool:
    is_outside = f"{key}.".startswith(_STARTS_OUTSIDE)
    return not is_outside or (has_own_data and key in _LENGTH_OF_OWN_DATA)


def setting_of_config(config: Mapping[str, Any]) -> Setting:
    """The keys of a full config that can change a run's curves. Null ones are left out, as keys yet to be invented are.

    >>> setting_of_config({"data": {"batch_size": 64}, "ema": {"decay": None}, "trainer": {"logger": False}})
    {'data.batch_size': 64}
    """
    given = config.get("trainer", {}).get("callbacks") or []
    callbacks = [one for one in (given if isinstance(given, list) else [given]) if not _only_looks_on(one)]
    trainer = {**config.get("trainer", {}), "callbacks": callbacks or None}
    flat = flatten(for_any_torch(as_json_holds_it({**config, "trainer": trainer})))
    if isinstance(dataset := flat.get("data.dataset"), str):  # a folder may be moved; its digest tells what it holds
        flat["data.dataset"] = PurePath(dataset).name or dataset
    if named_metrics := [key.split(".")[2] for key in flat if key.startswith("eval.metric.")]:
        flat["eval.name"] = flat.get("eval.name") or (None if "class_path" in named_metrics else named_metrics[0])
    return {
        key: value
        for key, value in flat.items()
        if is_in_setting(key, "data.class_path" in flat) and value not in (None, {}, LATER_KEYS.get(key))
    }


def with_setting(folder: Path, metrics: dict[str, Any]) -> dict[str, Any]:
    """`fit` did not always store its setting and seed in the metrics, but its config says them too."""
    config = {} if metrics.get("setting") else read_run_config(folder)
    if not config:
        return metrics
    setting = setting_of_config(config) | {OWN_CODE: _FIRST_RESULTS_VERSION}
    return metrics | {"setting": setting, "run_seed": config["seed_everything"]}


def identity_of(metrics: Mapping[str, Any]) -> Identity:
    """All but the seed that two runs must share for their files to be equal."""
    return {
        "setting": digest(metrics["setting"]),
        "environment": metrics["environment"],
        "window": metrics["window"],
        "smoothing": metrics["smoothing"],
    }


def contents_of(setting: Setting) -> dict[str, str]:
    return {key: str(value) for key, value in setting.items() if key.startswith(CONTENT_OF)}


def for_any_torch(config: Any) -> Any:
    """Without `verbose`, which torch's schedulers took until 2.6."""
    if isinstance(config, list):
        return [*map(for_any_torch, config)]
    if not isinstance(config, dict):
        return config
    if str(config.get("class_path")).startswith("torch.optim.") and "init_args" in config:
        config = config | {"init_args": {key: value for key, value in config["init_args"].items() if key != "verbose"}}
    return {key: for_any_torch(value) for key, value in config.items()}


def differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()[:16]


def canonical(value: Any) -> str:
    """Equal for equal values, such as 1 and 1.0, or two mappings in different order."""
    plain = json.loads(json.dumps(value, default=str), parse_float=_whole_if_possible)
    return json.dumps(plain, sort_keys=True)


def _whole_if_possible(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


def _only_looks_on(callback: Any) -> bool:
    path = str(callback.get("class_path")) if isinstance(callback, dict) else ""
    return path.startswith("lightning.pytorch.") and path.rpartition(".")[2] in _ONLOOKERS


def as_json_holds_it(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str), parse_constant=str)
