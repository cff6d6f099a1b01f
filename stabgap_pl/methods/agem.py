"""Averaged gradient episodic memory."""

import torch
from torch import Tensor, nn

from stabgap_pl.data.batch import Batch
from stabgap_pl.methods.base import Method, checked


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
        old, new = batch.old, batch.new
        if self.strength and len(old.targets):
            trained = [weights for weights in network.parameters() if weights.requires_grad]
            gradients = torch.autograd.grad(super().loss(network, old), trained, allow_unused=True)
            self.reference = [(weights, r) for weights, r in zip(trained, gradients, strict=True) if r is not None]
        # A small batch from the union of the tasks may have no new sample.
        return super().loss(network, new) if len(new.targets) else 0 * super().loss(network, batch)

    def after_backward(self, network: nn.Module, batch: Batch) -> None:
        pairs = [(weights.grad, r) for weights, r in self.reference if weights.grad is not None]
        self.reference = []
        if pairs:
            agreement = torch.stack([g.flatten() @ r.flatten() for g, r in pairs]).sum()
            length = torch.stack([r.flatten() @ r.flatten() for _, r in pairs]).sum()
            factor = (self.strength * agreement / length).where((agreement < 0) & (length > 0), 0)
            for g, r in pairs:
                g.addcmul_(r, factor, value=-1)
