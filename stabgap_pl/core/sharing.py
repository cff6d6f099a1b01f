"""Sharing an evaluation's batches out among the processes of a distributed run, for the numbers that one would get."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed, nn

from stabgap_pl.core.model_state import ALWAYS_GUARDED_BYTES, TensorCopies, is_writable, size_of
from stabgap_pl.core.readout import in_one_transfer
from stabgap_pl.core.torch_internals import shared_store

_PATIENCE_SECONDS = 5
_MEETINGS = Counter[str]()  # by purpose, over all monitors of this process


class Team:
    """The processes that train one model. The first is the writer, whose model is the one that is measured.

    Args:
        group: Their process group; None for the default one.
    """

    def __init__(self, group: Any = None) -> None:
        self._group = None if group is distributed.group.WORLD else group
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
        self._name = f"stabgap/{0 if group is None else distributed.get_global_rank(group, 0)}"
        self._last_meeting: tuple[str, ...] = ()

    @classmethod
    def of_all(cls, processes: int) -> Team | None:
        is_whole_job = processes > 1 and distributed.is_initialized() and distributed.get_world_size() == processes
        return cls() if is_whole_job else None

    def meets(self, purpose: str, step: int) -> bool:
        """Whether all processes come for this evaluation soon. All that do get the same answer.

        One may have no monitor, or have run out of batches, and a collective call would wait for it for ever.
        """
        store, _MEETINGS[purpose] = shared_store(), _MEETINGS[purpose] + 1
        arrivals = f"{self._name}/{purpose}/{step}/{_MEETINGS[purpose]}"
        answer, deadline = f"{arrivals}/answer", time.monotonic() + _PATIENCE_SECONDS
        are_all_here = store.add(arrivals, 1) == self.size
        while not (are_all_here or store.check([answer])) and time.monotonic() < deadline:
            time.sleep(0.0002)
        for key in self._last_meeting if self.rank == 0 else ():
            store.delete_key(key)
        have_met: bool = store.compare_set(answer, "", str(are_all_here)) == b"True"  # the first to answer decides
        self._last_meeting = (arrivals, answer) if have_met else ()
        return have_met

    def gathered(self, value: Any) -> list[Any]:
        """Each process's value. All must call this together."""
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self._group)
        return values

    def part_of(self, task: int, rank: int) -> slice:
        """The batches of a task that a process scores. Each task begins with another, to even out the remainders."""
        return slice((rank + task) % self.size, None, self.size)

    def in_order(self, task: int, parts: Sequence[list[Any]]) -> list[Any]:
        """From each process's part of a task's batches to all of them."""
        joined: list[Any] = [None] * sum(map(len, parts))
        for rank, part in enumerate(parts):
            joined[self.part_of(task, rank)] = part
        return joined

    @contextmanager
    def with_the_writers_buffers(self, model: nn.Module) -> Iterator[None]:
        """After an update, each process has BatchNorm statistics of its own."""
        buffers = {name: one for name, one in model.named_buffers() if _is_small_and_plain(one)}
        own = TensorCopies([*buffers.values()])
        try:
            sent = (
                {}
                if self.rank or not buffers
                else dict(zip(buffers, in_one_transfer([*buffers.values()]), strict=True))
            )
            for name, given in self.gathered(sent)[0].items():
                if self.rank and name in buffers and buffers[name].shape == given.shape:
                    buffers[name].data.copy_(given, non_blocking=True)
            yield
        finally:
            own.restore()


def _is_small_and_plain(buffer: torch.Tensor) -> bool:
    return is_writable(buffer) and size_of(buffer) <= ALWAYS_GUARDED_BYTES
