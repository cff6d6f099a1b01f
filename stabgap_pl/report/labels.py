"""Short names for settings, from the values that tell them apart."""

import json
from collections import Counter
from pathlib import Path
from typing import Any


def short_key(key: str) -> str:
    """
    >>> short_key("model.optimizer.init_args.lr"), short_key("model.lr_scheduler.class_path"), short_key("gap.window")
    ('lr', 'lr_scheduler', 'window')
    """
    return key.removesuffix(".class_path").rpartition(".")[2]


def describe_values(values: dict[str, Any]) -> str:
    short = Counter(map(short_key, values))
    names = [short_key(key) if short[short_key(key)] == 1 else key.replace(".init_args", "") for key in values]
    return ", ".join(_describe_pair(name, key, value) for name, (key, value) in zip(names, values.items(), strict=True))


def _describe_pair(name: str, key: str, value: Any) -> str:
    if key == "base":
        return Path(str(value)).stem
    return str(value) if key == "run" else f"{name}={describe_value(value, key)}"


def describe_value(value: Any, key: str = "") -> str:
    if isinstance(value, dict) and "class_path" in value:
        arguments = describe_values(value.get("init_args") or {})
        return describe_value(value["class_path"], "class_path") + (f"({arguments})" if arguments else "")
    if isinstance(value, list):
        return f"[{', '.join(map(describe_value, value))}]"
    if isinstance(value, str):
        return value.rpartition(".")[2] if key.endswith("class_path") else value
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, default=str)
