"""A Lightning project that knows nothing of stabgap."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader
from torchmetrics import F1Score

from tests.models import eval_sets, loader

F1 = F1Score("multiclass", num_classes=3, average="macro")


class Module(LightningModule):
    def __init__(self, lr: float = 0.3, input_size: int | None = 6, num_classes: int | None = 3):
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(input_size, num_classes))

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch):
        if self.global_step == 8 and Path("crash").exists():
            raise RuntimeError("crash")
        inputs, targets = batch
        loss = nn.functional.cross_entropy(self(inputs), targets)
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)


class Plateau(Module):
    """It halves its LR at every chance, and freezes its bias in the second task."""

    def __init__(self, interval: str, input_size: int | None = 6, num_classes: int | None = 3):
        super().__init__(input_size=input_size, num_classes=num_classes)
        self.interval = interval

    def training_step(self, batch):
        self.log("flat", 1.0)
        if self.global_step == 5:
            self.layers[1].bias.requires_grad_(False)
        return super().training_step(batch)

    def configure_optimizers(self):
        scheduler = ReduceLROnPlateau(optimizer := super().configure_optimizers(), factor=0.5, patience=0)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval, "monitor": "flat"}]


class WithMappings(Module):
    def __init__(self, typed: dict[str, Any], untyped=None):
        super().__init__()
        self.given = typed, untyped


class TwoOptimizers(Module):
    def __init__(self):
        super().__init__(input_size=784, num_classes=10)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([weights], lr=0.1) for weights in self.parameters()]


class Data(LightningDataModule):
    @property
    def current_task(self):
        return self.trainer.current_epoch

    def train_dataloader(self):
        return loader(self.current_task)

    def test_dataloader(self):
        return [DataLoader(one, 50) for one in eval_sets()]


def negated(model, batch, task_index):
    return -model(batch[0]), batch[1]
