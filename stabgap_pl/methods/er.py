"""Experience replay."""

from torch import Tensor, nn
from torch.nn import functional

from stabgap_pl.data.batch import Batch
from stabgap_pl.methods.base import Method, checked, mean_where


class ER(Method):
    """Experience replay (Chaudhry et al., 2019), weighted as by De Lange, van de Ven and Tuytelaars (ICLR 2023).

    The loss is `w L(new) + (1 - w) L(old)`, where L is the mean cross-entropy.

    Args:
        new_weight: w, which applies in the first task too. With null, every sample of a batch weighs the same.
    """

    needs_replay = True

    def __init__(self, new_weight: float | None = None) -> None:
        self.new_weight = None if new_weight is None else checked("new_weight", new_weight, most=1)
        self.allows_split_batches = new_weight is None

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        if self.new_weight is None:
            return super().loss(network, batch)
        losses = functional.cross_entropy(network(batch.inputs), batch.targets, reduction="none")
        new, old = mean_where(losses, ~batch.is_old), mean_where(losses, batch.is_old)
        return self.new_weight * new + (1 - self.new_weight) * old
