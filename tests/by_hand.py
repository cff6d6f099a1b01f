"""Batches, tasks and layers that are small enough to work out by hand."""

from math import log

import torch
from torch import nn

from stabgap_pl import Batch, Task

LOG_3 = log(3)


def batch(inputs, targets, old, ids=None, step=0):
    ids = torch.arange(len(old)) if ids is None else torch.tensor(ids)
    return Batch(torch.tensor(inputs), torch.tensor(targets), 2, torch.tensor(old).bool(), step, ids=ids)


def task(classes=(0, 1), ids=(0,), replayed=(), inputs=None):
    def take(chosen):
        return torch.tensor(inputs)[chosen], torch.zeros_like(chosen)

    ids, replayed = torch.tensor(ids), torch.tensor(replayed).long()
    return Task(1, False, 1, [*classes], ids, replayed, take, torch.Generator().manual_seed(0))


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows).float()
    return layer
