"""stabgap's side of each comparison. Each function returns seconds a step."""

import time

import numpy as np
from lightning.pytorch import Callback, Trainer

from benchmarks.measuring import per_step
from stabgap_pl.cli.main import main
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


def fit(steps, tasks=3, args=(), device="cpu"):
    """The real command, with its logger, progress bar and checkpoints."""
    length = [f"--data.steps_per_task={steps // tasks}", f"--data.num_tasks={tasks}", f"--trainer.accelerator={device}"]
    _marks.clear()
    if main(["fit", *args, *length, "--trainer.callbacks+=benchmarks.subjects.Stopwatch"]) != 0:
        raise RuntimeError("fit failed")
    return per_step(*_marks, steps - 1)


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
