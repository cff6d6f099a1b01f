"""Predictions through the sparse forward pass, where that computes what the model would."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn

from stabgap_pl.core.eval_batches import EvalBatches
from stabgap_pl.core.eval_sets import Positions
from stabgap_pl.core.host import Host
from stabgap_pl.core.observers import Predicted
from stabgap_pl.core.sparse_mlp import SparseForward, SparseRows

_ROWS_AT_ONCE = 2000


class _Samples:
    """All the samples a task may be scored on, as sparse rows."""

    def __init__(self, positions: Positions, rows: SparseRows, targets: Tensor, varies: bool) -> None:
        self.width = rows.width
        self._positions, self._rows, self._targets = positions, rows, targets
        self.fixed = None if varies else list(self.chunks(np.arange(len(targets))))

    def chunks(self, rows: Positions) -> Iterator[tuple[Positions, SparseRows, Tensor]]:
        for chunk in np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)):
            yield self._positions[chunk], self._rows.select(chunk), self._targets[chunk]


_SAMPLES: WeakKeyDictionary[EvalBatches, _Samples | None] = WeakKeyDictionary()


class SparseEngine:
    def __init__(self, forward: SparseForward, host: Host) -> None:
        self._forward, self._host = forward, host

    @classmethod
    def of(cls, model: nn.Module, host: Host) -> "SparseEngine | None":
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

    def predictions(self, batches: EvalBatches, task_index: int, step: int) -> Iterator[Predicted]:
        samples = _SAMPLES[batches]
        assert samples is not None
        for positions, rows, targets in samples.fixed or samples.chunks(batches.positions(step)):
            yield Predicted(positions, self._forward(rows), targets)

    def _sparse_samples(self, batches: EvalBatches) -> _Samples | None:
        pair = batches.as_one_pair(self._host)
        rows = None if pair is None else SparseRows.of(pair[1])
        if pair is None or rows is None:
            return None
        batches.release()
        return _Samples(pair[0], rows, pair[2], batches.varies)
