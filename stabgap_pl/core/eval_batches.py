"""Keeping one task's evaluation batches ready on the device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import default_collate

from stabgap_pl.core import random_state
from stabgap_pl.core.eval_sets import EvalSet, Positions, Sampling
from stabgap_pl.core.host import Host
from stabgap_pl.core.torch_internals import edit_count
from stabgap_pl.seeding import Purpose, generator


@dataclass
class Budget:
    """The bytes that the tasks' batches may still take up."""

    left: float

    def take(self, size: float) -> bool:
        fits = size <= self.left
        self.left -= size if fits else 0
        return fits


class EvalBatches:
    """Serves a task's batches, preparing them once if they fit the budget and fetching them anew otherwise."""

    def __init__(
        self, eval_set: EvalSet, task_index: int, sampling: Sampling, device: torch.device, budget: Budget
    ) -> None:
        self._set = eval_set
        self._task_index = task_index
        self._sampling = sampling
        self._device = device
        self._budget = budget
        self.varies = sampling.varies(len(eval_set))
        self._fixed = None if self.varies else eval_set.in_batches(self.positions(0))
        self._model_edits_batches = False
        self._kept_bytes = 0.0
        self.release()

    def for_step(self, host: Host, step: int) -> Iterator[tuple[Positions, Any]]:
        if self._edit_counts != [*map(edit_count, self._kept_tensors)]:
            self._model_edits_batches = True
            self.release()
        if not self._prepared:
            self._prepare(host)
        for number, positions in enumerate(self._split(step)):
            if self._kept is None:
                batch = self._load(host, positions)
            elif self.varies:
                batch = apply_to_collection(self._kept[0], Tensor, _rows, torch.from_numpy(positions))
            else:  # new containers at least, since a model may pop from a dict
                copy = Tensor.clone if self._model_edits_batches else _same
                batch = apply_to_collection(self._kept[number], Tensor, copy)
            yield positions, host.finish_batch(batch, self._task_index)

    def positions(self, step: int) -> Positions:
        return self._sampling.positions(len(self._set), self._task_index, step)

    def as_one_pair(self, host: Host) -> tuple[Positions, Tensor, Tensor] | None:
        """All kept samples as (positions, inputs, targets), if that is what the model would be given."""
        if not self._prepared:
            self._prepare(host)
        if self._kept is None or host.changes_batches_on_device:
            return None
        if not all(isinstance(batch, list | tuple) and [*map(type, batch)] == [Tensor, Tensor] for batch in self._kept):
            return None
        if len({(inputs.shape[1:], targets.shape[1:]) for inputs, targets in self._kept}) > 1:
            return None
        positions = np.arange(len(self._set)) if self._fixed is None else np.concatenate(self._fixed)
        inputs, targets = (torch.cat(part) for part in zip(*self._kept, strict=True))
        return (positions, inputs, targets) if len(positions) == len(inputs) == len(targets) else None

    def release(self) -> None:
        self._budget.left += self._kept_bytes
        self._prepared, self._kept_bytes = False, 0.0
        self._kept: list[Any] | None = None
        self._kept_tensors: list[Tensor] = []
        self._edit_counts: list[int] = []

    def _prepare(self, host: Host) -> None:
        chunks = self._split(0)
        first = self._load(host, chunks[0])
        leaves = list(_leaves(first))
        can_keep = self._can_pool(host, leaves, len(chunks[0])) if self.varies else all(map(_edits_would_show, leaves))
        count = len(self._set) if self.varies else sum(map(len, chunks))
        size = count * sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor)) / len(chunks[0])
        if can_keep and self._budget.take(size):
            self._kept_bytes = size
            rest = [np.arange(count)] if self.varies else chunks[1:]
            self._kept = [*([] if self.varies else [first]), *(self._load(host, positions) for positions in rest)]
        self._kept_tensors = [leaf for leaf in _leaves(self._kept) if isinstance(leaf, Tensor)]
        self._edit_counts, self._prepared = [*map(edit_count, self._kept_tensors)], True

    def _can_pool(self, host: Host, leaves: list[Any], count: int) -> bool:
        """Whether rows of the whole set, collated once, equal a batch collated from those samples."""
        stacked = all(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in leaves)
        return stacked and count > 1 and self._set.collate is default_collate and not host.changes_batches_in_transfer

    def _split(self, step: int) -> list[Positions]:
        return self._fixed or self._set.in_batches(self.positions(step))

    def _load(self, host: Host, positions: Positions) -> Any:
        seeds = generator(self._sampling.seed, Purpose.EVAL_TRANSFORMS, self._task_index, int(positions[0]))
        seed = int(seeds.integers(2**32))
        with random_state.seeded(seed, self._device):  # a dataset may augment at random
            return host.transfer_batch(self._set.fetch(positions, seed), self._device, self._task_index)


def first_sample(eval_set: EvalSet) -> list[Any]:
    """As plain values, by which to know the set again."""
    with random_state.seeded(0):
        leaves = _leaves(eval_set.fetch(np.array([0]), seed=0))
        return [len(eval_set), *(leaf.tolist() for leaf in leaves if isinstance(leaf, Tensor))]


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(item)
    else:
        yield batch


def _edits_would_show(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, Tensor | str | int | float)


def _rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows.to(tensor.device))


def _same(tensor: Tensor) -> Tensor:
    return tensor
