"""Calling a method's hooks at their places in Lightning's loop."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from stabgap_pl.data.batch import Batch
from stabgap_pl.data.datamodule import TaskStreamDataModule
from stabgap_pl.data.stream import Stream
from stabgap_pl.errors import InputError
from stabgap_pl.methods.base import Method
from stabgap_pl.methods.state import live_objects, load_state, save_state, why_unsaved
from stabgap_pl.storage import formats


class MethodHooks(Callback):
    """A callback, so that the hooks have run when a checkpoint is saved, and the method is no part of the module."""

    def __init__(self, method: Method, network: nn.Module) -> None:
        self.method, self._network, self._name = method, network, type(method).__name__
        self._is_set_up = self._has_checked_weights = False
        self._loaded: dict[str, Any] = {}

    def check(self, trainer: Trainer, data: object) -> None:
        """Refuse what the method cannot work with."""
        if not isinstance(data, TaskStreamDataModule):
            raise InputError(
                f"model.method needs stabgap's own stream to tell old samples and tasks, not {data!r:.60}."
            )
        if self.method.needs_replay and data.plan.replay == "none":
            raise InputError(f"{self._name} needs old samples, but data.replay is none. Set it to buffer or joint.")
        is_split = trainer.world_size * trainer.accumulate_grad_batches > 1
        if is_split and not self.method.allows_split_batches and type(self.method) is not Method:
            raise InputError(
                f"{self._name} would see only a part of each batch. Use one device and no trainer."
                "accumulate_grad_batches, or set allows_split_batches = True in a method for which that is right."
            )

    def set_up_method(self) -> None:
        if not self._is_set_up:
            self.method.setup(self._network)
            self._is_set_up = True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self.check(trainer, trainer.datamodule)
        self.set_up_method()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        stream: Stream = trainer.datamodule.stream
        self._stream, device = stream, pl_module.device
        self._others = {"tasks": stream.tasks, "optimizer": trainer.optimizers[0]}
        if self._loaded:
            load_state(
                formats.METHOD.read(self._loaded, "The checkpoint"), self.method, self._network, self._live(), device
            )
        self._loaded = {}
        if not trainer.global_step:
            own = vars(self.method)
            own |= {name: value.to(device) for name, value in own.items() if isinstance(value, Tensor | nn.Module)}

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Batch, batch_idx: int) -> None:
        self._batch, self._step_before = batch, trainer.global_step
        if batch.step == 0 and batch_idx % trainer.accumulate_grad_batches == 0:
            self.method.on_task_start(self._network, self._stream.task(batch.task))

    def loss(self, batch: Batch) -> Tensor:
        loss = self.method.loss(self._network, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)[:60]
            raise InputError(f"{self._name}.loss must return a tensor with one number, but returned {found}.")
        return loss

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if not self._has_checked_weights and not trainer.global_step:
            self._refuse_untrained_weights()
        self.method.after_backward(self._network, self._batch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if trainer.global_step > self._step_before:
            self.method.after_update(self._network, batch)
            if batch.step + 1 == self._stream.steps_of(batch.task):
                self.method.on_task_end(self._network, self._stream.task(batch.task, has_ended=True))

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or not hasattr(self, "_stream"):
            return self._loaded
        state = save_state(self.method, self._network, self._live())
        if state["unsaved"] is not None:
            rank_zero_warn(f"This run will not be able to resume. {why_unsaved(self.method, state['unsaved'])}")
        return formats.METHOD.stamped(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict  # taken up once the device and the optimizer are known

    def _live(self) -> dict[str, object]:
        return live_objects(self.method, self._network, **self._others)

    def _refuse_untrained_weights(self) -> None:
        """A layer that only the method holds would silently stay as it was initialised."""
        self._has_checked_weights, held = True, vars(self.method)
        trained = {*self._network.parameters()}
        if not any(isinstance(value, torch.optim.Optimizer) for value in held.values()):
            for name, value in held.items():
                if any(weights.grad is not None and weights not in trained for weights in _parameters_in(value)):
                    raise InputError(
                        f"{self._name}.{name} gets gradients, but only the network is trained. Add it to that in "
                        "setup(), with network.add_module, or freeze it with requires_grad_(False)."
                    )


def _parameters_in(value: object) -> Iterator[nn.Parameter]:
    if isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _parameters_in(inner)
