"""The LightningModule of the shipped experiment."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stabgap_pl.core.task_masks import masked
from stabgap_pl.core.torch_internals import runs_only
from stabgap_pl.data.batch import Batch
from stabgap_pl.errors import InputError
from stabgap_pl.integrations.lightning.internals import after_batch_end
from stabgap_pl.methods import Method
from stabgap_pl.recipes.method_hooks import MethodHooks

TRAIN_LOSS = "train_loss"
THESIS_LR = 0.2
_THESIS_OPTIMIZER = partial(SGD, lr=THESIS_LR)


class Classifier(LightningModule):
    """Trains any network with any method.

    Args:
        network: Any module that maps a batch of images to logits, such as `stabgap_pl.SmallCNN`.
        optimizer: Any torch optimizer. SGD has an LR of 0.2 unless you give one, and the others have their own.
        lr_scheduler: Any torch scheduler, stepped after every update; null keeps the LR constant.
        monitor: What a plateau scheduler watches: train_loss, or with mode max one of accuracy/current_task,
            accuracy/seen_tasks and accuracy/task_1, ... (these let the test images steer training).
        method: Decides the loss, and may act at other points of training. Null is plain cross-entropy.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: Callable[[Iterable[Any]], Optimizer] = _THESIS_OPTIMIZER,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        monitor: str = TRAIN_LOSS,
        method: Method | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.make_optimizer = optimizer
        self.make_scheduler = lr_scheduler
        self.monitor = monitor
        self.method_hooks = None if method is None else MethodHooks(method, network)
        #: If set, `test_step` lets only each task's own classes compete.
        self.task_classes: Sequence[Sequence[int]] | None = None

    @property
    def relu_layers(self) -> list[nn.Linear] | None:
        """The network's, if `forward` does nothing but call it. Evaluation may then take a faster route."""
        is_plain = runs_only(self, Classifier.forward) and hasattr(type(self.network), "relu_layers")
        return cast(list[nn.Linear] | None, self.network.relu_layers) if is_plain else None

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(images)
        return logits

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self.method_hooks is not None:
            return self.method_hooks.loss(batch)
        images, labels = batch
        return functional.cross_entropy(self(images), labels)

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        images, labels = batch
        logits = self(images) if self.task_classes is None else masked(self(images), self.task_classes[dataloader_idx])
        accuracy = 100 * (logits.argmax(1) == labels).float().mean()
        self.log(f"test_accuracy/task_{dataloader_idx + 1}", accuracy, batch_size=len(labels), add_dataloader_idx=False)

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self.parameters())
        if self.make_scheduler is None:
            return {"optimizer": optimizer}
        schedule = {"scheduler": self.make_scheduler(optimizer), "interval": "step", "monitor": self.monitor}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.method_hooks is not None:
            self.method_hooks.prepare_network_for(checkpoint)

    def configure_callbacks(self) -> list[Callback]:
        return [*filter(None, [self.method_hooks, _PlateauStepper() if self.make_scheduler else None])]

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()


class _PlateauStepper(Callback):
    """Steps a plateau scheduler after the evaluation and before any checkpoint.

    Lightning would step it after the checkpoint, and a resumed run would lose that update.
    """

    def __init__(self) -> None:
        self._losses: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        config = trainer.lr_scheduler_configs[0]
        if not isinstance(config.scheduler, ReduceLROnPlateau):
            return
        self._losses.append(outputs["loss"])  # each already divided by the number of accumulated batches
        if len(self._losses) == trainer.accumulate_grad_batches:
            step = partial(self._step, trainer, config)
            if config.monitor == TRAIN_LOSS:
                step()
            else:  # a score, which is known only once the batch has ended
                after_batch_end(trainer, step)

    def _step(self, trainer: Trainer, config: Any) -> None:
        metrics = trainer.callback_metrics
        metrics[TRAIN_LOSS] = trainer.strategy.reduce(torch.stack(self._losses).sum(), reduce_op="mean")
        self._losses.clear()
        if config.monitor not in metrics:
            raise InputError(f"model.monitor is {config.monitor!r}, but the logged metrics are {', '.join(metrics)}.")
        config.scheduler.step(metrics[config.monitor])
