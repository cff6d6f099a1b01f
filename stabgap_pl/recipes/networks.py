"""The networks that ship with stabgap. In a config, sizes left null follow from the data."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from torch import Tensor, nn

from stabgap_pl.core.torch_internals import runs_only
from stabgap_pl.limits import MAX_WEIGHTS, check_count

_MNIST_SHAPE = (1, 28, 28)
_MNIST_CLASSES = 10


class MLP(nn.Module):
    """Fully connected layers with ReLU between them. On MNIST the defaults are the thesis's 784-400-400-10.

    Args:
        input_size: Values in one flattened input; null for the data's, else MNIST's.
        hidden_sizes: Width of each hidden layer.
        num_classes: Logits to return; null for the data's, else MNIST's.
    """

    def __init__(
        self, input_size: int | None = None, hidden_sizes: Sequence[int] = (400, 400), num_classes: int | None = None
    ) -> None:
        super().__init__()
        sizes = [input_size or math.prod(_MNIST_SHAPE), *hidden_sizes, num_classes or _MNIST_CLASSES]
        _check_sizes(sizes, sum(a * b for a, b in pairwise(sizes)))
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))

    @property
    def linear_layers(self) -> list[nn.Linear]:
        return cast(list[nn.Linear], list(self.layers))

    @property
    def relu_layers(self) -> list[nn.Linear] | None:
        """The layers, if calling the network runs nothing else. Evaluation may then take a faster route."""
        return self.linear_layers if runs_only(self, MLP.forward) else None

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.layers
        activations = inputs.flatten(1)
        for layer in hidden_layers:
            activations = layer(activations).relu_()
        logits: Tensor = output_layer(activations)
        return logits


class SmallCNN(nn.Sequential):
    """3x3 convolutions that each halve the image, then one hidden layer.

    Args:
        input_shape: Channels, height and width; null for the data's, else MNIST's.
        channels: Output channels of each convolution.
        hidden_size: Width of the fully connected layer.
        num_classes: Logits to return; null for the data's, else MNIST's.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | None = None,
        channels: Sequence[int] = (16, 32),
        hidden_size: int = 128,
        num_classes: int | None = None,
    ) -> None:
        depth, *sides = input_shape or _MNIST_SHAPE
        depths, classes = [depth, *channels], num_classes or _MNIST_CLASSES
        features = depths[-1] * math.prod(math.ceil(side / 2 ** len(channels)) for side in sides)
        weights = 9 * sum(a * b for a, b in pairwise(depths)) + (features + classes) * hidden_size
        _check_sizes([*depths, hidden_size, classes], weights)
        super().__init__(
            *(layer for a, b in pairwise(depths) for layer in (nn.Conv2d(a, b, 3, stride=2, padding=1), nn.ReLU())),
            nn.Flatten(),
            nn.Linear(features, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, classes),
        )


class SlimResNet18(nn.Sequential):
    """ResNet-18 for small images with 20 base channels, as in Lopez-Paz and Ranzato's GEM (NeurIPS 2017).

    Args:
        input_shape: Channels, height and width; null for the data's, else MNIST's.
        base_channels: Those of the first of the four stages. Each later one has twice as many, at half the size.
        num_classes: Logits to return; null for the data's, else MNIST's.

    >>> sum(weights.numel() for weights in SlimResNet18((3, 32, 32)).parameters())
    1094750
    """

    def __init__(
        self, input_shape: Sequence[int] | None = None, base_channels: int = 20, num_classes: int | None = None
    ) -> None:
        depth, classes = (input_shape or _MNIST_SHAPE)[0], num_classes or _MNIST_CLASSES
        _check_sizes([depth, base_channels, classes], 2800 * base_channels**2 + 8 * base_channels * classes)
        widths = [base_channels, *(base_channels * 2**stage for stage in range(4) for _ in range(2))]
        super().__init__(
            *_normalised_convolution(depth, base_channels, 3),
            nn.ReLU(inplace=True),
            *(_ResidualBlock(a, b) for a, b in pairwise(widths)),
            _SpatialMean(),
            nn.Linear(widths[-1], classes),
        )


class _ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = 1 if before == after else 2
        self.layers = nn.Sequential(
            *_normalised_convolution(before, after, 3, stride),
            nn.ReLU(inplace=True),
            *_normalised_convolution(after, after, 3),
        )
        self.shortcut = nn.Sequential(*(_normalised_convolution(before, after, 1, stride) if stride > 1 else ()))

    def forward(self, inputs: Tensor) -> Tensor:
        total: Tensor = self.layers(inputs) + self.shortcut(inputs)
        return total.relu_()


class _SpatialMean(nn.Module):
    """Adaptive pooling has no deterministic gradient on CUDA."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.mean((2, 3))


def _normalised_convolution(before: int, after: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(after)]


def _check_sizes(sizes: list[int], weights: int) -> None:
    for size in sizes:
        check_count("The size of each of the network's layers", size)
    check_count("The network's number of weights", weights, most=MAX_WEIGHTS)
