"""Putting a model back as it was: after an evaluation, and to score an update that is past."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stabgap_pl.core.torch_internals import buffer_slots, copy_all, edit_count

_ALWAYS_GUARDED_BYTES = 2**18
_MOST_BYTES_TRIED = 2 * 2**30
_MOST_BUFFER_BYTES_KEPT = 2**24  # anything larger is a store of samples, not part of what computes a prediction


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Sets the flags directly: `train()` would unfreeze frozen BatchNorm, and overrides of it may merge weights."""
    in_training = [part for part in model.modules() if part.training]
    try:
        for part in in_training:
            part.training = False
        yield
    finally:
        for part in in_training:
            part.training = True


class _Values:
    """Copies of tensors, to be written back into the memory that they had."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = [tensor for tensor in tensors if _is_writable(tensor)]
        self._memory = [tensor.data for tensor in self.tensors]  # writing through these is hidden from autograd
        self._copies = [memory.clone() for memory in self._memory]
        self._edit_counts = [*map(edit_count, self.tensors)]

    def written(self) -> set[int]:
        """The ids of the tensors that have been written to."""
        found = zip(self.tensors, self._copies, self._edit_counts, strict=True)
        return {id(now) for now, copy, count in found if edit_count(now) != count or not torch.equal(now, copy)}

    def restore(self) -> None:
        for tensor, memory in zip(self.tensors, self._memory, strict=True):
            if tensor.shape != memory.shape or tensor.data_ptr() != memory.data_ptr():
                tensor.data = memory
        copy_all(self._memory, self._copies)


class Snapshot:
    """A model as it is now: its weights, its buffers, its submodules and its plain attributes."""

    def __init__(self, model: nn.Module, earlier: "Snapshot | None" = None) -> None:
        """Also covers what an `earlier` snapshot does, since the user may keep parts that have left the model."""
        self._model = model
        self._parts: list[nn.Module] = [*model.modules(), *(earlier._parts if earlier else ())]
        holders = [holder for part in self._parts for holder in (vars(part), *vars(part).values())]
        self._contents = [(one, one.copy()) for one in holders if type(one) in (dict, OrderedDict, list, set)]
        buffers = (one for part in self._parts for one in _state_of(part) if one.nbytes <= _MOST_BUFFER_BYTES_KEPT)
        tensors = (*model.parameters(), *buffers, *(earlier._values.tensors if earlier else ()))
        self._values: _Values = _Values(list({id(tensor): tensor for tensor in tensors}.values()))

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Within the block, the model is as it was then."""
        present = Snapshot(self._model, earlier=self)
        try:
            self._restore()
            yield self._model
        finally:
            present._restore()

    def _restore(self) -> None:
        for holder, content in self._contents:
            _refill(holder, content)
        self._values.restore()


class Guard:
    """Undoes what a forward pass in evaluation mode does to a model, as a quantisation observer's does.

    Small buffers are always put back. Copying weights and large buffers at each step would be slow, so one evaluation
    after each `watch_everything` finds which of them need it.
    """

    def __init__(self) -> None:
        self._written: set[int] = set()
        self._tries_all = True

    def watch_everything(self) -> None:
        self._tries_all = True

    @contextmanager
    def guarding(self, model: nn.Module) -> Iterator[Callable[[int], None]]:
        """Yields a function that puts the model back, and seeds its own generators, for the next pass."""
        parts = [(part, dict(vars(part)), dict(buffer_slots(part).items())) for part in model.modules()]
        own = [value for _, attributes, buffers in parts for value in (*attributes.values(), *buffers.values())]
        generators = [(one, one.get_state()) for one in own if type(one) is torch.Generator]
        values = _Values(self._guarded(model, [value for value in own if isinstance(value, Tensor)]))

        is_used = False

        def put_back() -> None:
            if self._tries_all:
                self._written |= values.written()
            for part, attributes, buffers in parts:
                # Plain attributes go back with the tensors, since they may describe them, as a cache's length does.
                if self._has_changed(part, attributes, buffers):
                    _refill(vars(part), attributes)
                    _refill(buffer_slots(part), buffers)
            values.restore()

        def begin_pass(seed: int) -> None:
            nonlocal is_used
            if is_used:
                put_back()
            is_used = True
            for generator, _ in generators:
                generator.manual_seed(seed)

        try:
            yield begin_pass
        finally:
            put_back()
            for generator, state in generators:
                generator.set_state(state)
        self._tries_all = False

    def _guarded(self, model: nn.Module, buffers: list[Tensor]) -> list[Tensor]:
        weights = list(model.parameters()) if self._tries_all or self._written else []
        if self._tries_all and sum(map(_size, [*weights, *buffers])) <= _MOST_BYTES_TRIED:
            return [*weights, *buffers]
        small = [tensor for tensor in buffers if _size(tensor) <= _ALWAYS_GUARDED_BYTES]
        return small + [tensor for tensor in (*weights, *buffers) if id(tensor) in self._written]

    def _has_changed(self, part: nn.Module, attributes: dict[str, Any], buffers: dict[str, Any]) -> bool:
        now = (*vars(part).items(), *buffer_slots(part).items())
        if any(isinstance(value, Tensor) and value is not buffers.get(key, attributes.get(key)) for key, value in now):
            return True
        if not self._written:
            return False
        return any(id(tensor) in self._written for tensor in (*part.parameters(recurse=False), *_state_of(part)))


def are_finite(weights: Iterable[Tensor]) -> bool:
    """Minus infinity passes, since it may be a mask."""
    return all(bool(one.detach().max() < torch.inf) for one in weights if one.is_floating_point() and one.numel())


def _state_of(part: nn.Module) -> list[Tensor]:
    own = (*vars(part).values(), *(value for _, value in buffer_slots(part).items()))
    return [value for value in own if isinstance(value, Tensor) and _is_writable(value)]


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _is_writable(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and tensor.is_leaf and not (tensor.is_quantized or tensor.is_inference())
    return is_plain and (tensor.is_contiguous() or 0 not in tensor.stride())


def _refill(holder: Any, content: Any) -> None:
    if isinstance(holder, list):
        holder[:] = content
    elif isinstance(holder, dict | set):  # a scripted module's slots are neither, and cannot be replaced
        holder.clear()
        holder.update(content)
