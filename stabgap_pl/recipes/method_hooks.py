"""Calling a method's hooks at their places in Lightning's loop."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from stabgap_pl.data.batch import Batch, Task
from stabgap_pl.data.datamodule import TaskStreamDataModule
from stabgap_pl.data.stream import Stream
from stabgap_pl.errors import InputError
from stabgap_pl.methods.base import Method
from stabgap_pl.methods.state import StateKeeper
from stabgap_pl.storage import formats


class MethodHooks(Callback):
    """A callback, so that the hooks have run when a checkpoint is saved, and the method is no part of the module."""

    def __init__(self, method: Method, network: nn.Module) -> None:
        self.method, self._network, self._name = method, network, type(method).__name__
        self._loaded: dict[str, Any] = {}
        self._checked: set[nn.Parameter] = set()

    def set_up_method(self) -> None:
        """Once, although the checks before training and Lightning both ask for it."""
        if not hasattr(self, "_keeper"):
            self._keeper = StateKeeper(self.method, self._network)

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

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self.check(trainer, trainer.datamodule)
        self.set_up_method()

    def prepare_network_for(self, checkpoint: dict[str, Any]) -> None:
        if saved := checkpoint.get("callbacks", {}).get(self.state_key):
            self.set_up_method()
            names = {name.removeprefix("network.") for name in checkpoint["state_dict"]}
            self._keeper.add_buffers(formats.METHOD.read(saved, "The checkpoint"), names)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._stream: Stream = trainer.datamodule.stream
        self._keeper.start(tasks=self._stream.tasks, optimizer=trainer.optimizers[0])
        own, loaded, self._loaded = vars(self.method), self._loaded, {}
        if loaded:
            self._keeper.load(formats.METHOD.read(loaded, "The checkpoint"), pl_module.device)
            self._checked = {*_parameters_in(own)}
        else:
            own |= {name: one.to(pl_module.device) for name, one in own.items() if isinstance(one, Tensor | nn.Module)}

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Batch, batch_idx: int) -> None:
        self._batch, self._step_before = batch, trainer.global_step
        if batch.step == 0 and batch_idx % trainer.accumulate_grad_batches == 0:
            self.method.on_task_start(self._network, self._task(has_ended=False))

    def loss(self, batch: Batch) -> Tensor:
        loss = self.method.loss(self._network, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)[:60]
            raise InputError(f"{self._name}.loss must return a tensor with one number, but returned {found}.")
        return loss

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if self._batch.step == 0:
            self._refuse_untrained_weights(optimizer)
        self.method.after_backward(self._network, self._batch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if trainer.global_step > self._step_before:
            self.method.after_update(self._network, batch)
            if batch.step + 1 == self._stream.steps_of(batch.task):
                self.method.on_task_end(self._network, self._task(has_ended=True))

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or not hasattr(self, "_stream"):
            return self._loaded
        state = self._keeper.save()
        if state["unsaved"] is not None:
            rank_zero_warn(f"This run will not be able to resume. {self._keeper.why_unsaved(state['unsaved'])}")
        return formats.METHOD.stamped(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict  # taken up once the device and the optimizer are known

    def _task(self, has_ended: bool) -> Task:
        return self._stream.task(self._batch.task, self._batch.inputs.dtype, has_ended=has_ended)

    def _refuse_untrained_weights(self, optimizer: Optimizer) -> None:
        """A layer that no optimizer knows would silently stay as it is. A copy of the weights is meant to."""
        held, live = vars(self.method), [*self._network.parameters()]
        optimizers = [optimizer, *(one for one in held.values() if isinstance(one, Optimizer))]
        self._checked |= {weights for one in optimizers for group in one.param_groups for weights in group["params"]}
        for name, value in {"the network": self._network, **{f"{self._name}.{k}": v for k, v in held.items()}}.items():
            for weights in {*_parameters_in(value)} - self._checked:
                is_copy = value is not self._network and any(one.equal(weights.to(one)) for one in live)
                if weights.grad is not None and not is_copy:
                    raise InputError(
                        f"In {name}, weights get gradients but are not trained. Make every layer in setup(), and add "
                        "it with network.add_module; reset_parameters() can start it anew later."
                    )
                self._checked |= {weights} if is_copy else set()


def _parameters_in(value: object) -> Iterator[nn.Parameter]:
    if isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _parameters_in(inner)
