"""A sequence of image tasks as one stream of batches."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from stabgap_pl.data.buffers import BufferType
from stabgap_pl.data.sources import Images, Splits, load_images
from stabgap_pl.data.stream import Plan, Replay, Stream, StreamLoader
from stabgap_pl.data.tasks import TaskDataset, Tasks, class_groups, permutation_maps, rotation_maps
from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_BATCH_SAMPLES, MAX_IMAGE_SIZE, MAX_STEPS, MAX_TASKS, check_count
from stabgap_pl.seeding import Purpose, given_seed

Split = Literal["train", "eval", "test"]

_CPU = torch.device("cpu")
_TEST_BATCH_SIZE = 500


class TaskStreamDataModule(LightningDataModule):
    """Image tasks that arrive one after another. The defaults are the thesis's rotated MNIST.

    The whole stream is one epoch. The order of the batches follows from `seed_everything`.

    Args:
        rotations: One rotated task for each angle, in degrees counter-clockwise.
        steps_per_task: Optimizer updates in each task.
        batch_size: Samples in an update for each task seen so far, over all devices.
        task_type: rotated, permuted (the pixels), or class_split (consecutive classes, with one output layer).
        num_tasks: Default: as many as there are rotations. Another number spreads the angles evenly over their range.
        replay: What a task sees of earlier ones: joint (all their images), buffer, or none.
        buffer_size: Images in the replay buffer.
        grow_batch: If false, or with no replay, every batch has batch_size samples.
        dataset: mnist, fashion_mnist, kmnist, cifar10, cifar100, or a folder with a subfolder for each class.
        root: Where torchvision's data sets are kept.
        image_size: The side to which a folder's images are resized.
        holdout: Share of the training images to set aside and evaluate on, in place of the test set.
        replay_ratio: Old samples in a batch for each of its batch_size new ones. It takes the place of grow_batch.
        buffer_type: per_task or class_balanced, for equal shares of the buffer, or reservoir, for a uniform sample.
        epochs_per_task: Passes over each task's training images, in place of steps_per_task.
        shuffle_classes: With class_split, let the seed decide which classes each task has.
        normalize: Give each channel a mean of 0 and a standard deviation of 1 over the training images.
    """

    def __init__(
        self,
        rotations: Sequence[float] = (0, 80, 160),
        steps_per_task: int = 500,
        batch_size: int = 128,
        task_type: Literal["rotated", "permuted", "class_split"] = "rotated",
        num_tasks: int | None = None,
        replay: Replay = "joint",
        buffer_size: int = 1000,
        grow_batch: bool = True,
        dataset: str = "mnist",
        root: str = "~/.cache/stabgap",
        image_size: int = 32,
        holdout: float = 0.0,
        replay_ratio: float | None = None,
        buffer_type: BufferType = "per_task",
        epochs_per_task: float | None = None,
        shuffle_classes: bool = False,
        normalize: bool = False,
    ) -> None:
        super().__init__()
        check_count("The number of data.rotations", len(rotations), most=MAX_TASKS)
        if not all(map(math.isfinite, rotations)):
            raise InputError(f"data.rotations must be angles in degrees, got {list(rotations)}.")
        self.num_tasks = len(rotations) if num_tasks is None else num_tasks
        check_count("data.num_tasks", self.num_tasks, most=MAX_TASKS)
        check_count("data.steps_per_task", steps_per_task, most=MAX_STEPS // self.num_tasks)
        uses_buffer = replay == "buffer"
        check_count("data.batch_size", batch_size, least=1 + uses_buffer, most=MAX_BATCH_SAMPLES // self.num_tasks)
        check_count("data.buffer_size", buffer_size, least=self.num_tasks - 1 if uses_buffer else 0)
        check_count("data.image_size", image_size, most=MAX_IMAGE_SIZE)
        if not 0 <= holdout < 1:
            raise InputError(f"data.holdout is a share of the training images, from 0 to below 1; got {holdout}.")
        for name, value in (("replay_ratio", replay_ratio), ("epochs_per_task", epochs_per_task)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"data.{name} must be a number above 0, got {value}.")
        if replay_ratio is not None:
            check_count("data.replay_ratio x data.batch_size", round(replay_ratio * batch_size), most=MAX_BATCH_SAMPLES)
        spread = np.linspace(rotations[0], rotations[-1], self.num_tasks).tolist()
        self.rotations: list[float] = list(rotations) if self.num_tasks == len(rotations) else spread
        self.plan = Plan(
            steps_per_task, batch_size, replay, buffer_size, grow_batch, replay_ratio, buffer_type, epochs_per_task
        )
        self.task_type = task_type
        self.dataset = dataset
        self.root = root
        self.image_size = image_size
        self.holdout = holdout
        self.shuffle_classes = shuffle_classes
        self.normalize = normalize

    @property
    def planned_updates(self) -> int:
        """The length of the whole run; it tells the callbacks a finished run from one stopped early."""
        return self.planned_task_ends[-1]

    @cached_property
    def planned_task_ends(self) -> list[int]:
        """Tells the evaluation that no task can end on any other step."""
        ends = self.plan.task_ends(self._sizes())
        check_count("The number of steps in the run", ends[-1], most=MAX_STEPS)
        return ends

    @property
    def current_task(self) -> int:
        """The task of the next update, from 1."""
        return min(bisect_right(self.planned_task_ends, self._steps_done()) + 1, self.num_tasks)

    @property
    def task_classes(self) -> list[list[int]]:
        if self.task_type != "class_split":
            return [[*range(self.num_classes)]] * self.num_tasks
        check_count("With class_split, data.num_tasks", self.num_tasks, most=self.num_classes)
        return class_groups(self.num_classes, self.num_tasks, (given_seed() or 0) if self.shuffle_classes else None)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self._loaded["train"].pixels.shape[1:])

    @property
    def num_classes(self) -> int:
        return int(self._loaded["test"].labels.max()) + 1

    def describe_tasks(self) -> list[str]:
        if self.task_type == "rotated":
            return [f"rotated {degrees:g}" for degrees in self.rotations]
        if self.task_type == "permuted":
            return ["original", *["permuted"] * (self.num_tasks - 1)]
        return [
            f"classes {', '.join(map(str, group)) if self.shuffle_classes else f'{group[0]}-{group[-1]}'}"
            for group in self.task_classes
        ]

    def check_batches(self, trainer: Trainer | None) -> None:
        plan, smallest = self.plan, min(self._sizes())
        if plan.batch_size > smallest:
            raise InputError(f"data.batch_size is {plan.batch_size}, but a task has only {smallest} training images.")
        if plan.replay == "buffer" and plan.buffer_type == "class_balanced":
            check_count("With class_balanced, data.buffer_size", plan.buffer_size, least=self.num_classes)
        parts = trainer.world_size * trainer.accumulate_grad_batches if trainer else 1
        if plan.batch_size % parts or sum(plan.counts(1)) % parts:
            raise InputError(
                f"data.batch_size ({plan.batch_size}), with and without replay, must be a multiple of {parts}: "
                "each batch is split over the devices and trainer.accumulate_grad_batches."
            )

    def tasks(self, split: Split, device: torch.device = _CPU) -> Tasks:
        images = Images(*(tensor.to(device) for tensor in self._images[split]))
        _, height, width = self.image_shape
        if self.task_type == "permuted":
            maps = permutation_maps(self.num_tasks, height * width)
        else:
            maps = rotation_maps(self.rotations if self.task_type == "rotated" else [0] * self.num_tasks, height, width)
        return Tasks(images, maps, self.task_classes if self.task_type == "class_split" else None, self._moments)

    def train_dataloader(self) -> StreamLoader:
        trainer = self.trainer
        self.check_batches(trainer)
        tasks = self.tasks("train", trainer.strategy.root_device if trainer else _CPU)
        #: That of the latest loader.
        self.stream = Stream(tasks, self.plan, given_seed() or 0)
        if trainer is None:
            return StreamLoader(self.stream)
        return StreamLoader(
            self.stream, self._steps_done, trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches
        )

    def eval_dataloader(self) -> list[DataLoader[tuple[Tensor, Tensor]]]:
        """What the curves are measured on: the held-out images if there are any, else the test set."""
        return self._loaders("eval")

    def test_dataloader(self) -> list[DataLoader[tuple[Tensor, Tensor]]]:
        return self._loaders("test")

    @cached_property
    def _loaded(self) -> Splits:
        return load_images(self.dataset, Path(self.root).expanduser().absolute(), self.image_size, Path.cwd())

    @cached_property
    def _images(self) -> dict[Split, Images]:
        train, test = self._loaded["train"], self._loaded["test"]
        train, evaluated = train.split_off(self.holdout, Purpose.HOLDOUT) if self.holdout else (train, test)
        return {"train": train, "eval": evaluated, "test": test}

    def _loaders(self, split: Split) -> list[DataLoader[tuple[Tensor, Tensor]]]:
        tasks = self.tasks(split)
        return [DataLoader(TaskDataset(tasks, index), _TEST_BATCH_SIZE) for index in range(len(tasks))]

    @cached_property
    def _moments(self) -> Tensor | None:
        return self._images["train"].moments() if self.normalize else None

    def _sizes(self) -> list[int]:
        counts = self._images["train"].labels.bincount(minlength=self.num_classes)
        return [int(counts[classes].sum()) for classes in self.task_classes]

    def _steps_done(self) -> int:
        return self.trainer.global_step if self.trainer else 0
