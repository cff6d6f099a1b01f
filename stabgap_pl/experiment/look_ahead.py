"""What must be known of the arguments before they are parsed, because it decides the parser's defaults."""

from argparse import ArgumentParser
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from stabgap_pl.experiment.checkpoints import SavedRun
from stabgap_pl.storage.configs import flatten, read_config, with_named_configs

Given = dict[str, list[Any]]

_STEPS, _EPOCHS = "data.steps_per_task", "data.epochs_per_task"


def look_ahead(args: list[str], base: dict[str, Any]) -> tuple[Given, SavedRun | None]:
    """Every value that the user gives each key, and the checkpoint."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", nargs="?", default=[])
    parser.add_argument("--ckpt_path", nargs="?")
    known, others = parser.parse_known_args(args)
    files = (Path(path).expanduser() for path in known.config if path)
    configs = [base, *(with_named_configs(read_config(path), path.parent) for path in files)]
    for argument, following in pairwise([*others, ""]):
        key, has_value, value = argument.removeprefix("--").partition("=")
        if argument.startswith("--"):
            configs.append(with_named_configs({key: _parsed(value if has_value else following)}, Path()))
    given: Given = defaultdict(list)
    for config in (flatten(config, depth=3) for config in configs):
        if _STEPS in config and _EPOCHS not in config:  # of these two lengths, the later one wins
            given[_EPOCHS].append(None)
        for key, value in config.items():
            given[key].append(value)
    ckpt_path = given.get("ckpt_path", [None])[-1] if known.ckpt_path is None else known.ckpt_path
    return given, None if ckpt_path in (None, "null") else SavedRun.read(Path(str(ckpt_path)).expanduser())


def last_arguments(given: Given) -> list[str]:
    """What follows from the others, and must come after them."""
    return [f"--{_EPOCHS}=null"] if given.get(_EPOCHS, [0])[-1] is None else []


def names_class(section: str, given: Given, saved: SavedRun | None) -> bool:
    """Whether `model` or `data` is a class of the user's choice."""
    is_named = f"{section}.class_path" in given or any(isinstance(value, str) for value in given.get(section, ()))
    return is_named or (saved is not None and "class_path" in saved.config[section])


def names_other_optimizer(given: Given) -> bool:
    named = (*given.get("model.optimizer", ()), *given.get("model.optimizer.class_path", ()))
    return any(name not in ("SGD", "torch.optim.SGD", "torch.optim.sgd.SGD") for name in named)


def _parsed(text: str) -> Any:
    with suppress(yaml.YAMLError, ValueError, RecursionError):  # the parser proper reports it
        return yaml.safe_load(text)
    return text
