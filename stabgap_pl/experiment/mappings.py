"""Flags that reach into an argument which is a mapping, such as `--model.init_args.options.optimizer.lr 0.1`.

The parser would take such a value for text, and drop the mapping's other keys. So it is given the whole mapping.
"""

from contextlib import suppress
from functools import reduce
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace

from stabgap_pl.errors import InputError
from stabgap_pl.experiment.look_ahead import Argument


def parse(parser: ArgumentParser, arguments: list[Argument]) -> Namespace:
    def parsed(some: list[Argument]) -> Namespace:
        config: Namespace = parser.parse_args([word for argument in some for word in argument.words])
        return config

    # Printing the config ends the program, so that waits until it is right.
    printing = [one for one in arguments if one.key == "print_config"]
    arguments = [one for one in arguments if one not in printing]
    try:
        config = parsed(arguments)
    except InputError:
        if not printing:
            raise
        return parsed([*arguments, *printing])  # which shows a config that still lacks a required value
    places = [_place_in_mapping(config, one.key) for one in arguments]
    if not (any(places) or printing):
        return config
    others = [one for one, place in zip(arguments, places, strict=True) if not place]
    earlier: Any = {}
    with suppress(InputError):  # without those flags, a required mapping may be missing
        earlier = yaml.safe_load(parser.dump(parsed(others)))
    wholes: dict[str, Any] = {}
    for argument, place in zip(arguments, places, strict=True):
        if place:
            name, inner = place
            before = wholes.get(name) or reduce(lambda part, key: (part or {}).get(key), name.split("."), earlier)
            wholes[name] = _with_value(before, inner, argument.value)
    return parsed([*others, *(Argument.of(name, whole) for name, whole in wholes.items()), *printing])


def _place_in_mapping(config: Namespace, key: str) -> tuple[str, list[str]] | None:
    """The argument's full name, and the keys within it."""
    part: Any = config
    names, rest = list[str](), key.split(".")
    while rest and isinstance(part, Namespace):
        name = rest.pop(0) if rest[0] in vars(part) else "init_args"
        if name not in vars(part):
            return None
        part = vars(part)[name]
        names.append(name)
    is_mapping = isinstance(part, dict) or type(part).__name__ == "NestedArg"
    return (".".join(names), rest) if rest and is_mapping else None


def _with_value(mapping: Any, keys: list[str], value: Any) -> Any:
    """
    >>> _with_value({"a": {"b": 1, "c": 2}}, ["a", "b"], 3), _with_value(None, ["a"], 1)
    ({'a': {'b': 3, 'c': 2}}, {'a': 1})
    """
    if not keys:
        return value
    known = mapping if isinstance(mapping, dict) else {"class_path": mapping} if keys[0] == "init_args" else {}
    if "class_path" in known and keys[0] not in ("class_path", "init_args"):
        keys = ["init_args", *keys]
    return known | {keys[0]: _with_value(known.get(keys[0]) or {}, keys[1:], value)}
