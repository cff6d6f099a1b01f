"""The thesis's experiment as one would write it without stabgap. Each function returns seconds a step."""

import time
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional
from torchvision.transforms.functional import rotate

from benchmarks.measuring import per_step
from stabgap_pl.data.mnist import load_mnist


def rotated(split, tasks):
    images, labels = load_mnist(split)
    angles = torch.linspace(0, 160, tasks).tolist()
    return torch.cat(
        [rotate(part, angle).flatten(1) / 255 for angle in angles for part in images.split(2000)]
    ), labels.repeat(tasks)


def mlp(width):
    layers = [nn.Linear(a, b) for a, b in pairwise([784, width, width, 10])]
    return nn.Sequential(layers[0], nn.ReLU(inplace=True), layers[1], nn.ReLU(inplace=True), layers[2])


def hand_written_loop(steps, tasks=3, samples=2000, width=400, resample=False, device="cpu"):
    train_x, train_y, test_x, test_y = (one.to(device) for split in ("train", "test") for one in rotated(split, tasks))
    test_sets = list(zip(test_x.chunk(tasks), test_y.chunk(tasks), strict=True))

    def draw():
        chosen = torch.randperm(10_000)[:samples]
        return [(x[chosen], y[chosen]) for x, y in test_sets]

    network, fixed, curves = mlp(width).to(device), draw(), []
    optimizer = torch.optim.SGD(network.parameters(), lr=0.2)
    start = time.perf_counter()
    for task in range(1, tasks + 1):
        batches = []
        for _ in range(steps // tasks):
            batches = batches or list(torch.randperm(60_000 * task, device=device).split(128 * task)[:-1])
            chosen = batches.pop()
            optimizer.zero_grad()
            functional.cross_entropy(network(train_x[chosen]), train_y[chosen]).backward()
            optimizer.step()
            with torch.no_grad():
                curves.append(
                    [(network(x).argmax(1) == y).float().mean().item() for x, y in (draw() if resample else fixed)]
                )
    return per_step(start, time.perf_counter(), steps)


def stock_lightning(steps):
    from lightning.pytorch import LightningModule, Trainer
    from torch.utils.data import DataLoader, TensorDataset

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = mlp(400)

        def training_step(self, batch):
            return functional.cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.2)

    (train_x, train_y), (test_x, test_y) = rotated("train", 3), rotated("test", 3)
    chosen = torch.randperm(10_000)[:2000]
    checks = [DataLoader(TensorDataset(test_x[chosen + at], test_y[chosen + at]), 2000) for at in (0, 10_000, 20_000)]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    model, start = Model(), time.perf_counter()
    for task in (1, 2, 3):
        loader = DataLoader(TensorDataset(train_x[: 60_000 * task], train_y[: 60_000 * task]), 128 * task, shuffle=True)
        trainer = Trainer(
            accelerator="cpu", max_steps=steps // 3, val_check_interval=1, num_sanity_val_steps=0, **quiet
        )
        trainer.fit(model, loader, checks)
    return per_step(start, time.perf_counter(), steps)
