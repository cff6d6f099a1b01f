"""The order in which training sees the samples."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Literal

import numpy as np
import torch

from stabgap_pl.data.batch import Batch, Task
from stabgap_pl.data.buffers import Buffer, BufferType, Ids
from stabgap_pl.data.tasks import Tasks
from stabgap_pl.errors import InputError
from stabgap_pl.seeding import Purpose, generator

Replay = Literal["joint", "buffer", "none"]


@dataclass
class _Passes:
    """Shuffle some samples, take batches, drop the remainder, shuffle again."""

    samples: Ids
    batch_size: int
    shuffler: Callable[[int], np.random.Generator]
    _shuffled_pass: int = -1
    _order: Ids = field(init=False)

    def __post_init__(self) -> None:
        if len(self.samples) < self.batch_size:  # a small buffer fills its share of a batch with repeats
            self.samples = np.tile(self.samples, -(-self.batch_size // len(self.samples)))

    def batch(self, step: int) -> Ids:
        number, position = divmod(step, len(self.samples) // self.batch_size)
        if number != self._shuffled_pass:
            self._order = self.shuffler(number).permutation(self.samples)
            self._shuffled_pass = number
        return self._order[position * self.batch_size : (position + 1) * self.batch_size]


@dataclass(frozen=True)
class Plan:
    """How many samples each task's batches have, and for how many steps. See `TaskStreamDataModule`."""

    steps_per_task: int
    batch_size: int
    replay: Replay = "joint"
    buffer_size: int = 0
    grow_batch: bool = True
    replay_ratio: float | None = None
    buffer_type: BufferType = "per_task"
    epochs_per_task: float | None = None

    @property
    def mixes_tasks(self) -> bool:
        """Whether batches are drawn from the union of the tasks, so that the number of old samples varies."""
        return self.replay == "joint" and self.replay_ratio is None

    def counts(self, task_index: int) -> tuple[int, int]:
        """The new and the old samples in a batch.

        >>> Plan(1, 100, "buffer").counts(2), Plan(1, 100, grow_batch=False).counts(2)
        ((100, 200), (33, 67))
        >>> Plan(1, 100, replay_ratio=0.5).counts(2)
        (100, 50)
        """
        if self.replay == "none" or task_index == 0:
            return self.batch_size, 0
        if self.replay_ratio is not None:
            return self.batch_size, round(self.replay_ratio * self.batch_size)
        total = self.batch_size * (task_index + 1 if self.grow_batch else 1)
        new = max(1, total // (task_index + 1))
        return new, total - new

    def task_ends(self, sizes: list[int]) -> list[int]:
        """An epoch is a pass over the task's own samples, or over the union that its batches are drawn from."""
        if self.epochs_per_task is None:
            return [self.steps_per_task * task for task in range(1, len(sizes) + 1)]
        passes = (
            union // sum(self.counts(index)) if self.mixes_tasks else size // self.counts(index)[0]
            for index, (size, union) in enumerate(zip(sizes, accumulate(sizes), strict=True))
        )
        return [*accumulate(max(1, round(self.epochs_per_task * steps)) for steps in passes)]


class Stream:
    """Every update's batch, as a pure function of the seed and the step: a resumed run needs no saved cursor."""

    def __init__(self, tasks: Tasks, plan: Plan, seed: int) -> None:
        self.tasks, self.plan, self.seed = tasks, plan, seed
        self._switches = [0, *plan.task_ends(tasks.sizes)]
        self._buffer = Buffer(tasks, plan.buffer_type, plan.buffer_size, seed)
        self._task_index, self._sources = -1, list[_Passes]()

    def __len__(self) -> int:
        return self._switches[-1]

    def steps_of(self, task: int) -> int:
        return self._switches[task] - self._switches[task - 1]

    def ids(self, steps_done: int) -> Ids:
        """The samples of update `steps_done + 1`."""
        task_index = bisect_right(self._switches, steps_done) - 1
        if task_index != self._task_index:
            self._task_index, self._sources = task_index, self._sources_of(task_index)
        return np.concatenate([source.batch(steps_done - self._switches[task_index]) for source in self._sources])

    def batch(self, steps_done: int, part: int = 0, parts: int = 1) -> Batch:
        """The batch of update `steps_done + 1`, or one of its equal `parts`."""
        ids = torch.from_numpy(self.ids(steps_done).reshape(parts, -1)[part]).to(self.tasks.device, non_blocking=True)
        task_index, step = self._task_index, steps_done - self._switches[self._task_index]
        is_old, sample_tasks = ids < self.tasks.starts[task_index], self.tasks.indices_of(ids).add_(1)
        return Batch(*self.tasks.take(ids), task_index + 1, is_old, step, sample_tasks, ids)

    def task(self, number: int, dtype: torch.dtype = torch.float32, *, has_ended: bool = False) -> Task:
        tasks, ids = self.tasks, np.arange(*self.tasks.starts[number - 1 : number + 1])
        seed = generator(self.seed, Purpose.METHOD, number, int(has_ended)).integers(2**63)
        return Task(
            number=number,
            is_last=number == len(tasks),
            steps=self.steps_of(number),
            classes=np.unique(tasks.labels_of(ids)).tolist(),
            ids=torch.from_numpy(ids).to(tasks.device),
            replayed_ids=torch.from_numpy(np.sort(self._replayed(number - 1))).to(tasks.device),
            take=partial(tasks.take, dtype=dtype),
            generator=torch.Generator().manual_seed(int(seed)),
        )

    def _replayed(self, task_index: int) -> Ids:
        if not self.plan.counts(task_index)[1]:
            return np.arange(0)
        return (
            self._buffer.after(task_index) if self.plan.replay == "buffer" else np.arange(self.tasks.starts[task_index])
        )

    def _sources_of(self, task_index: int) -> list[_Passes]:
        def passes(samples: Ids, size: int, purpose: Purpose = Purpose.BATCH_ORDER) -> _Passes:
            return _Passes(samples, size, lambda n: generator(self.seed, purpose, task_index, n))

        (start, end), (new, old) = self.tasks.starts[task_index : task_index + 2], self.plan.counts(task_index)
        if self.plan.mixes_tasks:
            return [passes(np.arange(end), new + old)]
        replayed = [passes(self._replayed(task_index), old, Purpose.REPLAY_ORDER)] if old else []
        return [passes(np.arange(start, end), new), *replayed]


@dataclass
class StreamLoader:
    """One process's share of a stream, from the first update that is not done yet.

    Attributes:
        steps_done: Asks the Trainer. Without one, the stream starts from its beginning.
    """

    stream: Stream
    steps_done: Callable[[], int] | None = None
    rank: int = 0
    world_size: int = 1
    accumulated_batches: int = 1

    def __len__(self) -> int:
        return len(self.stream) * self.accumulated_batches

    def __iter__(self) -> Iterator[Batch]:
        parts = self.world_size * self.accumulated_batches
        for step in range(self.steps_done() if self.steps_done else 0, len(self.stream)):
            if self.steps_done and (counted := self.steps_done()) != step:  # the tasks would switch at other steps
                raise InputError(
                    f"Lightning has counted {counted} optimizer steps in {step} batches, but this stream needs one for "
                    "each. Step any further optimizer as `optimizer.optimizer.step()`, which is not counted."
                )
            for part in range(self.rank, parts, self.world_size):
                yield self.stream.batch(step, part, parts)
