"""Rotated MNIST as one stream of incrementally joined tasks."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from stabgap_pl.data.mnist import TRAIN_SIZE, load_mnist
from stabgap_pl.data.stream import JointStream, StreamLoader
from stabgap_pl.data.tasks import TaskDataset, Tasks, rotation_maps
from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_BATCH_SAMPLES, MAX_STEPS, MAX_TASKS, check_count
from stabgap_pl.seeding import global_seed

_TEST_BATCH_SIZE = 1000


class TaskStreamDataModule(LightningDataModule):
    """Rotated MNIST, where each task trains on its own images and on those of all earlier tasks.

    The whole stream is one epoch. The order of the batches follows from `seed_everything`.

    Args:
        rotations: One task for each angle, in degrees counter-clockwise.
        steps_per_task: Optimizer updates in each task.
        batch_size: Samples in an update for each task seen so far, over all devices.
    """

    image_shape = (1, 28, 28)
    num_classes = 10

    def __init__(
        self, rotations: Sequence[float] = (0, 80, 160), steps_per_task: int = 500, batch_size: int = 128
    ) -> None:
        super().__init__()
        check_count("The number of data.rotations", len(rotations), most=MAX_TASKS)
        if not all(map(math.isfinite, rotations)):
            raise InputError(f"data.rotations must be angles in degrees, got {list(rotations)}.")
        check_count("data.steps_per_task", steps_per_task, most=MAX_STEPS // len(rotations))
        check_count("data.batch_size", batch_size, most=min(TRAIN_SIZE, MAX_BATCH_SAMPLES // len(rotations)))
        self.rotations = list(rotations)
        self.steps_per_task = steps_per_task
        self.batch_size = batch_size

    @property
    def planned_updates(self) -> int:
        """The length of the whole run; it tells the callbacks a finished run from one stopped early."""
        return len(self.rotations) * self.steps_per_task

    @property
    def current_task(self) -> int:
        """The task of the next update, from 1."""
        return min(self._steps_done() // self.steps_per_task + 1, len(self.rotations))

    def check_batch_splits(self, trainer: Trainer) -> None:
        parts = trainer.world_size * trainer.accumulate_grad_batches
        if self.batch_size % parts:
            raise InputError(
                f"data.batch_size ({self.batch_size}) must be a multiple of {parts}: "
                "each batch is split over the devices and trainer.accumulate_grad_batches."
            )

    def train_dataloader(self) -> StreamLoader:
        trainer = self.trainer
        device = trainer.strategy.root_device if trainer else torch.device("cpu")
        stream = JointStream(self._tasks("train", device), self.steps_per_task, self.batch_size, global_seed())
        if trainer is None:
            return StreamLoader(stream, self._steps_done)
        self.check_batch_splits(trainer)
        return StreamLoader(
            stream, self._steps_done, trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches
        )

    def test_dataloader(self) -> list[DataLoader[tuple[Tensor, Tensor]]]:
        tasks = self._tasks("test", torch.device("cpu"))
        return [DataLoader(TaskDataset(tasks, index), _TEST_BATCH_SIZE) for index in range(len(tasks))]

    def _tasks(self, split: Literal["train", "test"], device: torch.device) -> Tasks:
        images, labels = load_mnist(split)
        return Tasks(images.to(device), labels.to(device), rotation_maps(self.rotations, *images.shape[2:]))

    def _steps_done(self) -> int:
        return self.trainer.global_step if self.trainer else 0
