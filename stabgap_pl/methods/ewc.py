"""Elastic weight consolidation."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from stabgap_pl.core.model_state import eval_mode
from stabgap_pl.data.batch import Batch, Task
from stabgap_pl.limits import check_count
from stabgap_pl.methods.base import Method, checked


class EWC(Method):
    """Elastic weight consolidation (Kirkpatrick et al., PNAS 2017).

    It adds `strength / 2 Σ F (θ - θ*)²` for each earlier task, where θ* are the weights at that task's end and F is
    the diagonal of their Fisher information. Those quadratics add up to one, so a step's cost does not grow.

    Args:
        strength: The paper's lambda.
        samples: The training images from which F is estimated, each with a label drawn from the network's softmax.
    """

    allows_split_batches = True

    def __init__(self, strength: float = 100.0, samples: int = 1000) -> None:
        check_count("samples", samples)
        self.strength, self.samples = checked("strength", strength), samples
        self.springs: dict[nn.Parameter, tuple[Tensor, Tensor]] = {}  # the summed F, and where its pull is 0
        self.least_penalty = torch.zeros(())

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        pulls = ((stiffness * (weights - rest).square()).sum() for weights, (stiffness, rest) in self.springs.items())
        return super().loss(network, batch) + self.strength / 2 * sum(pulls, self.least_penalty)

    def on_task_end(self, network: nn.Module, task: Task) -> None:
        if task.is_last:
            return
        for weights, added in self.fisher(network, task).items():
            stiffness, rest = self.springs.get(weights, (torch.zeros_like(added), weights.detach()))
            share, shift = (added / (stiffness + added)).nan_to_num(0), weights.detach() - rest
            self.least_penalty = self.least_penalty + (stiffness * share * shift.square()).sum()
            self.springs[weights] = stiffness + added, rest + share * shift

    def fisher(self, network: nn.Module, task: Task) -> dict[nn.Parameter, Tensor]:
        total = {weights: torch.zeros_like(weights) for weights in network.parameters() if weights.requires_grad}
        inputs, _ = task.sample(self.samples)
        with eval_mode(network):
            for one in inputs.split(1):
                logits = network(one)
                label = logits.detach().float().softmax(1).nan_to_num(1).cpu().multinomial(1, generator=task.generator)
                loss = functional.cross_entropy(logits, label[0].to(logits.device))
                for own, gradient in zip(total.values(), torch.autograd.grad(loss, [*total], materialize_grads=True)):  # noqa: B905
                    own.addcmul_(gradient, gradient, value=1 / len(inputs))
        return total
