"""The order in which training sees the samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from stabgap_pl.data.tasks import Tasks
from stabgap_pl.seeding import Purpose, generator

Replay = Literal["joint", "buffer", "none"]


@dataclass
class _Passes:
    """Shuffle some samples, take batches, drop the remainder, shuffle again."""

    samples: np.ndarray
    batch_size: int
    shuffler: Callable[[int], np.random.Generator]
    device: torch.device
    _shuffled_pass: int = -1
    _order: Tensor = field(init=False)

    def __post_init__(self) -> None:
        if len(self.samples) < self.batch_size:  # a small buffer fills its share of a batch with repeats
            self.samples = np.tile(self.samples, -(-self.batch_size // len(self.samples)))

    def batch(self, step: int) -> Tensor:
        number, position = divmod(step, len(self.samples) // self.batch_size)
        if number != self._shuffled_pass:
            self._order = torch.from_numpy(self.shuffler(number).permutation(self.samples)).to(self.device)
            self._shuffled_pass = number
        return self._order[position * self.batch_size : (position + 1) * self.batch_size]


@dataclass
class Stream:
    """Every update's batch, as a pure function of the seed and the step: a resumed run needs no saved cursor.

    With `joint` replay, task k trains on the union of tasks 1..k. With a `buffer`, 1/k of a batch is new, and
    the rest comes from `buffer_size` stored samples that the earlier tasks share equally.
    """

    tasks: Tasks
    steps_per_task: int
    batch_size: int
    seed: int
    replay: Replay = "joint"
    buffer_size: int = 0
    grow_batch: bool = True
    _task_index: int = -1
    _sources: list[_Passes] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tasks) * self.steps_per_task

    def batch(self, steps_done: int, part: int = 0, parts: int = 1) -> tuple[Tensor, Tensor]:
        """The batch of update `steps_done + 1`, or one of its equal `parts`."""
        task_index, step_in_task = divmod(steps_done, self.steps_per_task)
        if task_index != self._task_index:
            self._task_index, self._sources = task_index, self._sources_of(task_index)
        samples = torch.cat([source.batch(step_in_task) for source in self._sources])
        return self.tasks.take(samples.view(parts, -1)[part])

    def _sources_of(self, task_index: int) -> list[_Passes]:
        def passes(samples: np.ndarray, size: int, purpose: Purpose = Purpose.BATCH_ORDER) -> _Passes:
            return _Passes(samples, size, lambda n: generator(self.seed, purpose, task_index, n), self.tasks.device)

        start, end = self.tasks.starts[task_index : task_index + 2]
        if self.replay == "none" or task_index == 0:
            return [passes(np.arange(start, end), self.batch_size)]
        total = self.batch_size * (task_index + 1 if self.grow_batch else 1)
        if self.replay == "joint":
            return [passes(np.arange(end), total)]
        new = max(1, total // (task_index + 1))
        return [passes(np.arange(start, end), new), passes(self._buffer(task_index), total - new, Purpose.REPLAY_ORDER)]

    def _buffer(self, earlier_tasks: int) -> np.ndarray:
        """Each task keeps the start of one shuffle of its samples, so what the buffer drops never returns."""
        share = self.buffer_size // earlier_tasks
        orders = (
            generator(self.seed, Purpose.BUFFER, i).permutation(self.tasks.sizes[i]) for i in range(earlier_tasks)
        )
        return np.concatenate([start + order[:share] for start, order in zip(self.tasks.starts, orders, strict=False)])


@dataclass
class StreamLoader:
    """One process's share of a stream, from the first update that is not done yet."""

    stream: Stream
    steps_done: Callable[[], int]
    rank: int = 0
    world_size: int = 1
    accumulated_batches: int = 1

    def __len__(self) -> int:
        return len(self.stream) * self.accumulated_batches

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        parts = self.world_size * self.accumulated_batches
        for step in range(self.steps_done(), len(self.stream)):
            for part in range(self.rank, parts, self.world_size):
                yield self.stream.batch(step, part, parts)
