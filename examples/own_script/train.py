"""A plain PyTorch script. From this folder:

stabgap sweep --config sweep.yaml --out lightning_logs/momentum
stabgap report lightning_logs/momentum --baseline momentum=0
"""

import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from stabgap_pl import GapMonitor
from stabgap_pl.data.mnist import load_mnist


def turned(split, turns, count):
    images, labels = load_mnist(split)
    return TensorDataset(images[:count].rot90(turns, (2, 3)) / 255, labels[:count])


def main(setting, seed, dirpath):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=setting["lr"], momentum=setting["momentum"])
    train_sets = [turned("train", turns, setting["images"]) for turns in (0, 1)]
    test_sets = [turned("test", turns, setting["images"]) for turns in (0, 1)]

    with GapMonitor(model, test_sets, dirpath=dirpath, num_samples=1000) as monitor:
        for seen in (1, 2):
            monitor.begin_task()
            for images, labels in DataLoader(ConcatDataset(train_sets[:seen]), batch_size=64 * seen, shuffle=True):
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                monitor.step(loss=loss)
