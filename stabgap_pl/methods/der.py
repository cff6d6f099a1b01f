"""Dark experience replay."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from stabgap_pl.data.batch import Batch, Task
from stabgap_pl.methods.base import Method, checked, mean_where


class DERpp(Method):
    """DER++ (Buzzega, Boschini, Porrello, Abati and Calderara, NeurIPS 2020).

    The loss is `L(new) + alpha MSE(logits of old', their stored logits) + beta L(old'')`. The paper's two draws from
    the buffer are two halves of the batch's old samples. A sample's stored logits are those of a random one of the
    updates that trained on it while it was new. A sample that had none does not count in the MSE.

    Args:
        alpha: The weight of matching the stored logits, by their mean squared difference.
        beta: The weight of the old samples' labels. With 0, this is DER.
    """

    needs_replay = True

    def __init__(self, alpha: float = 0.1, beta: float = 0.5) -> None:
        self.alpha, self.beta = checked("alpha", alpha), checked("beta", beta)
        # A row for each sample that is in the buffer or in the current task.
        self.ids, self.visits, self.logits = torch.zeros(0).long(), torch.zeros(0), torch.zeros(0, 0)

    def on_task_start(self, network: nn.Module, task: Task) -> None:
        kept, count = torch.isin(self.ids, task.replayed_ids), len(task.ids)
        self.ids, self.generator = torch.cat([self.ids[kept], task.ids]), task.generator
        self.visits = torch.cat([self.visits[kept], self.visits.new_zeros(count)])
        self.logits = torch.cat([self.logits[kept], self.logits.new_zeros(count, self.logits.shape[1])])

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        assert batch.ids is not None
        logits, rows, is_new = network(batch.inputs), torch.searchsorted(self.ids, batch.ids), ~batch.is_old
        self._store(logits.detach()[is_new].to(self.visits.dtype), rows[is_new])
        losses = functional.cross_entropy(logits, batch.targets, reduction="none")
        distances = (logits - self.logits[rows]).square().mean(1)
        is_second = batch.is_old & ((batch.is_old.cumsum(0) + batch.step) % 2 == 0)
        is_matched = batch.is_old & ~is_second & (self.visits[rows] > 0)
        replay = self.alpha * mean_where(distances, is_matched) + self.beta * mean_where(losses, is_second)
        return mean_where(losses, is_new) + replay

    def _store(self, logits: Tensor, rows: Tensor) -> None:
        if not self.logits.shape[1]:
            self.logits = logits.new_zeros(len(self.ids), logits.shape[1])
        self.visits[rows] += 1
        # The nth visit wins with a chance of 1/n, as in reservoir sampling.
        wins = torch.rand(len(rows), generator=self.generator).to(rows.device) * self.visits[rows] < 1
        self.logits[rows[wins]] = logits[wins]
