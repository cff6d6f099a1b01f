"""Learning without forgetting."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from stabgap_pl.data.batch import Batch, Task
from stabgap_pl.errors import InputError
from stabgap_pl.methods.base import Method, checked
from stabgap_pl.methods.frozen import frozen_copy


class LwF(Method):
    """Learning without Forgetting (Li and Hoiem, ECCV 2016).

    It adds, for each earlier task, the cross-entropy between two softmaxes over that task's classes: that of the
    network as the last task left it, and the present one. Tasks with the same classes count once.

    Args:
        strength: The weight of that sum, the paper's lambda.
        temperature: Both networks' logits are divided by it.
    """

    allows_split_batches = True

    def __init__(self, strength: float = 1.0, temperature: float = 2.0) -> None:
        if not temperature > 0:
            raise InputError(f"temperature must be above 0, got {temperature}.")
        self.strength, self.temperature = checked("strength", strength), temperature
        self.teacher: nn.Module | None = None
        self.heads: dict[tuple[int, ...], Tensor] = {}

    def on_task_end(self, network: nn.Module, task: Task) -> None:
        self.teacher = frozen_copy(network)
        self.heads[tuple(task.classes)] = task.ids.new_tensor(task.classes)

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        logits = network(batch.inputs)
        loss = functional.cross_entropy(logits, batch.targets)
        if self.teacher is None:
            return loss
        with torch.no_grad():
            earlier = self.teacher(batch.inputs) / self.temperature
        for classes in self.heads.values():
            recorded = earlier[:, classes].softmax(1)
            loss = loss + self.strength * functional.cross_entropy(logits[:, classes] / self.temperature, recorded)
        return loss
