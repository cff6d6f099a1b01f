"""Accuracy through the sparse forward pass, where that computes what the module would."""

from collections.abc import Iterator

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor

from stabgap_pl.callbacks.eval_batches import EvalBatches
from stabgap_pl.callbacks.eval_sets import Positions
from stabgap_pl.sparse_mlp import SparseForward, SparseRows, is_plain_mlp

_ROWS_AT_ONCE = 2000


def sparse_forward_of(trainer: Trainer) -> SparseForward | None:
    """A module opts in with `only_network`, the network that its forward does nothing but call."""
    network = getattr(trainer.lightning_module, "only_network", None)
    return SparseForward(network) if trainer.precision == "32-true" and is_plain_mlp(network) else None


class SparseSamples:
    """All the samples a task may be scored on, as sparse rows."""

    def __init__(self, batches: EvalBatches, rows: SparseRows, targets: Tensor) -> None:
        self._batches, self._rows, self._targets = batches, rows, targets
        self._fixed = None if batches.varies else list(self._chunks(np.arange(len(targets))))

    @classmethod
    def of(cls, batches: EvalBatches, trainer: Trainer) -> "SparseSamples | None":
        pair = batches.as_one_pair(trainer)
        rows = None if pair is None else SparseRows.of(pair[0])
        if pair is None or rows is None:
            return None
        batches.release()
        return cls(batches, rows, pair[1])

    def predictions(self, forward: SparseForward, step: int) -> Iterator[tuple[Tensor, Tensor]]:
        for rows, targets in self._fixed or self._chunks(self._batches.positions(step)):
            yield forward(rows), targets

    def _chunks(self, positions: Positions) -> Iterator[tuple[SparseRows, Tensor]]:
        for chunk in np.array_split(positions, -(-len(positions) // _ROWS_AT_ONCE)):
            yield self._rows.select(chunk), self._targets[chunk]
