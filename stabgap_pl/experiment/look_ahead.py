"""What must be known of the arguments before they are parsed, because it decides the parser's defaults."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stabgap_pl.experiment.checkpoints import SavedRun
from stabgap_pl.storage.configs import flatten, parse_yaml, read_config, with_named_configs

_STEPS, _EPOCHS, _METHOD = "data.steps_per_task", "data.epochs_per_task", "model.method"


@dataclass(frozen=True)
class Argument:
    """One option of the command line, as its `words`. `values` has the dotted keys that it gives."""

    words: list[str]
    key: str = ""
    value: Any = None
    values: dict[str, Any] | None = None

    @classmethod
    def of(cls, key: str, value: Any) -> Argument:
        return cls([f"--{key}={json.dumps(value, default=str)}"], key, value)


class Arguments:
    """The command line, after a `base` config.

    Attributes:
        in_order: With what follows from some of them put in between.
        given: Every value that the user gives each key.
    """

    def __init__(self, args: list[str], base: dict[str, Any]) -> None:
        self.in_order: list[Argument] = []
        self.given: defaultdict[str, list[Any]] = defaultdict(list)
        self._method = ""
        first = [Argument(Argument.of("config", base).words, values=flatten(base, depth=3))] if base else []
        for argument in (*first, *_split(args)):
            self.in_order += [*self._resets_before(argument.values or {}), argument]
            for key, value in (argument.values or {}).items():
                self.given[key].append(value)
        path = self.given.get("ckpt_path", [None])[-1]
        self.saved_run = None if path is None else SavedRun.read(Path(str(path)).expanduser())

    def names_class(self, section: str) -> bool:
        """Whether `model` or `data` is a class of the user's choice."""
        is_named = f"{section}.class_path" in self.given or any(isinstance(v, str) for v in self.given.get(section, ()))
        return is_named or (self.saved_run is not None and "class_path" in self.saved_run.config[section])

    def names_other_optimizer(self) -> bool:
        named = (*self.given.get("model.optimizer", ()), *self.given.get("model.optimizer.class_path", ()))
        return any(name not in ("SGD", "torch.optim.SGD", "torch.optim.sgd.SGD") for name in named)

    def _resets_before(self, values: dict[str, Any]) -> Iterator[Argument]:
        if _STEPS in values and _EPOCHS in self.given:  # of these two lengths, the later one wins
            yield Argument.of(_EPOCHS, None)
        if isinstance(method := values.get(f"{_METHOD}.class_path", values.get(_METHOD)), str):
            # The parser would hand on arguments of the same name, but one method's strength is not another's.
            if self._method and not _are_one_class(self._method, method):
                yield Argument.of(_METHOD, None)
            self._method = method


def _are_one_class(first: str, second: str) -> bool:
    return first == second or first.endswith(f".{second}") or second.endswith(f".{first}")


def _split(args: list[str]) -> Iterator[Argument]:
    waiting = args[::-1]
    while waiting:
        words = [waiting.pop()]
        name, has_value, text = words[0].partition("=")
        if not (has_value or name in ("-h", "--help", "--print_config")) and waiting and waiting[-1][:2] != "--":
            words.append(text := waiting.pop())
        if name in ("-c", "--config") and text:
            path = Path(text).expanduser()
            yield Argument(words, values=flatten(with_named_configs(read_config(path), path.parent), depth=3))
        elif name.startswith("--") and name != "--config":
            key, value = name[2:], text if name == "--ckpt_path" and text != "null" else _parsed(text)
            yield Argument(words, key, value, flatten(with_named_configs({key: value}, Path()), depth=3))
        else:
            yield Argument(words)


def _parsed(text: str) -> Any:
    with suppress(yaml.YAMLError, ValueError, RecursionError):  # the parser proper reports it
        return parse_yaml(text)
    return text
