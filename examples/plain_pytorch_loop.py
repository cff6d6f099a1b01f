"""A plain PyTorch loop on three turns of MNIST, with replay, following accuracy and loss."""

import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from stabgap_pl import GapMonitor
from stabgap_pl.data.mnist import load_mnist


def turned(split, turns, count):
    images, labels = load_mnist(split)
    return TensorDataset(images[:count].rot90(turns, (2, 3)) / 255, labels[:count])


torch.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)
train_sets = [turned("train", turns, 8000) for turns in range(3)]
test_sets = [turned("test", turns, 10_000) for turns in range(3)]

metrics = {"accuracy": "accuracy", "loss": "loss"}
with GapMonitor(model, test_sets, num_samples=500, metric=metrics, setting={"method": "replay"}, run_seed=0) as monitor:
    for seen in (1, 2, 3):
        monitor.begin_task()
        for images, labels in DataLoader(ConcatDataset(train_sets[:seen]), batch_size=64 * seen, shuffle=True):
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            monitor.step(loss=loss, lr=optimizer.param_groups[0]["lr"])

print(f"Mean height {monitor.summary['mean_height']:.1f}. Draw it: stabgap analyze {monitor.directory} --plot gap.png")
