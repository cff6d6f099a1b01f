"""What a method is told about a batch and about a task."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass
class Batch:
    """The samples of one update. It unpacks as `inputs, targets = batch`.

    Attributes:
        task: The task being trained, from 1.
        is_old: For each sample, whether it is replayed from an earlier task.
        step: The updates that this task has had before this one.
        sample_tasks: For each sample, the task that it is from.
        ids: For each sample, a number that it keeps for the whole run.

    >>> batch = Batch(torch.zeros(3, 2), torch.tensor([7, 8, 9]), task=2, is_old=torch.tensor([False, True, True]))
    >>> batch.new.targets, batch.old.targets
    (tensor([7]), tensor([8, 9]))
    """

    inputs: Tensor
    targets: Tensor
    task: int
    is_old: Tensor
    step: int = 0
    sample_tasks: Tensor | None = None
    ids: Tensor | None = None

    @property
    def old(self) -> Self:
        """The replayed samples, of which there may be none."""
        return self._where(self.is_old)

    @property
    def new(self) -> Self:
        return self._where(~self.is_old)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move to a device."""
        return self._with_each_tensor(lambda tensor: tensor.to(*args, **kwargs))

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.inputs, self.targets))

    def __getitem__(self, index: int) -> Tensor:
        return (self.inputs, self.targets)[index]

    def __len__(self) -> int:
        return 2

    def _where(self, mask: Tensor) -> Self:
        rows = mask.nonzero()[:, 0]
        return self._with_each_tensor(lambda tensor: tensor.index_select(0, rows))

    def _with_each_tensor(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(part) for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **changed)


@dataclass(frozen=True)
class Task:
    """A task that starts or ends.

    Attributes:
        number: From 1.
        steps: The number of its updates.
        classes: The labels that it has.
        ids: Those of its training samples, rising. They are higher than any earlier task's.
        replayed_ids: Those of the earlier tasks' samples that its batches may hold.
        take: Gives the inputs and targets of some ids.
        generator: Seeded by the run and the task. Drawing from it leaves the rest of training as it is.
    """

    number: int
    is_last: bool
    steps: int
    classes: list[int]
    ids: Tensor
    replayed_ids: Tensor
    take: Callable[[Tensor], tuple[Tensor, Tensor]]
    generator: torch.Generator

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """The inputs and targets of `count` of its training samples, or of all if it has fewer."""
        return self.take(self.ids[torch.randperm(len(self.ids), generator=self.generator)[:count]])

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """All its training samples, in order."""
        return map(self.take, self.ids.split(size))
