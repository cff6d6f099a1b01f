"""Bringing values from the device to the host in one transfer, since each transfer waits for the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Readout:
    """Collects tensors, and tuples and lists of them. The first that is asked for brings all the others along."""

    def __init__(self) -> None:
        self._waiting: list[list[Any]] = []

    def later[Value](self, value: Value) -> Callable[[], Value]:
        slot: list[Any] = [value]
        if all(tensor.is_cpu for tensor in tensors_in(value)):
            return lambda: value
        self._waiting.append(slot)

        def read() -> Value:
            if any(slot is waiting for waiting in self._waiting):
                self._read_all()
            return slot[0]  # type: ignore[no-any-return]

        return read

    def _read_all(self) -> None:
        slots, self._waiting = self._waiting, []
        away = [tensor for tensor in tensors_in(slots) if not tensor.is_cpu]
        copies = dict(zip(map(id, away), in_one_transfer(away), strict=True))
        for slot in slots:
            slot[0] = _replaced(slot[0], copies)


def in_one_transfer(tensors: list[Tensor]) -> list[Tensor]:
    """Copies on the CPU. They travel as bytes, so that each keeps its type.

    >>> in_one_transfer([torch.tensor([True, False]), torch.tensor(0.5), torch.tensor([[1, 2], [3, 4]]).T])
    [tensor([ True, False]), tensor(0.5000), tensor([[1, 3],
            [2, 4]])]
    """
    device = tensors[0].device
    parts = [one.to(device).flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for one in tensors]
    arrived = torch.cat(parts).cpu().split([len(part) for part in parts])
    return [data.clone().view(one.dtype).view(one.shape) for one, data in zip(tensors, arrived, strict=True)]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _replaced(value: Any, copies: dict[int, Tensor]) -> Any:
    if not isinstance(value, list | tuple):
        return copies.get(id(value), value)
    items = [_replaced(item, copies) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
