"""Keeping a model as it is now, so that an update can be scored once it is past."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from stabgap_pl.core.model_state import TensorCopies, refill, size_of
from stabgap_pl.core.torch_internals import own_tensors

# Anything larger is a store of samples, not part of what computes a prediction.
_MOST_BYTES, _MOST_ITEMS = 2**24, 1000
_PLAIN = frozenset({NoneType, bool, int, float, str})
_MISSING = object()


class Snapshot:
    """A model's weights, buffers, submodules and attributes.

    Predictions may also depend on `others`: of an object, its attributes are kept; of a function, the outside
    variables that it names.
    """

    def __init__(self, model: nn.Module, others: Iterable[Any] = ()) -> None:
        self.model = model
        self._cells: list[CellType] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        values = [model, *(value for other in others if other is not None for value in self._variables_of(other))]
        values += [item for value in values if type(value) is list and len(value) < _MOST_ITEMS for item in value]
        self._parts = [part for value in values if isinstance(value, nn.Module) for part in value.modules()]
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray[Any, Any]] = []
        self._containers: list[Any] = [vars(part) for part in self._parts]
        for part in self._parts:
            weights, buffers = own_tensors(part)
            self._tensors += weights
            values += (*vars(part).values(), *buffers)
        self._sort(values)
        self._tensors = [*{id(tensor): tensor for tensor in self._tensors}.values()]
        self._then = self._read()

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()  # it speaks of these very objects, so it means nothing in a copy

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, all is as it was then."""
        now = self._read()
        try:
            self._then()
            yield
        finally:
            now()

    def _sort(self, values: list[Any]) -> None:
        for value in values:
            if type(value) in _PLAIN:
                continue
            if isinstance(value, dict | list | set):
                self._containers.append(value)
                if 0 < len(value) < _MOST_ITEMS:
                    items = value.values() if isinstance(value, dict) else value
                    self._sort([item for item in items if isinstance(item, Tensor | np.ndarray)])
            elif isinstance(value, Tensor):
                self._tensors += [value] if size_of(value) <= _MOST_BYTES else []
            elif isinstance(value, np.ndarray):
                self._arrays += [value] if value.nbytes <= _MOST_BYTES and value.flags.writeable else []
            elif isinstance(value, SimpleNamespace | Namespace) or hasattr(type(value), "__dataclass_fields__"):
                self._containers += [vars(value)] if hasattr(value, "__dict__") else []

    def _read(self) -> Callable[[], None]:
        """A function that writes the present state back."""
        cells = [_content_of(cell) for cell in self._cells]
        variables = [space.get(name, _MISSING) for space, name in self._globals]
        contents = [dict(one) if isinstance(one, dict) else list(one) for one in self._containers]
        arrays, tensors = [array.copy() for array in self._arrays], TensorCopies(self._tensors)
        classes = [_class_of(part) for part in self._parts]

        def write() -> None:
            for cell, value in zip(self._cells, cells, strict=True):
                if value is not _MISSING:
                    cell.cell_contents = value
                elif _content_of(cell) is not _MISSING:
                    del cell.cell_contents
            for (space, name), value in zip(self._globals, variables, strict=True):
                space[name] = value
                if value is _MISSING:
                    del space[name]
            for container, content in zip(self._containers, contents, strict=True):
                if _identities(container) != _identities(content):  # one that is unchanged may be read-only
                    refill(container, content)
            for array, copy in zip(self._arrays, arrays, strict=True):
                array[...] = copy
            for part, (kind, properties) in zip(self._parts, classes, strict=True):
                if type(part) is not kind:
                    part.__class__ = kind
                for name, value in properties.items():
                    setattr(kind, name, value)
            tensors.restore()

        return write

    def _variables_of(self, other: Any) -> list[Any]:
        if isinstance(other, MethodType):
            return self._variables_of(other.__self__) + self._variables_of(other.__func__)
        if isinstance(other, partial):
            return [*other.args, *other.keywords.values(), *self._variables_of(other.func)]
        if not isinstance(other, FunctionType):
            own = [other, vars(other), *vars(other).values()] if type(getattr(other, "__dict__", None)) is dict else []
            call = inspect.getattr_static(other, "__call__", None) if callable(other) else None
            is_users = isinstance(call, FunctionType) and not isinstance(other, nn.Module)
            return own + (self._variables_of(call) if is_users else [])
        function = inspect.unwrap(other)
        if not isinstance(function, FunctionType):
            return self._variables_of(function)
        names = _names_in(function.__code__) & function.__globals__.keys()
        self._cells += function.__closure__ or ()
        self._globals += [(function.__globals__, name) for name in names]
        cells = map(_content_of, function.__closure__ or ())
        return [*(function.__defaults__ or ()), *cells, *(function.__globals__[name] for name in names)]


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _class_of(part: nn.Module) -> tuple[type[nn.Module], dict[str, property]]:
    """A parametrized module has a class of its own, whose properties are its weights."""
    kind = type(part)
    own = vars(kind).items() if kind.__name__.startswith("Parametrized") else ()
    return kind, {name: value for name, value in own if isinstance(value, property)}


def _identities(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [(key, id(value)) for key, value in container.items()]
    return [*map(id, container)]
