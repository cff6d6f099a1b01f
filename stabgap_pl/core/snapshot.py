"""Keeping a model as it is now, so that an update can be scored once it is past."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from stabgap_pl.core.model_state import TensorCopies, refill, size_of
from stabgap_pl.core.torch_internals import own_tensors

_MOST_BUFFER_BYTES = 2**24  # anything larger is a store of samples, not part of what computes a prediction
_CONTAINERS = frozenset({dict, OrderedDict, list, set})


class Snapshot:
    """A model's weights, buffers, submodules and plain attributes.

    Predictions may also depend on `others`: of an object, its attributes are kept; of a function, the outside
    variables that it names.
    """

    def __init__(self, model: nn.Module, others: Iterable[Any] = ()) -> None:
        self.model = model
        self._cells: list[CellType] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        values: list[Any] = [model]
        for other in others:
            values += self._variables_of(other)
        values += [item for value in values if type(value) is list and len(value) < 1000 for item in value]
        parts = [part for value in values if isinstance(value, nn.Module) for part in value.modules()]
        weights: list[Tensor] = []
        for part in parts:
            own_weights, own_buffers = own_tensors(part)
            weights += own_weights
            values += (vars(part), *vars(part).values(), *own_buffers)
        self._containers = [value for value in values if type(value) in _CONTAINERS]
        small = [one for one in values if type(one) is Tensor and size_of(one) <= _MOST_BUFFER_BYTES]
        self._tensors = weights + small
        self._then = self._read()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, all is as it was then."""
        now = self._read()
        try:
            self._write(*self._then)
            yield
        finally:
            self._write(*now)

    def _read(self) -> tuple[list[Any], list[Any], list[Any], TensorCopies]:
        return (
            [cell.cell_contents for cell in self._cells],
            [space[name] for space, name in self._globals],
            [container.copy() for container in self._containers],
            TensorCopies(self._tensors),
        )

    def _write(self, cells: list[Any], variables: list[Any], contents: list[Any], tensors: TensorCopies) -> None:
        for cell, value in zip(self._cells, cells, strict=True):
            cell.cell_contents = value
        for (space, name), value in zip(self._globals, variables, strict=True):
            space[name] = value
        for container, content in zip(self._containers, contents, strict=True):
            refill(container, content)
        tensors.restore()

    def _variables_of(self, other: Any) -> list[Any]:
        if isinstance(other, MethodType):
            return self._variables_of(other.__self__)
        if isinstance(other, partial):
            return [*other.args, *other.keywords.values(), *self._variables_of(other.func)]
        if not isinstance(other, FunctionType):
            return [other, vars(other), *vars(other).values()] if hasattr(other, "__dict__") else []
        values = list(other.__defaults__ or ())
        for cell in other.__closure__ or ():
            with suppress(ValueError):  # one that has no value yet
                values.append(cell.cell_contents)
                self._cells.append(cell)
        for name in _names_in(other.__code__) & other.__globals__.keys():
            values.append(other.__globals__[name])
            self._globals.append((other.__globals__, name))
        return values


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
