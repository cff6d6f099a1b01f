"""Labelled images from the shipped MNIST, torchvision's data sets or a folder."""

import os
import re
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torchvision import datasets
from torchvision.transforms.functional import pil_to_tensor

from stabgap_pl.data.folder_layout import find_splits, visible_subfolders
from stabgap_pl.data.mnist import load_mnist
from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_DATASET_BYTES, check_count
from stabgap_pl.seeding import Purpose, generator

_TORCHVISION = {
    "fashionmnist": (datasets.FashionMNIST, "the four unpacked IDX files in {root}/FashionMNIST/raw"),
    "kmnist": (datasets.KMNIST, "the four unpacked IDX files in {root}/KMNIST/raw"),
    "cifar10": (datasets.CIFAR10, "cifar-10-python.tar.gz in {root}"),
    "cifar100": (datasets.CIFAR100, "cifar-100-python.tar.gz in {root}"),
}
_TEST_SHARE_OF_UNSPLIT_FOLDER = 0.2


class Images(NamedTuple):
    """uint8 pixels of shape (N, channels, height, width), and labels from 0."""

    pixels: Tensor
    labels: Tensor

    def moments(self) -> Tensor:
        """The mean and the standard deviation of each channel, on a scale of 0 to 1. A constant channel gets 1."""
        counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in self.pixels.unbind(1)]).double()
        shares, levels = counts / counts.sum(1, keepdim=True), torch.arange(256).double() / 255
        mean = shares @ levels
        deviation = (shares * (levels - mean[:, None]) ** 2).sum(1).sqrt()
        return torch.stack([mean, deviation.where(deviation > 0, 1)]).float()

    def split_off(self, share: float, purpose: Purpose) -> tuple[Images, Images]:
        """The rest, and `share` of each class. The choice is the same for every seed, as a test set's is."""
        chosen = torch.zeros_like(self.labels, dtype=torch.bool)
        for label in self.labels.unique().tolist():
            members = generator(0, purpose, label).permutation(np.flatnonzero(self.labels == label))
            chosen[members[: max(1, round(share * len(members)))].tolist()] = True
        return Images(self.pixels[~chosen], self.labels[~chosen]), Images(self.pixels[chosen], self.labels[chosen])


Splits = dict[Literal["train", "test"], Images]


def image_folder(dataset: str, working_folder: Path) -> Path | None:
    """None for a data set that is known by name."""
    return None if _plain_name(dataset) in ("mnist", *_TORCHVISION) else working_folder / Path(dataset).expanduser()


@lru_cache(maxsize=2)  # a sweep's worker loads its data once
def load_images(dataset: str, root: Path, image_size: int, working_folder: Path) -> Splits:
    name, folder = _plain_name(dataset), image_folder(dataset, working_folder)
    if name == "mnist":
        return {"train": Images(*load_mnist("train")), "test": Images(*load_mnist("test"))}
    if folder is None:
        return {"train": _from_torchvision(name, root, train=True), "test": _from_torchvision(name, root, train=False)}
    if not folder.is_dir():
        raise InputError(f"data.dataset is {dataset!r}: neither a folder nor one of mnist, {', '.join(_TORCHVISION)}.")
    return _from_folder(folder, image_size)


def _plain_name(dataset: str) -> str:
    return re.sub(r"[-_ ]", "", dataset.lower())


def _from_torchvision(name: str, root: Path, train: bool) -> Images:
    kind, files = _TORCHVISION[name]
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Workers that start together would read each other's half-written downloads.
        with FileLock(root / f".{name}.lock") if os.access(root, os.W_OK) else nullcontext():
            data = kind(str(root), train=train, download=True)
    except (RuntimeError, OSError) as error:
        raise InputError(f"Could not download or read {kind.__name__}. Put {files.format(root=root)}.") from error
    pixels = torch.as_tensor(data.data)
    pixels = pixels.unsqueeze(1) if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
    return Images(pixels, torch.as_tensor(data.targets).long())


def _from_folder(folder: Path, size: int) -> Splits:
    splits = find_splits(folder)
    if splits is None:
        train, test = _read_classes(folder, size)[0].split_off(_TEST_SHARE_OF_UNSPLIT_FOLDER, Purpose.TEST_SPLIT)
        return {"train": train, "test": test}
    (train, train_classes), (test, test_classes) = (_read_classes(split, size) for split in splits)
    if train_classes != test_classes:  # the labels would silently mean other classes
        raise InputError(f"In {folder}, only one split has the class {min({*train_classes} ^ {*test_classes})!r}.")
    return {"train": train, "test": test}


class _VisibleImages(datasets.ImageFolder):  # type: ignore[misc]
    """Leaves out what editors and file managers add, such as .ipynb_checkpoints and ._photo.jpg."""

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        classes = sorted(path.name for path in visible_subfolders(Path(directory)))
        if not classes:
            raise FileNotFoundError("it has no subfolder.")
        return classes, {name: label for label, name in enumerate(classes)}


def is_image(path: Path) -> bool:
    """By its path within the data set."""
    return datasets.folder.is_image_file(path.name) and not any(part.startswith(".") for part in path.parts)


def _read_classes(folder: Path, size: int) -> tuple[Images, list[str]]:
    try:
        found = _VisibleImages(folder, is_valid_file=lambda path: is_image(Path(path).relative_to(folder)))
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"{folder} needs a subfolder of images for each class: {error}") from error
    check_count(f"The number of classes in {folder}", len(found.classes), least=2)
    check_count(f"The size in bytes of {folder} at data.image_size", len(found) * 3 * size**2, most=MAX_DATASET_BYTES)
    pixels = torch.empty(len(found), 3, size, size, dtype=torch.uint8)
    for index, (path, _) in enumerate(found.samples):
        try:
            pixels[index] = pil_to_tensor(found.loader(path).resize((size, size)))
        except OSError as error:
            raise InputError(f"{path} is not a readable image.") from error
    return Images(pixels, torch.tensor(found.targets)), found.classes
