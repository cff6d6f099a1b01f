"""Random generators that a user's object holds. Training may draw from them, so evaluation gets stand-ins."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Slot = tuple[dict[str, Any], str]  # an object's attributes, and the name of one

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_EXACT_KINDS = frozenset(_KINDS)
_DEPTH = 5  # a Subset of a ConcatDataset of datasets with composed transforms
_LONGEST_LIST = 200  # a longer one holds samples


def slots_of(attributes: dict[str, Any]) -> list[Slot]:
    """A `generator` that is None counts too, since the first call may fill it."""
    return [
        (attributes, name)
        for name, value in attributes.items()
        if type(value) in _EXACT_KINDS or (value is None and name == "generator")
    ]


def slots_within(*roots: Any) -> list[Slot]:
    """Those of the objects, and of what they wrap."""
    found: list[Slot] = []
    seen, level = set[int](), list(roots)
    for _ in range(_DEPTH):
        inner: list[Any] = []
        for one in (getattr(one, "__self__", one) if callable(one) else one for one in level):
            if id(one) in seen or isinstance(one, type | torch.Tensor):
                continue
            seen.add(id(one))
            if isinstance(one, list | tuple) and len(one) <= _LONGEST_LIST:
                inner += one
            elif type(attributes := getattr(one, "__dict__", None)) is dict:
                found += slots_of(attributes)
                inner += attributes.values()
        level = inner
    return found


def stand_in(slots: Iterable[Slot], seed: int) -> None:
    """Replace each by a new one of its kind. torch's start from their own seed, as a generator made just now would."""
    for attributes, name in slots:
        own = attributes[name]
        if isinstance(own, torch.Generator):
            attributes[name] = torch.Generator(own.device).manual_seed(own.initial_seed())
        elif isinstance(own, _KINDS):
            attributes[name] = (np.random.default_rng if isinstance(own, np.random.Generator) else type(own))(seed)


@contextmanager
def standing_in(slots: list[Slot], seed: int) -> Iterator[None]:
    own = [attributes[name] for attributes, name in slots]
    try:
        stand_in(slots, seed)
        yield
    finally:
        for (attributes, name), generator in zip(slots, own, strict=True):
            attributes[name] = generator
