"""The networks that ship with stabgap."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from stabgap_pl.limits import MAX_MLP_WEIGHTS, check_count


class MLP(nn.Module):
    """Fully connected layers with ReLU between them. The defaults are the thesis's 784-400-400-10.

    Args:
        input_size: Values in one flattened input.
        hidden_sizes: Width of each hidden layer.
        num_classes: Logits to return.
    """

    def __init__(self, input_size: int = 784, hidden_sizes: Sequence[int] = (400, 400), num_classes: int = 10) -> None:
        super().__init__()
        sizes = [input_size, *hidden_sizes, num_classes]
        for size in sizes:
            check_count("Each of the MLP's input_size, hidden_sizes and num_classes", size)
        check_count("The MLP's number of weights", sum(a * b for a, b in pairwise(sizes)), most=MAX_MLP_WEIGHTS)
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.layers
        activations = inputs.flatten(1)
        for layer in hidden_layers:
            activations = layer(activations).relu_()
        logits: Tensor = output_layer(activations)
        return logits
