"""Reading the YAML files that users write, and addressing their keys by dotted name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_CONFIG_BYTES, check_count

CONFIG_ENCODING = "utf-8-sig"
# The keys, or key prefixes, that decide a run's curves.
RESULT_KEYS = (
    *("seed_everything", "model.", "data.", "eval.", "scheduler_reset.", "ema."),
    *("trainer.precision", "trainer.accumulate_grad_batches", "trainer.gradient_clip_", "trainer.sync_batchnorm"),
)


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would keep the last and silently drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-5 for text.
_StrictLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]*\d[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no config file {path}. `stabgap configs DIR` copies the shipped ones.")
    check_count(f"The size in bytes of {path}", path.stat().st_size, least=0, most=MAX_CONFIG_BYTES)
    try:
        config = yaml.load(path.read_text(CONFIG_ENCODING), _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}.") from error
    except (yaml.YAMLError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a YAML file in UTF-8.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no `key: value` settings.")
    return config


def flatten(config: Mapping[Any, Any], depth: int = 8) -> dict[str, Any]:
    """Dotted keys, down to `depth` levels.

    >>> flatten({"data": {"rotations": [0, 80]}, "seed_everything": 1})
    {'data.rotations': [0, 80], 'seed_everything': 1}
    """
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value and depth > 1:
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value, depth - 1).items()}
        else:
            flat[str(key)] = value
    return flat


def result_settings(config: Mapping[Any, Any]) -> dict[str, Any]:
    """The settings that decide a run's curves, by dotted key."""
    return {key: value for key, value in flatten(config).items() if key.startswith(RESULT_KEYS)}
