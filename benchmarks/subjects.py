"""stabgap's side of each comparison. Each function returns seconds a step."""

import time
from statistics import median
from timeit import timeit

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from stabgap_pl import GapMetricsCallback, GapMonitor, PerIterationEvalCallback, SmallCNN
from stabgap_pl.cli.main import main
from stabgap_pl.data.mnist import load_mnist
from stabgap_pl.metrics.curves import Curves, default_task_names
from stabgap_pl.metrics.summary import Summarizer

_marks = []


class Stopwatch(Callback):
    """Times from the end of the first step to the end of training; start-up is timed apart."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 1 and not _marks:
            _marks.append(time.perf_counter())

    def on_train_end(self, *_):
        _marks[1:] = [time.perf_counter()]


def fit(steps, tasks=3, args=()):
    """The real command, with its logger, progress bar and checkpoints."""
    length = [f"--data.steps_per_task={steps // tasks}", f"--data.num_tasks={tasks}", "--trainer.accelerator=cpu"]
    if main(["fit", *args, *length, "--trainer.callbacks+=benchmarks.subjects.Stopwatch"]) != 0:
        raise RuntimeError("fit failed")
    return (_marks[1] - _marks[0]) / (steps - 1)


class ForeignCNN(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = SmallCNN()

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class HandWrittenEvaluation(Callback):
    def __init__(self, sets):
        self.sets = [[part.split(250) for part in one[:2000]] for one in sets]
        self.curves = []

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        module.eval()
        self.curves.append(
            [sum((module(x).argmax(1) == y).sum() for x, y in zip(*one, strict=True)).item() for one in self.sets]
        )
        module.train()


def foreign_cnn(steps, by_hand=False):
    images, labels = load_mnist("test")
    sets = [TensorDataset(images.rot90(turns, (2, 3)).contiguous() / 255, labels) for turns in range(3)]
    callbacks = [HandWrittenEvaluation(sets)] if by_hand else [PerIterationEvalCallback(sets), GapMetricsCallback()]
    model, quiet = (
        ForeignCNN(),
        {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False},
    )
    for one in sets:
        trainer = Trainer(accelerator="cpu", max_steps=steps // 3, callbacks=[*callbacks, Stopwatch()], **quiet)
        trainer.fit(model, DataLoader(one, 128, shuffle=True))
    return (_marks[1] - _marks[0]) / (steps - 1)


def monitor_against_hand(samples):
    """Not a time, but the speed-up of `GapMonitor.step` on that CNN. The two take turns, as processes vary too much."""
    images, labels = load_mnist("test")
    sets = [TensorDataset(images[:samples].rot90(k, (2, 3)).contiguous() / 255, labels[:samples]) for k in range(3)]
    model, by_hand = SmallCNN(), HandWrittenEvaluation(sets)
    with GapMonitor(model, sets) as monitor:
        monitor.begin_task()
        ratios = [
            timeit(lambda: by_hand.on_train_batch_end(None, model), number=1) / timeit(monitor.step, number=1)
            for _ in range(100)
        ]
    return median(ratios)


def many_tasks(tasks):
    """Not a step's time, but the seconds that summing up the run takes at all its switches, at 500 steps a task."""
    scores = np.random.default_rng(0).uniform(80, 95, (500 * tasks + 1, tasks))
    summarizer, start = Summarizer(), time.perf_counter()
    for task in range(1, tasks + 1):
        ends = tuple(range(500, 500 * task + 1, 500))
        summarizer.summarize(Curves(np.arange(ends[-1] + 1), scores[: ends[-1] + 1], ends, default_task_names(tasks)))
    return time.perf_counter() - start


def checkpoint_share():
    """Not a time, but the share of a default run that goes to saving checkpoints."""
    seconds, save = [], Trainer.save_checkpoint

    def timed(*args, **kwargs):
        start = time.perf_counter()
        save(*args, **kwargs)
        seconds.append(time.perf_counter() - start)

    Trainer.save_checkpoint = timed
    total = 1500 * fit(1500)
    return sum(seconds) / total
