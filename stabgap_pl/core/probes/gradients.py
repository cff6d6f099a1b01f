"""Does the old loss push back at the switch? De Lange, van de Ven and Tuytelaars (ICLR 2023) asked this."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from stabgap_pl.core.probes.base import Probe
from stabgap_pl.core.probes.moment import LossFn, Moment, gradient, trained_weights


class GradientsProbe(Probe):
    """The norms and the cosine of the old and the new tasks' gradients, and the size of each layer's update.

    The old loss is the mean of the earlier tasks' losses.

    Args:
        loss: `loss(predictions, targets)`. Default: a Hugging Face model's own, or else cross-entropy.
        **kwargs: Those of `Probe`.
    """

    dense_steps = 30
    every_n_steps = 10
    num_samples = 256

    def __init__(self, loss: LossFn | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.loss = loss

    def measure(self, now: Moment) -> None:
        old, new = self._mean_gradient(now, now.old_tasks), self._mean_gradient(now, [*{now.task} & {*now.tasks}])
        old_norm, new_norm = (None if one is None else one.norm() for one in (old, new))
        cosine = None if old is None or new is None else (old / old.norm() * new / new.norm()).sum()
        now.record(old_norm=old_norm, new_norm=new_norm, cosine=cosine)
        before = now.memory.pop("weights", {})
        if now.steps_in_task:
            self._record_updates(now, before)

    def prepare(self, now: Moment) -> None:
        now.memory["weights"] = {name: one.detach().clone() for name, one in trained_weights(now.model).items()}

    def _mean_gradient(self, now: Moment, tasks: list[int]) -> Tensor | None:
        weights = [*trained_weights(now.model).values()]
        gradients = (gradient(now.loss(task, self.loss), weights) / len(tasks) for task in tasks)
        return sum(gradients, next(gradients)) if tasks else None

    def _record_updates(self, now: Moment, before: dict[str, Tensor]) -> None:
        norms = defaultdict[str, list[Tensor]](list)
        for name, after in trained_weights(now.model).items():
            if name in before and before[name].shape == after.shape:
                earlier = before[name].to(after.device, torch.promote_types(after.dtype, torch.float32))
                norms[name.rpartition(".")[0] or name].append(torch.stack([(after - earlier).norm(), earlier.norm()]))
        for layer, own in norms.items():
            update, size = torch.stack(own).norm(dim=0).tolist()
            now.record("layers", layer=layer, update_norm=update, weight_norm=size)
