"""Predictions through the sparse forward pass, where that computes what the model would."""

from collections.abc import Iterator
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn

from stabgap_pl.core.eval_batches import EvalBatches
from stabgap_pl.core.eval_sets import Positions
from stabgap_pl.core.host import Host
from stabgap_pl.core.observers import Predicted
from stabgap_pl.core.sparse_mlp import SparseForward, SparseRows

_ROWS_AT_ONCE, _ROWS_TO_SHARE_OUT = 2000, 250

_Chunk = tuple[Positions, SparseRows, Tensor]


class _Samples:
    """All the samples a task may be scored on, as sparse rows."""

    def __init__(self, positions: Positions, rows: SparseRows, targets: Tensor, varies: bool, at_once: int) -> None:
        self.width = rows.width
        self._rows, self._targets, self._at_once = rows, targets, at_once
        self._row_of, self._sorted = positions.argsort(), np.sort(positions)
        self.fixed = None if varies else self.chunks(positions)

    def chunks(self, positions: Positions) -> list[_Chunk]:
        parts = np.array_split(positions, -(-len(positions) // self._at_once))
        rows = (self._row_of[self._sorted.searchsorted(part)] for part in parts)
        return [(part, self._rows.select(own), self._targets[own]) for part, own in zip(parts, rows, strict=True)]


_SAMPLES: WeakKeyDictionary[EvalBatches, _Samples | None] = WeakKeyDictionary()


class SparseEngine:
    def __init__(self, forward: SparseForward, host: Host) -> None:
        self._forward, self._host = forward, host

    @classmethod
    def of(cls, model: nn.Module, host: Host) -> SparseEngine | None:
        """A model opts in with `relu_layers`: the linear layers, with ReLU between them, that are all it computes."""
        layers = getattr(model, "relu_layers", None) if hasattr(type(model), "relu_layers") else None
        is_plain = host.precision == "32-true" and not host.changes_batches_on_device
        forward = SparseForward.of(layers) if layers and is_plain else None
        return None if forward is None else cls(forward, host)

    def serves(self, batches: EvalBatches) -> bool:
        """Whether this task's inputs suit it."""
        if batches not in _SAMPLES:
            _SAMPLES[batches] = self._sparse_samples(batches)
        samples = _SAMPLES[batches]
        return samples is not None and samples.width == self._forward.width

    def predictions(self, batches: EvalBatches, step: int, part: slice) -> Iterator[Predicted]:
        samples = cast(_Samples, _SAMPLES[batches])
        return self._predicted((samples.fixed or samples.chunks(batches.positions(step)))[part])

    def select(self, batches: EvalBatches, positions: Positions) -> Iterator[Predicted]:
        return self._predicted(cast(_Samples, _SAMPLES[batches]).chunks(positions))

    def _predicted(self, chunks: list[_Chunk]) -> Iterator[Predicted]:
        return (Predicted(positions, self._forward(rows), targets) for positions, rows, targets in chunks)

    def _sparse_samples(self, batches: EvalBatches) -> _Samples | None:
        pair = batches.as_one_pair(self._host)
        rows = None if pair is None else SparseRows.of(pair[1])
        if pair is None or rows is None:
            return None
        batches.release()
        at_once = _ROWS_AT_ONCE if self._host.processes == 1 else _ROWS_TO_SHARE_OUT
        return _Samples(pair[0], rows, pair[2], batches.varies, at_once)
