"""Averaged gradient episodic memory."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from stabgap_pl.data.batch import Batch
from stabgap_pl.methods.base import Method, checked, mean_where


class AGEM(Method):
    """A-GEM (Chaudhry, Ranzato, Rohrbach and Elhoseiny, ICLR 2019).

    It trains on the new samples alone. If their gradient g opposes the gradient r of the old samples, so that
    `g·r < 0`, it becomes `g - (g·r / r·r) r`.

    Args:
        strength: The share of that correction which is made.
    """

    needs_replay = True

    def __init__(self, strength: float = 1.0) -> None:
        self.strength = checked("strength", strength, most=1)
        self.reference: list[tuple[Tensor, Tensor]] = []

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        if self.strength and batch.is_old.any():
            trained = [weights for weights in network.parameters() if weights.requires_grad]
            gradients = torch.autograd.grad(_loss_on(batch.is_old, network, batch), trained, allow_unused=True)
            self.reference = [(weights, r) for weights, r in zip(trained, gradients, strict=True) if r is not None]
        return _loss_on(~batch.is_old, network, batch)

    def after_backward(self, network: nn.Module, batch: Batch) -> None:
        pairs = [(weights.grad, r) for weights, r in self.reference if weights.grad is not None]
        self.reference = []
        if pairs:
            agreement = torch.stack([g.flatten() @ r.flatten() for g, r in pairs]).sum()
            length = torch.stack([r.flatten() @ r.flatten() for _, r in pairs]).sum()
            factor = (self.strength * agreement / length).where((agreement < 0) & (length > 0), 0)
            for g, r in pairs:
                g.addcmul_(r, factor, value=-1)


def _loss_on(part: Tensor, network: nn.Module, batch: Batch) -> Tensor:
    if part.sum() > 1:
        return functional.cross_entropy(network(batch.inputs[part]), batch.targets[part])
    # A batch from the union of the tasks may leave a part too small for BatchNorm, or empty.
    return mean_where(functional.cross_entropy(network(batch.inputs), batch.targets, reduction="none"), part)
