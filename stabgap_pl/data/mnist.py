"""The copy of MNIST inside the package; see MNIST-LICENSE.txt."""

from functools import cache
from importlib.resources import files
from typing import Literal

import numpy as np
import torch
from torch import Tensor


@cache
def load_mnist(split: Literal["train", "test"]) -> tuple[Tensor, Tensor]:
    """uint8 images of shape (N, 1, 28, 28), and their labels."""
    with (files("stabgap_pl.data") / "mnist.npz").open("rb") as file, np.load(file) as arrays:
        return torch.from_numpy(arrays[f"x_{split}"]).unsqueeze(1), torch.from_numpy(arrays[f"y_{split}"]).long()
