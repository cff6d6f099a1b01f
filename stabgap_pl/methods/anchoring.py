"""Holding the outputs on old samples in place while a new task arrives."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stabgap_pl.core.trials import MASKED
from stabgap_pl.data.batch import Batch, Task
from stabgap_pl.errors import InputError
from stabgap_pl.limits import check_count
from stabgap_pl.methods.base import Method, checked
from stabgap_pl.methods.frozen import frozen_copy


class Anchoring(Method):
    """Cross-entropy, plus the mean squared difference of the old samples' logits from those they had at the switch.

    The penalty fades, so that the earlier tasks can go on improving. In your own loop, use `freeze` and `penalty`.

    Args:
        strength: The penalty's weight in a task's first update.
        steps: The number of updates over which that weight falls linearly to 0.
        label_smoothing: That of the cross-entropy. With it, a new task is learned sooner under the penalty.

    >>> network, inputs, anchoring = nn.Linear(1, 2), torch.ones(3, 1), Anchoring(strength=2, steps=4)
    >>> anchoring.freeze(network)
    >>> [round(anchoring.penalty(network(inputs) + 3, inputs, step=step).item(), 3) for step in (0, 1, 4)]
    [18.0, 13.5, 0.0]
    """

    needs_replay = True

    def __init__(self, strength: float = 1.0, steps: int = 300, label_smoothing: float = 0.0) -> None:
        check_count("steps", steps)
        self.strength, self.steps = checked("strength", strength), steps
        self.label_smoothing = checked("label_smoothing", label_smoothing, most=1)
        self.anchor: nn.Module | None = None
        self.first_step: int | None = None
        self.last_step = 0

    def freeze(self, network: nn.Module) -> None:
        """Keep a copy of the network as it is now. Call this at each switch, before the new task's first update."""
        self.anchor, self.first_step = None, None  # first, since the network may hold this very object
        self.anchor = frozen_copy(network)

    def penalty(self, logits: Tensor, *inputs: Any, step: int) -> Tensor:
        """The term to add to your loss. It is 0 for a batch without old samples.

        Args:
            logits: The network's outputs for the old samples of the batch.
            inputs: The arguments with which the network gives those outputs.
            step: A count of updates, over the task or over the whole run. The fade starts at its first value after
                `freeze`.

        Raises:
            InputError: If `freeze` was never called, `step` goes back, or the copy's outputs have another shape.
        """
        weight = self._weight(step)
        if not (weight and logits.numel()):
            return logits.new_zeros(())
        if self.anchor is None:
            raise InputError("Anchoring got old samples, but has no copy of the network. Call freeze() at each switch.")
        _follow(self.anchor, inputs)
        with torch.no_grad():
            held = self.anchor(*inputs)
        if not isinstance(held, Tensor) or held.shape != logits.shape:
            found = f"shape {tuple(held.shape)}" if isinstance(held, Tensor) else f"a {type(held).__name__}"
            raise InputError(
                f"Anchoring got logits of shape {tuple(logits.shape)}, but the frozen copy gives {found}. Pass the "
                "logits and inputs of the same samples, and only the columns that the network had at the switch."
            )
        counts = (held > -MASKED) & (logits > -MASKED)
        return weight * functional.mse_loss(logits.where(counts, 0), held.where(counts, 0))

    def state_dict(self) -> dict[str, Any]:
        """For the checkpoint of your own loop."""
        weights = None if self.anchor is None else self.anchor.state_dict()
        return {"anchor": weights, "first_step": self.first_step, "last_step": self.last_step}

    def load_state_dict(self, state: dict[str, Any], network: nn.Module) -> None:
        """`network` gives the copy its layers, and is not changed."""
        self.anchor = None
        if state["anchor"] is not None:
            self.anchor = frozen_copy(network)
            self.anchor.load_state_dict(state["anchor"])
        self.first_step, self.last_step = state["first_step"], state["last_step"]

    def on_task_start(self, network: nn.Module, task: Task) -> None:
        if task.number > 1:
            self.freeze(network)

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        logits = network(batch.inputs)
        loss = functional.cross_entropy(logits, batch.targets, label_smoothing=self.label_smoothing)
        return loss + self.penalty(logits[batch.is_old], batch.inputs[batch.is_old], step=batch.step)

    def _weight(self, step: int) -> float:
        if self.anchor is None:
            return self.strength
        if self.first_step is None:
            self.first_step = self.last_step = step
        if step < self.last_step:
            raise InputError(
                f"Anchoring's step went back from {self.last_step} to {step}. Call freeze() at each switch, and count "
                "on from one epoch to the next."
            )
        self.last_step = step
        return self.strength * max(0.0, 1 - (step - self.first_step) / self.steps)


def _follow(anchor: nn.Module, inputs: tuple[Any, ...]) -> None:
    """A Trainer moves and casts the network when it starts, which may be after the copy was made."""
    given, weights = next((one for one in inputs if isinstance(one, Tensor)), None), next(anchor.parameters(), None)
    if given is not None and weights is not None:
        is_cast = given.is_floating_point() and not torch.is_autocast_enabled(given.device.type)
        dtype = given.dtype if is_cast else weights.dtype
        if (weights.device, weights.dtype) != (given.device, dtype):
            anchor.to(given.device, dtype)
