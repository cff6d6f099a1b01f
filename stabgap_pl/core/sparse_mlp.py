"""A faster forward pass for an MLP on inputs that are mostly zero, as MNIST's are, on the CPU.

It adds the same float32 products as the plain pass, less those with a zero, in another order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from stabgap_pl.core.torch_internals import runs_only

_MOST_NONZERO_SHARE = 0.35  # above this a dense product is as fast
# Within these nothing overflows. The plain pass hands on an infinity or a NaN, which this one could drop.
_LARGEST_INPUT, _LARGEST_GAIN = 1e4, 1e30
_RUN = 8  # rows are padded to runs of this many values, so that choosing rows copies runs, not single values
_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_IS_AMD_WITH_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and not _IS_INTEL
# Blocks of output columns keep the weights in the L2 cache. AMD's processors with AVX-512 are faster without.
_COLUMNS_AT_ONCE = 400 if _IS_AMD_WITH_AVX512 else 80
# oneDNN uses AVX-512 on every make of processor, and the default BLAS only on Intel's. Otherwise the BLAS is faster.
_FEWEST_ROWS_FOR_ONEDNN = 500 if _IS_AMD_WITH_AVX512 else math.inf


@dataclass(frozen=True)
class SparseRows:
    """Rows in CSR form. Each ends in a 1 in an extra column, which picks up the bias."""

    columns: Tensor
    values: Tensor
    first_runs: NDArray[np.int64]
    width: int

    @classmethod
    def of(cls, inputs: Tensor) -> SparseRows | None:
        """None if this path does not apply to these inputs, or would not win."""
        if inputs.device.type != "cpu" or inputs.dtype != torch.float32 or inputs.ndim < 2:
            return None
        if inputs.count_nonzero() > _MOST_NONZERO_SHARE * inputs.numel() or not inputs.abs().max() < _LARGEST_INPUT:
            return None
        dense = functional.pad(inputs.flatten(1), (0, 1), value=1).numpy()
        rows, columns = dense.nonzero()
        counts = np.bincount(rows, minlength=len(dense))
        first_runs = np.concatenate([[0], np.cumsum(-(-counts // _RUN))])
        slots = np.arange(len(rows)) + (_RUN * first_runs[:-1] - (np.cumsum(counts) - counts))[rows]
        packed_columns = np.full(_RUN * first_runs[-1], dense.shape[1] - 1, np.int32)
        packed_values = np.zeros(len(packed_columns), np.float32)
        packed_columns[slots], packed_values[slots] = columns, dense[rows, columns]
        runs = (torch.from_numpy(packed).view(-1, _RUN) for packed in (packed_columns, packed_values))
        return cls(next(runs), next(runs), first_runs, dense.shape[1] - 1)

    def select(self, rows: NDArray[np.int64]) -> SparseRows:
        lengths = self.first_runs[rows + 1] - self.first_runs[rows]
        first_runs = np.concatenate([[0], np.cumsum(lengths)])
        runs = torch.from_numpy(np.arange(first_runs[-1]) + np.repeat(self.first_runs[rows] - first_runs[:-1], lengths))
        return SparseRows(self.columns.index_select(0, runs), self.values.index_select(0, runs), first_runs, self.width)


class SparseForward:
    """The forward pass of a plain MLP with the weights it has now."""

    @classmethod
    def of(cls, layers: Sequence[nn.Linear]) -> SparseForward | None:
        """None unless these are nothing but float32 layers on the CPU, with weights of an ordinary size."""
        if len(layers) < 2 or not all(map(_is_plain_linear, layers)):
            return None
        gain = math.prod(1 + _norm(layer.weight) + _norm(layer.bias) for layer in layers)
        return cls(layers) if gain < _LARGEST_GAIN else None

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        (weight, bias), *later = ((layer.weight.detach(), layer.bias.detach()) for layer in layers)
        self.width = weight.shape[1]
        pairs = zip(weight.split(_COLUMNS_AT_ONCE), bias.split(_COLUMNS_AT_ONCE), strict=True)
        self._blocks = [torch.cat([weights.T, biases.unsqueeze(0)]) for weights, biases in pairs]
        self._later = later

    @cached_property
    def _later_for_onednn(self) -> list[tuple[Tensor, Tensor]]:
        return [(weight.to_mkldnn(), bias.to_mkldnn()) for weight, bias in self._later]

    def __call__(self, rows: SparseRows) -> Tensor:
        columns, values = rows.columns.view(-1), rows.values.view(-1)
        offsets = torch.from_numpy(_RUN * rows.first_runs).int()
        parts = [
            functional.embedding_bag(
                columns, block, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
            )
            for block in self._blocks
        ]
        activations = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        later, onednn = self._later, torch.backends.mkldnn
        if len(activations) >= _FEWEST_ROWS_FOR_ONEDNN and onednn.is_available() and onednn.enabled:
            activations, later = activations.to_mkldnn(), self._later_for_onednn
        for weight, bias in later:
            activations = functional.linear(activations.relu_(), weight, bias)
        return activations.to_dense()


def _is_plain_linear(layer: nn.Linear) -> bool:
    return (
        type(layer) is nn.Linear
        and runs_only(layer, nn.Linear.forward)
        and layer.bias is not None
        and (layer.weight.dtype, layer.weight.device.type) == (torch.float32, "cpu")
        and not torch.overrides.has_torch_function((layer.weight, layer.bias))
    )


def _norm(tensor: Tensor) -> float:
    flat = tensor.detach().reshape(-1)
    return math.sqrt(flat.dot(flat))
