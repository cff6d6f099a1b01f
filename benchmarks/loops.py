"""One training of a CNN, evaluated by hand or by stabgap through each interface. Each function returns seconds a step.

`how` is "by hand", "exact" or "adaptive". By hand, the images are ready in batches of 250.
"""

import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.baselines import rotated
from benchmarks.measuring import per_step
from stabgap_pl import GapMonitor, SlimResNet18, SmallCNN

BATCH_SIZE, LR = 32, 0.05


class PoolingCNN(nn.Module):
    """As tutorials write one."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
        self.head = nn.Linear(32 * 7 * 7, 10)

    def forward(self, images):
        features = functional.max_pool2d(functional.relu(self.first(images)), 2)
        features = functional.max_pool2d(functional.relu(self.second(features)), 2)
        return self.head(features.view(len(images), -1))


NETWORKS = {"PoolingCNN": PoolingCNN, "SmallCNN": SmallCNN, "SlimResNet18": SlimResNet18}


class Job:
    """Three rotations of MNIST. Each task trains on all rotations so far."""

    def __init__(self, network, how, steps, samples=2000, device="cpu"):
        torch.manual_seed(0)
        self.network, self.by_hand, self.curves, self._marks = NETWORKS[network](), how == "by hand", [], []
        self.options = {"adaptive": True} if how == "adaptive" else {}
        self.network.to(device)
        images, labels = (part.to(device) for part in rotated("test", 3))
        images = images.view(-1, 1, 28, 28)
        self.sets = [TensorDataset(images[at:][:samples], labels[at:][:samples]) for at in (0, 10_000, 20_000)]
        others = (torch.arange(30_000) % 10_000 >= samples).nonzero()[:, 0].chunk(3)
        pools = [torch.cat(others[: task + 1]) for task in range(3)]
        drawn = [pool[torch.randint(len(pool), (BATCH_SIZE * (steps // 3),))] for pool in pools]
        self.training = [TensorDataset(images[rows], labels[rows]) for rows in drawn]

    def after_update(self, model=None):
        if self.by_hand:
            self._evaluate(model or self.network)
        self._marks.append(time.perf_counter())

    def seconds(self):
        return per_step(self._marks[0], self._marks[-1], len(self._marks) - 1)

    @torch.no_grad()
    def _evaluate(self, model):
        model.eval()
        batches = [zip(*(part.split(250) for part in one.tensors), strict=True) for one in self.sets]
        self.curves.append([sum((model(x).argmax(1) == y).sum() for x, y in own).item() for own in batches])
        model.train()


def plain(**arguments):
    job = Job(**arguments)
    optimizer = torch.optim.SGD(job.network.parameters(), lr=LR)
    monitor = None if job.by_hand else GapMonitor(job.network, job.sets, **job.options)
    for samples in job.training:
        if monitor:
            monitor.begin_task()
        for images, labels in DataLoader(samples, BATCH_SIZE):
            optimizer.zero_grad()
            functional.cross_entropy(job.network(images), labels).backward()
            optimizer.step()
            if monitor:
                monitor.step()
            job.after_update()
    return job.seconds()


def lightning(**arguments):
    from lightning.pytorch import LightningModule, Trainer

    from stabgap_pl import PerIterationEvalCallback

    job = Job(**arguments)

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = job.network

        def forward(self, images):
            return self.network(images)

        def training_step(self, batch):
            return functional.cross_entropy(self(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            job.after_update()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=LR)

    module, callbacks = Module(), [] if job.by_hand else [PerIterationEvalCallback(job.sets, **job.options)]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    for samples in job.training:
        trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=[*callbacks], **quiet)
        trainer.fit(module, DataLoader(samples, BATCH_SIZE))
    return job.seconds()


def huggingface(**arguments):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from stabgap_pl.integrations.huggingface import GapCallback

    job = Job(**arguments)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = job.network

        def forward(self, pixel_values, labels):
            logits = self.network(pixel_values)
            return {"loss": functional.cross_entropy(logits, labels), "logits": logits}

    class Timer(TrainerCallback):
        def on_step_end(self, *_, **__):
            job.after_update()

    def named(samples):
        return [{"pixel_values": image, "labels": label} for image, label in samples]

    model, gaps = Model(), [] if job.by_hand else [GapCallback([*map(named, job.sets)], **job.options)]
    sizes = {"per_device_train_batch_size": BATCH_SIZE, "per_device_eval_batch_size": 250, "num_train_epochs": 1}
    sgd = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    for samples in job.training:
        settings = TrainingArguments("out", **sizes, **sgd, **quiet)
        Trainer(model, settings, train_dataset=named(samples), callbacks=[Timer(), *gaps]).train()
    return job.seconds()


def avalanche(**arguments):
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import as_taskaware_classification_dataset
    from avalanche.core import SupervisedPlugin
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin

    from stabgap_pl.integrations.avalanche import GapPlugin

    job = Job(**arguments)

    class Timer(SupervisedPlugin):
        def after_training_iteration(self, *_, **__):
            job.after_update()

    gaps = [] if job.by_hand else [GapPlugin(job.sets, seen_only=False, **job.options)]
    strategy = Naive(
        model=job.network,
        optimizer=torch.optim.SGD(job.network.parameters(), lr=LR),
        train_mb_size=BATCH_SIZE,
        plugins=[Timer(), *gaps],
        evaluator=EvaluationPlugin(loggers=[]),
    )
    strategy.train(
        benchmark_from_datasets(train=[*map(as_taskaware_classification_dataset, job.training)]).train_stream
    )
    return job.seconds()
