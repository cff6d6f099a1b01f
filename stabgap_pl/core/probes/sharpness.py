"""Is a fall the switch, or an LR too large? Plain SGD is unstable where the LR times the sharpness is above 2."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stabgap_pl.core.probes.base import Probe
from stabgap_pl.core.probes.moment import LossFn, Moment, gradient, trained_weights

_FEWEST_PRODUCTS, _MOST_PRODUCTS = 12, 60  # with fewer, a start with little of the top may settle on the second
_RESIDUAL = 0.01  # as a share of the eigenvalue. The error is far smaller, unless the next eigenvalue is close.


class SharpnessProbe(Probe):
    """The top eigenvalue of the loss's Hessian, and that times the LR.

    The loss is the mean over the tasks so far, as under replay. At a switch, the new task's own is measured too.

    Args:
        loss: `loss(predictions, targets)`. Default: a Hugging Face model's own, or else cross-entropy.
        **kwargs: Those of `Probe`.
    """

    dense_steps = 3
    every_n_steps = 20
    num_samples = 128

    def __init__(self, loss: LossFn | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.loss = loss

    def measure(self, now: Moment) -> None:
        whole = self._sharpness(now, now.tasks)
        is_switch = not now.steps_in_task and now.old_tasks and now.task in now.tasks
        now.record(
            sharpness=whole,
            lr=now.lr,
            lr_times_sharpness=None if now.lr is None else now.lr * whole,
            new_task_sharpness=self._sharpness(now, [now.task]) if is_switch else None,
        )

    def _sharpness(self, now: Moment, tasks: list[int]) -> float:
        weights = [*trained_weights(now.model).values()]
        with torch.enable_grad():
            slope = gradient(torch.stack([now.loss(task, self.loss) for task in tasks]).mean(), weights, twice=True)
            if not slope.requires_grad:  # the loss is linear
                return 0.0
            start = torch.randn(len(slope), dtype=slope.dtype, device="cpu").to(slope.device)
            return top_eigenvalue(lambda vector: gradient(slope.dot(vector), weights, keep_graph=True), start)


def top_eigenvalue(times: Callable[[Tensor], Tensor], start: Tensor) -> float:
    """Of the symmetric matrix that `times` applies, by Lanczos's method, which keeps three vectors on the device.

    Power iteration would find the eigenvalue that is largest in size, and a Hessian's may be negative.

    >>> round(top_eigenvalue(lambda vector: torch.tensor([-9.0, 1.0, 3.0]) * vector, torch.ones(3)), 4)
    3.0
    """
    vector, earlier, diagonal, beside = start / start.norm(), torch.zeros_like(start), list[float](), [0.0]
    while True:
        rest = times(vector)
        diagonal.append(float(rest.dot(vector)))
        rest = rest.sub_(vector, alpha=diagonal[-1]).sub_(earlier, alpha=beside[-1])
        beside.append(math.sqrt(rest.dot(rest)))
        if not math.isfinite(diagonal[-1] + beside[-1]):
            return math.nan
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside[1:-1], -1))
        is_exact = beside[-1] <= 1e-5 * np.abs(values).max()
        is_close = len(values) >= _FEWEST_PRODUCTS and beside[-1] * abs(vectors[-1, -1]) <= _RESIDUAL * abs(values[-1])
        if is_exact or is_close or len(values) == _MOST_PRODUCTS:
            return float(values[-1])
        vector, earlier = rest.div_(beside[-1]), vector
