"""Saving whatever a method holds, without its author's help."""

import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from stabgap_pl.core.torch_internals import hook_count
from stabgap_pl.errors import InputError
from stabgap_pl.methods.base import Method
from stabgap_pl.storage.schemas import MethodState


def live_objects(method: Method, network: nn.Module, **others: object) -> dict[str, object]:
    """What a resumed run makes for itself, by name. A method's references to these stay references."""
    parts = (*network.named_modules(), *network.named_parameters(), *network.named_buffers())
    return {"method": method, **{f"network.{name}": part for name, part in parts}, **others}


def save_state(method: Method, network: nn.Module, live: dict[str, object]) -> MethodState:
    """Tensors are kept outside the pickle, so that a checkpoint still loads on any device with `weights_only=True`."""
    attributes: dict[str, Any] = method.__getstate__() or {}  # type: ignore[assignment]
    pickler, unsaved = _Pickler(live), None
    if not pickler.takes(attributes):
        unsaved = next((name for name, value in attributes.items() if not _Pickler(live).takes(value)), "")
        (pickler := _Pickler(live)).takes({})
    return {
        "pickled": torch.frombuffer(pickler.file.getbuffer(), dtype=torch.uint8).clone(),
        "tensors": pickler.tensors,
        "unsaved": unsaved,
        "frozen": [name for name, weights in network.named_parameters() if not weights.requires_grad],
        "in_eval_mode": [name for name, module in network.named_modules() if not module.training],
        "hooks": hook_count(network),
    }


def load_state(
    state: MethodState, method: Method, network: nn.Module, live: dict[str, object], device: torch.device
) -> None:
    kind = type(method).__name__
    if state["unsaved"] is not None:
        raise InputError(f"This run cannot be resumed. {why_unsaved(method, state['unsaved'])}")
    if state["hooks"] != hook_count(network):
        raise InputError(
            f"This run cannot be resumed, since the network has lost hooks. Register them in {kind}.setup."
        )
    attributes = _Unpickler(state, live, device).load()
    getattr(method, "__setstate__", vars(method).update)(attributes)
    for name, weights in network.named_parameters():
        weights.requires_grad_(name not in state["frozen"])
    for name, module in network.named_modules():
        module.training = name not in state["in_eval_mode"]


def why_unsaved(method: Method, attribute: str) -> str:
    return f"{type(method).__name__}.{attribute} cannot be pickled. Leave it out in a __getstate__ method."


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, live: dict[str, object]) -> None:
        self.file, self.tensors = io.BytesIO(), list[Tensor]()
        super().__init__(self.file)
        self._references: dict[int, tuple[Any, ...]] = {id(part): ("live", name) for name, part in live.items()}
        self._views = {_place(part): name for name, part in live.items() if isinstance(part, Tensor) and part.numel()}
        self._referred: list[Tensor] = []  # alive, so that no other object takes their ids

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


class _Unpickler(pickle.Unpickler):
    def __init__(self, state: MethodState, live: dict[str, Any], device: torch.device) -> None:
        super().__init__(io.BytesIO(state["pickled"].cpu().numpy().tobytes()))
        self._tensors, self._live, self._device = state["tensors"], live, device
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
