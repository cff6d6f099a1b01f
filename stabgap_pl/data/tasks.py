"""Tasks that show the same images with their pixels moved."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset
from torchvision.transforms.functional import rotate


def rotation_maps(rotations: Sequence[float], height: int, width: int) -> Tensor:
    """For each rotation and pixel, the pixel it comes from (counted from 1), or 0 for background.

    Nearest-neighbour rotation only moves pixels, so rotating one image of pixel numbers serves all images.

    >>> rotation_maps([0, 90], 2, 2).tolist()
    [[1, 2, 3, 4], [2, 4, 1, 3]]
    """
    numbers = torch.arange(1, height * width + 1, dtype=torch.float32).view(1, height, width)
    return torch.stack([rotate(numbers, float(degrees)).flatten() for degrees in rotations]).long()


class Tasks:
    """One set of uint8 images under several pixel maps. Memory does not grow with the number of tasks."""

    def __init__(self, images: Tensor, labels: Tensor, pixel_maps: Tensor) -> None:
        self.image_shape = images.shape[1:]
        self.labels = labels
        self._pixels = functional.pad(images.flatten(2), (1, 0))
        self._pixel_maps = pixel_maps.to(images.device)

    def __len__(self) -> int:
        return len(self._pixel_maps)

    @property
    def samples_per_task(self) -> int:
        return len(self.labels)

    def take(self, task_indices: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Image `samples[i]` as task `task_indices[i]` shows it, scaled to 0..1, and its label."""
        maps = self._pixel_maps.index_select(0, task_indices).unsqueeze(1).expand(-1, self.image_shape[0], -1)
        pixels = self._pixels.index_select(0, samples).gather(2, maps)
        return pixels.view(-1, *self.image_shape).float().div_(255), self.labels[samples]


class TaskDataset(Dataset[tuple[Tensor, Tensor]]):
    """One task as an ordinary dataset."""

    def __init__(self, tasks: Tasks, task_index: int) -> None:
        self._tasks = tasks
        self._task_index = task_index

    def __len__(self) -> int:
        return self._tasks.samples_per_task

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        samples = torch.tensor(indices)
        return list(zip(*self._tasks.take(torch.full_like(samples, self._task_index), samples), strict=True))
