"""Reading the YAML files that users write, and addressing their keys by dotted name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_CONFIG_BYTES, check_count
from stabgap_pl.storage.files import CONFIG_FILE

CONFIG_ENCODING = "utf-8-sig"
CONFIG_SUFFIXES = (".yaml", ".yml")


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


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _StrictLoader)


def read_config(path: Path) -> dict[str, Any]:
    config = _read_yaml(path)
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no `key: value` settings.")
    return config


def read_run_config(folder: Path) -> dict[str, Any]:
    """The config of a run of `stabgap fit`; empty if the run is from another program, which may write one too."""
    try:
        config = yaml.load((folder / CONFIG_FILE).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except OSError, yaml.YAMLError:
        return {}
    is_ours = isinstance(config, dict) and {"eval.num_samples", "scheduler_reset.enabled"} <= flatten(config).keys()
    return config if is_ours else {}


def with_named_configs(config: Mapping[str, Any], folder: Path, above: int = 0) -> dict[str, Any]:
    """With the content of each file that stands for a section or a class, as in `eval: eval.yaml`, in its place.

    Such a name is relative to `folder`, or else to the working folder. Deeper keys are arguments, which may be paths.
    """
    if "config" in config and not above:
        raise InputError("A config has the key `config`, but one config cannot include another. Give --config twice.")
    whole = {}
    for key, value in config.items():
        depth, own_folder = above + len(str(key).split(".")), folder
        if depth <= 2 and isinstance(value, str) and value.endswith((*CONFIG_SUFFIXES, ".json")):
            places = (parent / Path(value).expanduser() for parent in (folder, Path()))
            if path := next(filter(Path.is_file, places), None):
                value, own_folder = _read_yaml(path), path.parent
        whole[key] = with_named_configs(value, own_folder, depth) if isinstance(value, dict) and depth < 2 else value
    return whole


def _read_yaml(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no config file {path}. `stabgap configs DIR` copies the shipped ones.")
    check_count(f"The size in bytes of {path}", path.stat().st_size, least=0, most=MAX_CONFIG_BYTES)
    try:
        return parse_yaml(path.read_text(CONFIG_ENCODING))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}.") from error
    except (yaml.YAMLError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a YAML file in UTF-8.") from error


def checked_section(content: Any, name: str, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise InputError(f"{name} must be a mapping with the keys {', '.join(keys)}.")
    for key in content:
        if key not in keys:
            raise InputError(f"{name} has the unknown key {key!r}; it takes {', '.join(keys)}.")
    return {key: value for key, value in content.items() if value is not None}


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
