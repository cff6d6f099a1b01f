"""Keeping one task's evaluation batches ready on the device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any
from zlib import crc32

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

ALL = slice(None)
ROUND_NUMBER = 16  # batches of our own making are multiples of this, so that few sizes occur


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
        self.task_index = task_index
        self._sampling = sampling
        self._device = device
        self._budget = budget
        self.varies = sampling.varies(len(eval_set))
        self._first_positions = sampling.positions(len(eval_set), task_index, 0)
        self._fixed = None if self.varies else eval_set.in_batches(self._first_positions)
        self.samples, self.largest_batch = len(self._first_positions), max(map(len, self._split(0)))
        #: Equal in two processes if they draw and batch the samples alike.
        self.outline = sampling.seed, self.largest_batch, crc32(np.concatenate(self._split(0)).tobytes())
        self._model_edits_batches = False
        self._kept_bytes = 0.0
        self.release()

    def for_step(self, host: Host, step: int, part: slice = ALL) -> Iterator[tuple[Positions, Any]]:
        """The batches of an evaluation, or that `part` of them."""
        self._make_ready(host)
        for number, positions in list(enumerate(self._split(step)))[part]:
            if self._kept is None or self.varies:
                yield positions, self.select(host, positions)
            else:  # new containers at least, since a model may pop from a dict
                copy = Tensor.clone if self._model_edits_batches else _same
                yield (
                    positions,
                    host.finish_batch(apply_to_collection(self._kept[number], Tensor, copy), self.task_index),
                )

    def select(self, host: Host, positions: Positions) -> Any:
        """A new batch of any of the samples that are scored."""
        self._make_ready(host)
        if self._pool is None and self._kept is not None and self._may_pool:
            self._join_kept()
        if self._pool is None:
            return host.finish_batch(self._load(host, positions), self.task_index)
        rows = positions if self._row_of is None else self._row_of[self.positions(0).searchsorted(positions)]
        return host.finish_batch(
            apply_to_collection(self._pool, Tensor, _rows, torch.from_numpy(rows)), self.task_index
        )

    def positions(self, step: int) -> Positions:
        """In rising order."""
        return self._sampling.positions(len(self._set), self.task_index, step) if self.varies else self._first_positions

    def as_one_pair(self, host: Host) -> tuple[Positions, Tensor, Tensor] | None:
        """All kept samples as (positions, inputs, targets), if that is what the model would be given."""
        self._make_ready(host)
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
        # All kept samples as one batch, and the row in it of each sample that is scored.
        self._pool: Any = None
        self._row_of: Positions | None = None
        self._may_pool = True
        self._watch_kept()

    def _make_ready(self, host: Host) -> None:
        if self._edit_counts != [*map(edit_count, self._kept_tensors)]:
            self._model_edits_batches = True
            self.release()
        if not self._prepared:
            self._prepare(host)

    def _watch_kept(self) -> None:
        self._kept_tensors = [leaf for leaf in leaves_of(self._kept) if isinstance(leaf, Tensor)]
        self._edit_counts = [*map(edit_count, self._kept_tensors)]

    def _join_kept(self) -> None:
        """The kept batches become views of the pool, one by one, so that it takes no further memory."""
        assert self._kept is not None
        assert self._fixed is not None
        counts, self._may_pool = [*map(len, self._fixed)], False
        forms = [
            is_stacked(batch, count) and apply_to_collection(batch, Tensor, _form_of_a_row)
            for batch, count in zip(self._kept, counts, strict=True)
        ]
        is_contiguous = all(tensor.is_contiguous() for tensor in self._kept_tensors if tensor.layout == torch.strided)
        if not (forms[0] and all(form == forms[0] for form in forms) and is_contiguous):
            return
        self._pool = apply_to_collection(self._kept[0], Tensor, lambda one: one.new_empty(sum(counts), *one.shape[1:]))
        self._row_of, self._kept_tensors = np.concatenate(self._fixed).argsort(), []
        for number, (start, stop) in enumerate(pairwise(accumulate(counts, initial=0))):
            view = rows_of(self._pool, slice(start, stop))
            for target, source in zip(leaves_of(view), leaves_of(self._kept[number]), strict=True):
                target.copy_(source)
            self._kept[number] = view
        self._watch_kept()

    def _prepare(self, host: Host) -> None:
        chunks = self._split(0)
        first = self._load(host, chunks[0])
        leaves = list(leaves_of(first))
        can_keep = self._can_pool(host, first, len(chunks[0])) if self.varies else all(map(_edits_would_show, leaves))
        count = len(self._set) if self.varies else sum(map(len, chunks))
        size = count * sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor)) / len(chunks[0])
        if can_keep and self._budget.take(size):
            self._kept_bytes = size
            rest = [np.arange(count)] if self.varies else chunks[1:]
            self._kept = [*([] if self.varies else [first]), *(self._load(host, positions) for positions in rest)]
            self._pool = self._kept[0] if self.varies else None
        self._prepared = True
        self._watch_kept()

    def _can_pool(self, host: Host, batch: Any, count: int) -> bool:
        """Whether rows of the whole set, collated once, equal a batch collated from those samples."""
        is_collated_alike = self._set.collate is default_collate and not host.changes_batches_in_transfer
        return is_stacked(batch, count) and count > 1 and is_collated_alike

    def _split(self, step: int) -> list[Positions]:
        return self._fixed or self._set.in_batches(self.positions(step))

    def _load(self, host: Host, positions: Positions) -> Any:
        seeds = generator(self._sampling.seed, Purpose.EVAL_TRANSFORMS, self.task_index, int(positions[0]))
        seed = int(seeds.integers(2**32))
        with random_state.seeded(seed, self._device):  # a dataset may augment at random
            return host.transfer_batch(self._set.fetch(positions, seed), self._device, self.task_index)


def first_sample(eval_set: EvalSet) -> list[Any]:
    """As plain values, by which to know the set again."""
    with random_state.seeded(0):
        leaves = leaves_of(eval_set.fetch(np.array([0]), seed=0))
        return [len(eval_set), *(leaf.tolist() for leaf in leaves if isinstance(leaf, Tensor))]


def leaves_of(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves_of(item)
    else:
        yield batch


def is_stacked(batch: Any, count: int) -> bool:
    """Whether it holds nothing but ordinary tensors, with a row for each of `count` samples."""
    return all(
        type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested and leaf.shape[:1] == (count,)
        for leaf in leaves_of(batch)
    )


def split(count: int, most: int) -> list[slice]:
    """
    >>> split(100, most=50), split(50, most=50)
    ([slice(0, 48, None), slice(48, 96, None), slice(96, 144, None)], [slice(0, 50, None)])
    """
    size = most if count <= most or most < ROUND_NUMBER else most - most % ROUND_NUMBER
    return [slice(start, start + size) for start in range(0, count, size)]


def rows_of(batch: Any, rows: slice) -> Any:
    return apply_to_collection(batch, Tensor, lambda tensor: tensor[rows])


def _form_of_a_row(tensor: Tensor) -> str:
    return f"{tensor.shape[1:]} {tensor.dtype} {tensor.device}"


def _edits_would_show(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, Tensor | str | int | float)


def _rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows.to(tensor.device, non_blocking=True))


def _same(tensor: Tensor) -> Tensor:
    return tensor
