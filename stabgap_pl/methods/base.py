"""The hooks of a continual-learning method."""

import math

from torch import Tensor, nn
from torch.nn import functional

from stabgap_pl.data.batch import Batch, Task
from stabgap_pl.errors import InputError


class Method:
    """Plain training with cross-entropy. Override the hooks that your method needs.

    The arguments of `__init__` are the method's `init_args` in a config. All its attributes go into every checkpoint,
    so a resumed run goes on exactly.

    Attributes:
        needs_replay: Refuse a stream whose batches have no old samples.
        allows_split_batches: Accept several devices and gradient accumulation, under which `loss` gets only a part of
            each batch. That is right if the loss is a mean over samples, and no state depends on the part.

    Example::

        class SmoothedLabels(Method):
            def loss(self, network, batch):
                return functional.cross_entropy(network(batch.inputs), batch.targets, label_smoothing=0.1)
    """

    needs_replay = False
    allows_split_batches = False

    def setup(self, network: nn.Module) -> None:
        """Before the optimizer is made, also on a resume. Add trainable layers to the network here."""

    def on_task_start(self, network: nn.Module, task: Task) -> None:
        """Before the task's first update."""

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """The number to minimise."""
        return functional.cross_entropy(network(batch.inputs), batch.targets)

    def after_backward(self, network: nn.Module, batch: Batch) -> None:
        """Each parameter has its `.grad`, which may be changed. Any clipping and the optimizer's step come next."""

    def after_update(self, network: nn.Module, batch: Batch) -> None:
        """After the optimizer's step, and before its weights are scored."""

    def on_task_end(self, network: nn.Module, task: Task) -> None:
        """After the task's last update, and before its weights are scored."""


def mean_where(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of one value for each sample, over the samples in `mask`. It is 0 if there are none.

    >>> import torch
    >>> mean_where(torch.tensor([1.0, 2.0, 9.0]), torch.tensor([True, True, False]))
    tensor(1.5000)
    """
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def checked(name: str, value: float, most: float = math.inf) -> float:
    """`value`, if it is a number from 0 to `most`."""
    if not (0 <= value <= most and math.isfinite(value)):
        raise InputError(f"{name} must be {'at least 0' if math.isinf(most) else f'from 0 to {most}'}, got {value}.")
    return value
