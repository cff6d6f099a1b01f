"""Tasks as views of one set of images: which of them a task has, and where their pixels go."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset
from torchvision.transforms.functional import rotate

from stabgap_pl.data.sources import Images
from stabgap_pl.seeding import Purpose, generator


def rotation_maps(rotations: Sequence[float], height: int, width: int) -> Tensor:
    """For each rotation and pixel, the pixel it comes from (counted from 1), or 0 for background.

    Nearest-neighbour rotation only moves pixels, so rotating one image of pixel numbers serves all images.

    >>> rotation_maps([0, 90], 2, 2).tolist()
    [[1, 2, 3, 4], [2, 4, 1, 3]]
    """
    numbers = torch.arange(1, height * width + 1, dtype=torch.float32).view(1, height, width)
    return torch.stack([rotate(numbers, float(degrees)).flatten() for degrees in rotations]).long()


def permutation_maps(count: int, pixels: int) -> Tensor:
    """The first task keeps the pixels in place. The others are the same for every seed, as rotations are."""
    orders = [generator(0, Purpose.PIXEL_ORDER, task).permutation(pixels) for task in range(1, count)]
    return torch.from_numpy(np.stack([np.arange(pixels), *orders])) + 1


def class_groups(num_classes: int, count: int, seed: int | None = None) -> list[list[int]]:
    """The classes in order, or shuffled by `seed`.

    >>> class_groups(10, 3)
    [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]
    """
    order = np.arange(num_classes) if seed is None else generator(seed, Purpose.CLASS_ORDER).permutation(num_classes)
    return [sorted(group.tolist()) for group in np.array_split(order, count)]


class Tasks:
    """Images under a pixel map for each task. Memory does not grow with the number of tasks.

    Args:
        classes: The classes of each task; None if every task has all images.
        moments: The mean and the standard deviation of each channel, by which inputs are normalised.
    """

    def __init__(
        self, images: Images, pixel_maps: Tensor, classes: list[list[int]] | None = None, moments: Tensor | None = None
    ) -> None:
        self.image_shape = images.pixels.shape[1:]
        self.device = images.pixels.device
        self._pixels, self._labels = functional.pad(images.pixels.flatten(2), (1, 0)), images.labels
        self._pixel_maps = pixel_maps.to(self.device)
        self._moments = None if moments is None else moments.to(self.device)[..., None, None]
        self._members: Tensor | None = None
        self.sizes = [len(images.labels)] * len(pixel_maps)
        if classes is not None:
            members = [torch.isin(images.labels, images.labels.new_tensor(own)).nonzero()[:, 0] for own in classes]
            self._members, self.sizes = torch.cat(members), [len(one) for one in members]
        #: Samples are numbered through all tasks in turn; task k's begin at starts[k - 1].
        self.starts: list[int] = np.cumsum([0, *self.sizes]).tolist()
        self._ends = torch.tensor(self.starts[1:], device=self.device)

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, samples: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """The numbered samples as their tasks show them, scaled to 0..1 or normalised, and their labels."""
        rows = self._rows(samples)
        maps = self._pixel_maps.index_select(0, self.indices_of(samples)).unsqueeze(1)
        pixels = self._pixels.index_select(0, rows).gather(2, maps.expand(-1, self.image_shape[0], -1))
        inputs = pixels.view(-1, *self.image_shape).float().div_(255)
        if self._moments is not None:
            inputs.sub_(self._moments[0]).div_(self._moments[1])
        return inputs.to(dtype), self._labels[rows]

    def indices_of(self, samples: Tensor) -> Tensor:
        """Each sample's task, counted from 0."""
        return torch.bucketize(samples, self._ends, right=True)

    def labels_of(self, samples: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._labels[self._rows(torch.from_numpy(samples).to(self.device))].cpu().numpy()

    def _rows(self, samples: Tensor) -> Tensor:
        return samples % len(self._labels) if self._members is None else self._members[samples]


class TaskDataset(Dataset[tuple[Tensor, Tensor]]):
    """One task as an ordinary dataset."""

    def __init__(self, tasks: Tasks, task_index: int) -> None:
        self._tasks = tasks
        self._samples = range(tasks.starts[task_index], tasks.starts[task_index + 1])

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        return list(zip(*self._tasks.take(torch.tensor([self._samples[i] for i in indices])), strict=True))
