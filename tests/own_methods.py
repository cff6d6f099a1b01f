"""Methods as users would write them, with no thought of checkpoints."""

import random
from collections import defaultdict, deque
from copy import deepcopy

import numpy as np
import torch
from torch import nn

from stabgap_pl import Method

calls = []


class Recording(Method):
    allows_split_batches = True

    def setup(self, network):
        calls.append("setup")

    def on_task_start(self, network, task):
        calls.append(f"start {task.number}: {task.classes}")

    def loss(self, network, batch):
        calls.append(f"loss {batch.task}.{batch.step}")
        return super().loss(network, batch)

    def after_backward(self, network, batch):
        calls.append("backward")

    def after_update(self, network, batch):
        calls.append("update")

    def on_task_end(self, network, task):
        calls.append(f"end {task.number}")


class Hoarding(Method):
    """Every attribute takes part in the loss, so a resume that lost one would give other curves."""

    def __init__(self):
        self.counts, self.recent = defaultdict(lambda: 0), deque(maxlen=3)
        self.draws = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)
        self.teacher = None

    def setup(self, network):
        network.add_module("probe", nn.Linear(10, 10))
        self.probe, self.own = network.probe, nn.Parameter(torch.ones(()))
        self.own_optimizer = torch.optim.SGD([self.own], lr=0.01, momentum=0.5)

    def on_task_start(self, network, task):
        self.task, self.live = task, network.state_dict()
        self.anchors = {weights: weights.detach().clone() for weights in network.parameters()}
        network.layers[0].bias.requires_grad_(task.number != 2)

    def loss(self, network, batch):
        self.counts[batch.task] += 1
        self.recent.append(batch.inputs.mean().numpy())
        logits = network(batch.inputs)
        noise = self.draws[0].random() + self.draws[1].random() + torch.rand((), generator=self.draws[2])
        extra = [noise, self.counts[1] / 10, float(sum(self.recent)), self.live["layers.0.weight"][0].sum(), self.own]
        extra += [self.task.sample(2)[0].mean(), self.probe(logits).mean(), torch.rand(())]
        extra += [(weights - anchor).square().sum() for weights, anchor in self.anchors.items()]
        extra += [self.teacher(batch.inputs).mean()] if self.teacher else []
        return nn.functional.cross_entropy(logits, batch.targets) + 0.01 * sum(extra)

    def after_update(self, network, batch):
        self.own_optimizer.step()

    def on_task_end(self, network, task):
        self.teacher = deepcopy(network)


class Hooking(Method):
    """Its hooks share objects with its attributes, and it keeps state in the network."""

    def setup(self, network):
        self.mask, taken = torch.ones(24), []
        mask, self.features = self.mask, taken
        network.layers[0].bias.register_hook(lambda gradient: gradient * mask)
        network.layers[0].register_forward_hook(lambda _, inputs, output: taken.__setitem__(slice(None), [output]))

    def on_task_start(self, network, task):
        self.mask[task.number :: 3] = 0
        if task.number == 2:
            self.handles = [
                network.layers[1].weight.register_hook(lambda gradient: 2 * gradient),
                network.register_forward_hook(lambda module, inputs, logits: logits / 2),
            ]
        for handle in self.handles if task.number == 3 else ():
            handle.remove()

    def loss(self, network, batch):
        loss = super().loss(network, batch) + self.features.pop().square().mean()
        if batch.task > 1:
            loss = loss + (network.layers[0].bias - network.anchor.mean(0) - self.copies[0]).square().sum()
        return loss + network(self.memory).mean() if batch.task > 1 else loss

    def on_task_end(self, network, task):
        network.register_buffer("anchor", network.layers[0].bias.detach().repeat(task.number, 1))
        self.copies, self.memory = deepcopy([network.layers[0].bias]), task.sample(2)[0]


class Erasing(Method):
    def on_task_end(self, network, task):
        for weights in network.parameters():
            weights.data.zero_()


class Faulty(Method):
    def __init__(self, fault: str):
        self.fault = fault
        self.head = nn.Linear(10, 10)
        if fault == "constructor":
            self.weight = 1 / 0

    def on_task_start(self, network, task):
        if self.fault == "generator":
            self.steps = (step for step in range(9))
        if self.fault == "new_head" and task.number == 2:
            network.layers[-1] = nn.Linear(24, 10)

    def loss(self, network, batch):
        if self.fault == "head":
            return self.head(network(batch.inputs)).mean()
        if self.fault == "file":
            np.load("missing.npy")
        return None if self.fault == "none" else super().loss(network, batch)
