"""Sharing an evaluation's batches out among the processes of a distributed run, for the numbers that one would get."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import distributed, nn

from stabgap_pl.core.model_state import ALWAYS_GUARDED_BYTES, TensorCopies, is_writable, size_of
from stabgap_pl.core.readout import in_one_transfer
from stabgap_pl.core.torch_internals import shared_store

_MONITORS = count()


class Team:
    """The processes that train one model. The first is the writer, whose model is the one that is measured.

    Args:
        group: Their process group; None for the default one.
        may_lack_members: Whether some may have no monitor, as in a loop that makes one in the first process only.
    """

    def __init__(self, group: Any = None, may_lack_members: bool = False) -> None:
        self._group = None if group is distributed.group.WORLD else group
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
        self._is_complete: bool | None = True
        if may_lack_members:
            first = distributed.get_process_group_ranks(group or distributed.group.WORLD)[0]
            self._key, self._is_complete = f"stabgap/{first}/{next(_MONITORS)}", None
            shared_store().add(self._key, 1)

    @classmethod
    def of_all(cls, processes: int) -> "Team | None":
        is_whole_job = processes > 1 and distributed.is_initialized() and distributed.get_world_size() == processes
        return cls() if is_whole_job else None

    @property
    def is_complete(self) -> bool:
        """Ask only after an update, by which all have made their monitors. The first to ask decides for all."""
        if self._is_complete is None:
            answer = str(shared_store().add(self._key, 0) == self.size)
            self._is_complete = shared_store().compare_set(f"{self._key}/complete", "", answer) == b"True"
        return self._is_complete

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
