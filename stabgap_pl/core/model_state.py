"""Putting a model back as it was before an evaluation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stabgap_pl.core import own_generators
from stabgap_pl.core.torch_internals import buffer_slots, copy_all, edit_count, list_states

ALWAYS_GUARDED_BYTES = 2**18
_MOST_BYTES_TRIED = 2 * 2**30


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


class TensorCopies:
    """Copies of tensors, to be written back into the memory that they had."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if is_writable(tensor)]
        self._memory = [tensor.data for tensor in self._tensors]  # writing through these is hidden from autograd
        self._copies = [memory.clone() for memory in self._memory]

    def changed(self) -> set[int]:
        """The ids of the tensors that have other values now."""
        return {id(now) for now, copy in zip(self._tensors, self._copies, strict=True) if not torch.equal(now, copy)}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the tensors have the values that they had."""
        now = TensorCopies(self._tensors)
        try:
            self.restore()
            yield
        finally:
            now.restore()

    def restore(self) -> None:
        for tensor, memory in zip(self._tensors, self._memory, strict=True):
            if tensor.shape != memory.shape or tensor.data_ptr() != memory.data_ptr():
                tensor.data = memory
        # Memory on the CPU may be a read-only file, and comparing there waits for no device.
        pairs = zip(self._memory, self._copies, strict=True)
        written = [(memory, copy) for memory, copy in pairs if not (memory.is_cpu and torch.equal(memory, copy))]
        copy_all([memory for memory, _ in written], [copy for _, copy in written])


class Guard:
    """Undoes what a forward pass in evaluation mode does to a model, as a quantisation observer's does.

    Attributes and small buffers are always put back. Copying weights and large buffers at each step would be slow,
    so one evaluation after each `watch_everything` finds which of them need it.
    """

    def __init__(self) -> None:
        self._written: set[int] = set()
        self._tries_all = True

    @property
    def has_seen_writes(self) -> bool:
        return bool(self._written)

    def watch_everything(self) -> None:
        self._tries_all = True

    @contextmanager
    def guarding(self, model: nn.Module) -> Iterator[Callable[[int], None]]:
        """Yields a function that puts the model back, and seeds its own generators, for the next pass."""
        parts = [(part, dict(vars(part)), dict(buffer_slots(part).items())) for part in model.modules()]
        own = [value for _, attributes, buffers in parts for value in (*attributes.values(), *buffers.values())]
        lists = [(state, list(state)) for part, *_ in parts for state in list_states(part)]
        generators = [slot for part, *_ in parts for slot in own_generators.slots_of(vars(part))]
        guarded = self._guarded(model, [value for value in own if isinstance(value, Tensor)])
        values, edit_counts = TensorCopies(guarded), [*map(edit_count, guarded)] if self._tries_all else []
        is_used = False

        def put_back() -> None:
            if self._tries_all:
                edited = (one for one, count in zip(guarded, edit_counts, strict=True) if edit_count(one) != count)
                self._written |= values.changed() | set(map(id, edited))
            for part, attributes, buffers in parts:
                refill(vars(part), attributes)
                refill(buffer_slots(part), buffers)
            for holder, content in lists:
                refill(holder, content)
            values.restore()

        def begin_pass(seed: int) -> None:
            nonlocal is_used
            if is_used:
                put_back()
            is_used = True
            own_generators.stand_in(generators, seed)

        try:
            yield begin_pass
        finally:
            put_back()
        self._tries_all = False

    def _guarded(self, model: nn.Module, buffers: list[Tensor]) -> list[Tensor]:
        weights = list(model.parameters()) if self._tries_all or self._written else []
        if self._tries_all and sum(map(size_of, [*weights, *buffers])) <= _MOST_BYTES_TRIED:
            return [*weights, *buffers]
        small = [tensor for tensor in buffers if size_of(tensor) <= ALWAYS_GUARDED_BYTES]
        return small + [tensor for tensor in (*weights, *buffers) if id(tensor) in self._written]


def are_finite(weights: Iterable[Tensor]) -> bool:
    """Minus infinity passes, since it may be a mask."""
    return all(bool(one.detach().max() < torch.inf) for one in weights if one.is_floating_point() and one.numel())


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def is_writable(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and tensor.is_leaf and not (tensor.is_quantized or tensor.is_inference())
    return is_plain and (tensor.is_contiguous() or 0 not in tensor.stride())


def refill(holder: Any, content: Any) -> None:
    if isinstance(holder, list):
        holder[:] = content
    else:
        holder.clear()
        holder.update(content)
