"""The order in which training sees the samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stabgap_pl.data.tasks import Tasks
from stabgap_pl.seeding import Purpose, generator


class JointStream:
    """Task k trains on the shuffled union of tasks 1..k, in batches of `batch_size * k`.

    A batch is a pure function of the seed and the step, so a resumed run needs no saved cursor.
    """

    def __init__(self, tasks: Tasks, steps_per_task: int, batch_size: int, seed: int) -> None:
        self.tasks = tasks
        self.steps_per_task = steps_per_task
        self.batch_size = batch_size
        self.seed = seed
        self._shuffled_for: tuple[int, int] | None = None
        self._order = torch.empty(0)

    def __len__(self) -> int:
        return len(self.tasks) * self.steps_per_task

    def batch(self, steps_done: int, part: int = 0, parts: int = 1) -> tuple[Tensor, Tensor]:
        """The batch of update `steps_done + 1`, or one of its equal `parts`."""
        task_index, step_in_task = divmod(steps_done, self.steps_per_task)
        task_size, tasks_seen = self.tasks.samples_per_task, task_index + 1
        epoch, position = divmod(step_in_task, task_size // self.batch_size)
        if self._shuffled_for != (task_index, epoch):
            order = generator(self.seed, Purpose.BATCH_ORDER, task_index, epoch).permutation(task_size * tasks_seen)
            self._order = torch.from_numpy(order).to(self.tasks.labels.device)
            self._shuffled_for = (task_index, epoch)
        size = self.batch_size * tasks_seen
        chosen = self._order[position * size : (position + 1) * size].view(parts, -1)[part]
        return self.tasks.take(chosen // task_size, chosen % task_size)


@dataclass
class StreamLoader:
    """One process's share of a stream, from the first update that is not done yet."""

    stream: JointStream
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
