"""Closing the gap by evaluating a moving average of the weights.

The method is from Soutif-Cormerais, Carta and van de Weijer, "Improving Online Continual Learning
Performance and Stability with Temporal Ensembles", CoLLAs 2023.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from stabgap_pl.errors import InputError
from stabgap_pl.storage.schemas import AverageState, Averaging


class WeightAverage:
    """An exponential moving average of a model's parameters, by name. Buffers are the live model's."""

    def __init__(self, decay: float) -> None:
        if not 0 <= decay < 1:
            raise InputError(f"decay must be at least 0 and below 1, got {decay}.")
        self.decay = float(decay)
        self.updates = 0
        self._averages: dict[str, Tensor] = {}
        self._owners: dict[str, Tensor] = {}
        self._is_behind = False

    @property
    def description(self) -> Averaging:
        return {"by": "stabgap", "decay": self.decay}

    def start_from(self, model: nn.Module) -> None:
        """Count the present weights as the first, for a pretrained model. Otherwise the first update's are."""
        if not self.updates:
            self.note_update()
            self.catch_up(model)

    def note_update(self) -> None:
        """The weights have moved. Until `catch_up` they may move further, so what uses the average works on a copy."""
        self._is_behind = True

    def catch_up(self, model: nn.Module) -> None:
        self._follow(model)
        self._averages = self._current(model, in_place=True)
        self.updates, self._is_behind = self.updates + self._is_behind, False

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Within the block, the model computes with the average. No live value is copied or written."""
        self._follow(model)
        averages = self._current(model) if self.updates else {}
        swapped = [(p, p.data, averages[name]) for name, p in _averaged_parameters(model).items() if averages]
        try:
            for parameter, _, average in swapped:
                parameter.data = average
            yield
        finally:
            for parameter, live, _ in swapped:
                parameter.data = live

    def averaged_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """`model.state_dict()` with the averaged weights, to save or to load into another instance."""
        with self.applied(model):
            return {k: v.clone() if isinstance(v, Tensor) else v for k, v in model.state_dict().items()}

    def state_dict(self, model: nn.Module | None) -> AverageState:
        averages = self._averages if model is None else self._current(model)
        return {"averages": {k: v.clone() for k, v in averages.items()}, "updates": self.updates + self._is_behind}

    def load_state_dict(self, state: AverageState) -> None:
        with torch.inference_mode(False):
            self._averages = {name: average.clone() for name, average in state["averages"].items()}
        self.updates, self._is_behind, self._owners = state["updates"], False, {}

    def _current(self, model: nn.Module, in_place: bool = False) -> dict[str, Tensor]:
        if not self._is_behind:
            return self._averages
        self._follow(model)
        live = {name: parameter.detach() for name, parameter in _averaged_parameters(model).items()}
        if not self.updates:
            return {name: value.clone() for name, value in live.items()}
        averages = self._averages if in_place else {name: value.clone() for name, value in self._averages.items()}
        get_ema_multi_avg_fn(self.decay)([averages[name] for name in live], list(live.values()), None)
        return averages

    def _follow(self, model: nn.Module) -> None:
        """Take in parameters that were added, renamed, widened or moved."""
        live = _averaged_parameters(model)
        owners = self._owners
        if _layout(live) == _layout(self._averages):
            self._owners = live
            return
        if any(parameter.element_size() < 4 for parameter in live.values()):
            raise InputError("An average of 16-bit weights would round its updates away. Use a mixed precision.")
        with torch.inference_mode(False):
            averages = {name: parameter.detach().clone() for name, parameter in live.items()}
            names = {id(parameter): name for name, parameter in live.items()}  # pruning and wrapping rename them
            moved = {names[id(owner)]: self._averages[name] for name, owner in owners.items() if id(owner) in names}
            replaced = {name: one for name, one in self._averages.items() if id(owners.get(name)) not in names}
            for name, earlier in (replaced | moved).items():
                if name in averages and earlier.ndim == averages[name].ndim:  # a widened head keeps its old rows
                    shared = tuple(slice(min(sizes)) for sizes in zip(earlier.shape, averages[name].shape, strict=True))
                    averages[name][shared] = earlier[shared]
        self._averages, self._owners = averages, live


def _averaged_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.is_floating_point()}


def _layout(tensors: dict[str, Tensor]) -> list[Any]:
    return [(name, tensor.shape, tensor.device, tensor.dtype) for name, tensor in tensors.items()]
