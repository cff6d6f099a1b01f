"""Experience replay with an asymmetric cross-entropy."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from stabgap_pl.data.batch import Batch, Task
from stabgap_pl.methods.base import Method, checked, mean_where


class ERACE(Method):
    """ER-ACE (Caccia, Aljundi, Asadi, Tuytelaars, Pineau and Belilovsky, ICLR 2022).

    The loss is `L(new) + L(old)`. The softmax of the new samples is over only the classes among them, so that they
    do not push the old classes down. That of the old samples is over all classes seen so far.

    Args:
        strength: The share of that loss. The rest is plain cross-entropy on the whole batch.
    """

    needs_replay = True

    def __init__(self, strength: float = 1.0) -> None:
        self.strength = checked("strength", strength, most=1)
        self.seen = torch.zeros(0).long()

    def on_task_start(self, network: nn.Module, task: Task) -> None:
        self.seen = torch.cat([self.seen, self.seen.new_tensor(task.classes)]).unique()

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        logits, is_new = network(batch.inputs), ~batch.is_old
        competes = batch.is_old.new_zeros(2, logits.shape[1])  # a row for new samples, and one for old
        competes[0, batch.targets[is_new]] = competes[1, self.seen] = True
        masked = logits.where(competes[batch.is_old.long()], -torch.inf)
        losses = functional.cross_entropy(masked, batch.targets, reduction="none")
        loss = mean_where(losses, is_new) + mean_where(losses, batch.is_old)
        if self.strength == 1:
            return loss
        return self.strength * loss + (1 - self.strength) * functional.cross_entropy(logits, batch.targets)
