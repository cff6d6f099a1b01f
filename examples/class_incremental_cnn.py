"""A CNN learns the digits two at a time, with replay and a new Trainer for each task."""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from stabgap_pl import GapMetricsCallback, PerIterationEvalCallback
from stabgap_pl.data.mnist import load_mnist


class CNN(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 8, 5, stride=2),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(400, 10),
        )

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def digits(split, first):
    images, labels = load_mnist(split)
    chosen = (labels == first) | (labels == first + 1)
    return TensorDataset(images[chosen] / 255, labels[chosen])


seed_everything(0)
model = CNN()
train_sets = [digits("train", first) for first in (0, 2, 4)]
test_sets = {f"digits {first} and {first + 1}": digits("test", first) for first in (0, 2, 4)}

evaluate = PerIterationEvalCallback(test_sets, num_samples=500)
gaps = GapMetricsCallback()
for task in range(len(train_sets)):
    loader = DataLoader(ConcatDataset(train_sets[: task + 1]), batch_size=64, shuffle=True)
    Trainer(max_steps=60, devices=1, callbacks=[evaluate, gaps]).fit(model, loader)

print(f"Mean height {gaps.summary['mean_height']:.1f}. Draw it: stabgap analyze {evaluate.directory} --plot gap.png")
