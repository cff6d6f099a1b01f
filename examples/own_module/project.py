"""An ordinary Lightning project, with an epoch for each task. From this folder:

stabgap sweep --config sweep.yaml --out lightning_logs/replay
stabgap report lightning_logs/replay --baseline replayed=0
"""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from stabgap_pl.data.mnist import load_mnist


class Digits(LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr = lr
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.8)


class TurnedDigits(LightningDataModule):
    def __init__(self, images: int = 10_000, replayed: float = 0.0):
        super().__init__()
        self.images, self.replayed = images, replayed

    @property
    def current_task(self):
        """stabgap begins a task whenever this changes."""
        return self.trainer.current_epoch

    def train_dataloader(self):
        *earlier, new = (self.turned("train", turns) for turns in range(self.current_task + 1))
        kept = [Subset(one, range(int(self.replayed * self.images))) for one in earlier]
        return DataLoader(ConcatDataset([new, *kept]), batch_size=64, shuffle=True)

    def test_dataloader(self):
        """A loader for each task, which stabgap scores after every step."""
        return [DataLoader(self.turned("test", turns), batch_size=500) for turns in (0, 1)]

    def turned(self, split, turns):
        images, labels = load_mnist(split)
        return TensorDataset(images[: self.images].rot90(turns, (2, 3)) / 255, labels[: self.images])
