"""A method of ten lines. From this folder:

stabgap sweep --config sweep.yaml --out lightning_logs/warm_up
stabgap report lightning_logs/warm_up --baseline ER
"""

from torch.nn import functional

from stabgap_pl import Method


class WarmUp(Method):
    """The new task's samples fade in, so that they cannot swamp the old ones at the switch."""

    def __init__(self, steps: int = 30):
        self.steps = steps

    def loss(self, network, batch):
        losses = functional.cross_entropy(network(batch.inputs), batch.targets, reduction="none")
        weight = 1 if batch.task == 1 else min(1, (batch.step + 1) / self.steps)
        return losses.where(batch.is_old, weight * losses).mean()
