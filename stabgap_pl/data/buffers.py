"""Which samples of the earlier tasks a replay buffer holds. It changes only between tasks."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stabgap_pl.data.tasks import Tasks
from stabgap_pl.seeding import Purpose, generator

BufferType = Literal["per_task", "class_balanced", "reservoir"]
Ids = NDArray[np.int64]


@dataclass
class Buffer:
    """Each sample draws a random rank once, and each group keeps its share of the best: what is dropped stays out.

    The groups are the tasks, or the classes. A reservoir has one group, and so is a uniform sample of all.
    """

    tasks: Tasks
    kind: BufferType
    size: int
    seed: int
    _taken_in: int = 0
    _ids: Ids = field(default_factory=lambda: np.empty(0, np.int64))
    _ranks: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))

    def after(self, earlier_tasks: int) -> Ids:
        if earlier_tasks < self._taken_in:
            return Buffer(self.tasks, self.kind, self.size, self.seed).after(earlier_tasks)
        while self._taken_in < earlier_tasks:
            self._take_in(self._taken_in)
        return self._ids

    def _take_in(self, task_index: int) -> None:
        draw, count = generator(self.seed, Purpose.BUFFER, task_index), self.tasks.sizes[task_index]
        ids = np.concatenate([self._ids, self.tasks.starts[task_index] + draw.permutation(count)])
        ranks = np.concatenate([self._ranks, np.sort(draw.random(count))])
        groups = self._groups(ids)
        order = np.lexsort((ranks, groups))
        place_in_group = np.arange(len(ids)) - np.searchsorted(groups[order], groups[order])
        kept = order[place_in_group < self.size // len(np.unique(groups))]
        self._taken_in, self._ids, self._ranks = task_index + 1, ids[kept], ranks[kept]

    def _groups(self, ids: Ids) -> Ids:
        if self.kind == "class_balanced":
            return self.tasks.labels_of(ids)
        return np.searchsorted(self.tasks.starts, ids, "right") if self.kind == "per_task" else np.zeros_like(ids)
