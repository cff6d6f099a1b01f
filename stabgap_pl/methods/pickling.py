"""Pickling objects that refer to `live` ones, which a resumed run makes for itself and which are known by name.

Tensors are kept outside the pickle, so that a checkpoint still loads on any device with `weights_only=True`.
"""

import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, live: dict[str, object]) -> None:
        self.file, self.tensors = io.BytesIO(), list[Tensor]()
        super().__init__(self.file)
        self._references: dict[int, tuple[Any, ...]] = {id(part): ("live", name) for name, part in live.items()}
        self._views = {_place(part): name for name, part in live.items() if isinstance(part, Tensor) and part.numel()}
        self._referred: list[Tensor] = []  # alive, so that no other object takes their ids

    @property
    def pickled(self) -> Tensor:
        return torch.frombuffer(self.file.getbuffer(), dtype=torch.uint8).clone()

    def takes(self, value: object) -> bool:
        try:
            self.dump(value)
        except Exception:  # objects refuse in many ways
            return False
        return True

    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        if type(value) in (Tensor, nn.Parameter) and id(value) not in self._references:
            assert isinstance(value, Tensor)
            self._referred.append(value)
            self._references[id(value)] = self._refer_to(value)
        return self._references.get(id(value))

    def _refer_to(self, tensor: Tensor) -> tuple[Any, ...]:
        if name := self._views.get(_place(tensor)):  # as from `weights.data` or `state_dict()`
            return "view", name
        self.tensors.append(tensor.detach())
        is_on_device, is_trained = not tensor.is_cpu, tensor.requires_grad and tensor.is_leaf
        gradient = tensor.grad if is_trained else None
        return "own", len(self.tensors) - 1, is_on_device, isinstance(tensor, nn.Parameter), is_trained, gradient


class Unpickler(pickle.Unpickler):
    def __init__(self, pickled: Tensor, tensors: list[Tensor], live: dict[str, Any], device: torch.device) -> None:
        super().__init__(io.BytesIO(pickled.cpu().numpy().tobytes()))
        self._tensors, self._live, self._device = tensors, live, device
        self._made: dict[int, Tensor] = {}

    def persistent_load(self, reference: tuple[Any, ...]) -> object:
        kind, key, *how = reference
        if kind != "own":
            return self._live[key] if kind == "live" else self._live[key].detach()
        if key not in self._made:
            is_on_device, is_parameter, is_trained, gradient = how
            tensor = self._tensors[key].to(self._device if is_on_device else "cpu")
            self._made[key] = nn.Parameter(tensor, is_trained) if is_parameter else tensor.requires_grad_(is_trained)
            self._made[key].grad = gradient
        return self._made[key]


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.layout == torch.strided else ()
