"""Small models and tasks that know nothing of stabgap, and loops that train them."""

import itertools
import os
import signal
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from stabgap_pl import GapMonitor


def task(index, size=48, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + index)
    inputs = torch.randn(size, 6, generator=generator)
    return TensorDataset(inputs, inputs.roll(index, 1)[:, :3].argmax(1))


def eval_sets(count=3):
    return [task(index, 101, seed=1) for index in range(count)]


def loader(index, **kwargs):
    return DataLoader(task(index), batch_size=8, **kwargs)


def trainer(*callbacks, **kwargs):
    defaults = {"max_epochs": 1, "accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(callbacks=list(callbacks), **defaults | quiet | kwargs)


def fit_tasks(model, *callbacks, count=3, **kwargs):
    for index in range(count):
        trainer(*callbacks, **kwargs).fit(model, loader(index))
    return model


@torch.no_grad()
def accuracy(network, dataset):
    inputs, targets = dataset.tensors
    return 100 * (network(inputs).argmax(1) == targets).sum().item() / len(targets)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.ReLU(), nn.Linear(16, 3))


def learn(model, batches, monitor=None, lr=0.3):
    """Plain SGD."""
    for inputs, targets in batches:
        model.zero_grad()
        loss = functional.cross_entropy(model(inputs), targets)
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=lr).step()
        if monitor is not None:
            monitor.step(loss=loss, lr=lr)


def plain_curves(order=(0, 1, 2)):
    """Every task's accuracy at every step of a plain loop."""
    model = network()
    rows = [[accuracy(model, one) for one in eval_sets()]]
    for batch in itertools.chain(*map(loader, order)):
        learn(model, [batch])
        rows.append([accuracy(model, one) for one in eval_sets()])
    return np.array(rows)


def watch(model, sets=None, order=(0, 1, 2), **options):
    with GapMonitor(model, eval_sets() if sets is None else sets, **options) as monitor:
        for index in order:
            monitor.begin_task()
            learn(model, loader(index), monitor)
    return monitor


def same_state(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


class Reader(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.middle = (
            nn.GRU(2, 2, batch_first=True) if kind == "rnn" else nn.TransformerEncoderLayer(2, 1, 2, batch_first=True)
        )
        self.head, self.unused = nn.Linear(6, 3), nn.Linear(1, 1)

    def forward(self, inputs):
        found = self.middle(inputs.view(-1, 3, 2))
        return self.head((found[0] if isinstance(found, tuple) else found).flatten(1))


class Net(LightningModule):
    def __init__(self, *middle, schedule=None):
        super().__init__()
        self.network = network(*middle)
        self.schedule = schedule

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch):
        loss = functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", 1.0)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3)
        if self.schedule is None:
            return optimizer
        return [optimizer], [{"scheduler": self.schedule(optimizer), "interval": "step", "monitor": "loss"}]


class TaskPerEpoch(Net):
    def train_dataloader(self):
        return loader(self.current_epoch)


class Crash(Callback):
    """Raises in the middle of an update, between the backward pass and the optimizer."""

    def __init__(self, after_steps: int):
        self.after_steps = after_steps

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == self.after_steps:
            raise RuntimeError("crash")


class Shrinking(Callback):
    """A method, as a user would add one to `fit`."""

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer, module, optimizer):
        for parameter in module.parameters():
            parameter.mul_(0.9)


class DropoutNetwork(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(784, 24), nn.ReLU(), nn.Dropout(0.3), nn.Linear(24, 10))


class Unreliable(nn.Sequential):
    """In training it raises or kills its process, while a file FAULT.now is in the working folder."""

    def __init__(self, fault: str = "none"):
        super().__init__(nn.Flatten(), nn.Linear(784, 10))
        self.fault = fault
        if fault == "too_large":
            os.kill(os.getpid(), signal.SIGKILL)

    def forward(self, images):
        if self.training and Path(f"{self.fault}.now").exists():
            if self.fault == "raise":
                raise RuntimeError("unreliable")
            if self.fault == "die_once":
                Path(f"{self.fault}.now").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(images)
