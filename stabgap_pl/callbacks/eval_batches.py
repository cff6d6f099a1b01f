"""Choosing one task's evaluation samples and keeping them ready on the device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import default_collate

from stabgap_pl import random_state
from stabgap_pl.callbacks.eval_sets import EvalSet, Positions
from stabgap_pl.seeding import Purpose, generator


@dataclass(frozen=True)
class Sampling:
    """Which samples are evaluated: a pure function of the seed, the task and, when resampling, the step."""

    num_samples: int | None
    resample: bool
    seed: int

    def varies(self, size: int) -> bool:
        return self.resample and self.num_samples is not None and self.num_samples < size

    def positions(self, size: int, task_index: int, step: int) -> Positions:
        if self.num_samples is None or self.num_samples >= size:
            return np.arange(size)
        # A fixed draw ignores the task, so that sets of one size are scored on the same images.
        draw = generator(self.seed, Purpose.EVAL_SAMPLES, *((task_index, step) if self.resample else ()))
        return np.sort(draw.choice(size, self.num_samples, replace=False, shuffle=False))


class EvalBatches:
    """Serves a task's batches, preparing them once if they fit in `budget_bytes` and fetching them anew otherwise."""

    def __init__(self, eval_set: EvalSet, task_index: int, sampling: Sampling, budget_bytes: int) -> None:
        self._set = eval_set
        self._task_index = task_index
        self._sampling = sampling
        self._budget_bytes = budget_bytes
        self.varies = sampling.varies(len(eval_set))
        self._kept: list[Any] | None = None
        self._prepared = False
        self._kept_tensors: list[Tensor] = []
        self._versions: list[int] = []
        self._model_edits_batches = False

    def for_step(self, trainer: Trainer, step: int) -> Iterator[Any]:
        if self._versions != [tensor._version for tensor in self._kept_tensors]:
            self._model_edits_batches, self._prepared = True, False
        if not self._prepared:
            self._prepare(trainer)
        # This hook runs every time, as it may use the model.
        after_transfer = _transfer_hook(trainer, "on_after_batch_transfer")
        for batch in self._batches(trainer, step):
            yield after_transfer(batch, self._task_index)

    def positions(self, step: int) -> Positions:
        return self._sampling.positions(len(self._set), self._task_index, step)

    def as_one_pair(self, trainer: Trainer) -> tuple[Tensor, Tensor] | None:
        """All kept samples as (inputs, targets), if that is what the module would be given."""
        self._prepare(trainer)
        if self._kept is None or _has_hook(trainer, "on_after_batch_transfer"):
            return None
        if not all(isinstance(batch, list | tuple) and [*map(type, batch)] == [Tensor, Tensor] for batch in self._kept):
            return None
        if len({(inputs.shape[1:], targets.shape[1:]) for inputs, targets in self._kept}) > 1:
            return None
        return torch.cat([inputs for inputs, _ in self._kept]), torch.cat([targets for _, targets in self._kept])

    def release(self) -> None:
        self._prepared, self._kept, self._kept_tensors, self._versions = False, None, [], []

    def _batches(self, trainer: Trainer, step: int) -> Iterator[Any]:
        if self._kept is None:
            for positions in self._split(step):
                yield self._load(trainer, positions)
        elif self.varies:
            for positions in self._split(step):
                yield apply_to_collection(self._kept[0], Tensor, _rows, torch.from_numpy(positions))
        else:  # new containers at least, since a model may pop from a dict
            for batch in self._kept:
                yield apply_to_collection(batch, Tensor, Tensor.clone if self._model_edits_batches else _same)

    def _prepare(self, trainer: Trainer) -> None:
        self._prepared, self._kept = True, None
        chunks = self._split(0)
        first = self._load(trainer, chunks[0])
        leaves = list(_leaves(first))
        bytes_per_sample = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor)) / len(chunks[0])
        if self.varies:
            if (
                self._can_pool(trainer, leaves, len(chunks[0]))
                and bytes_per_sample * len(self._set) <= self._budget_bytes
            ):
                self._kept = [self._load(trainer, np.arange(len(self._set)))]
        elif bytes_per_sample * sum(map(len, chunks)) <= self._budget_bytes and all(map(_edits_would_show, leaves)):
            self._kept = [first, *(self._load(trainer, positions) for positions in chunks[1:])]
        self._kept_tensors = [leaf for leaf in _leaves(self._kept) if isinstance(leaf, Tensor)]
        self._versions = [tensor._version for tensor in self._kept_tensors]

    def _can_pool(self, trainer: Trainer, leaves: list[Any], count: int) -> bool:
        """Whether rows of the whole set, collated once, equal a batch collated from those samples."""
        stacked = all(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in leaves)
        edited = _has_hook(trainer, "on_before_batch_transfer")
        return stacked and count > 1 and self._set.collate is default_collate and not edited

    def _split(self, step: int) -> list[Positions]:
        positions, size = self.positions(step), self._set.batch_size
        return [positions[start : start + size] for start in range(0, len(positions), size)]

    def _load(self, trainer: Trainer, positions: Positions) -> Any:
        seeds = generator(self._sampling.seed, Purpose.EVAL_TRANSFORMS, self._task_index, int(positions[0]))
        with random_state.preserved(torch.device("cpu")):  # a dataset may augment at random
            random_state.seed_cpu(int(seeds.integers(2**32)))
            batch = trainer.precision_plugin.convert_input(self._set.fetch(positions))
            batch = _transfer_hook(trainer, "on_before_batch_transfer")(batch, self._task_index)
        device = trainer.lightning_module.device
        return _transfer_hook(trainer, "transfer_batch_to_device")(batch, device, self._task_index)


def _datamodule(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)


def _has_hook(trainer: Trainer, name: str) -> bool:
    owners = (_datamodule(trainer), trainer.lightning_module)
    return any(owner is not None and is_overridden(name, owner) for owner in owners)


def _transfer_hook(trainer: Trainer, name: str) -> Any:
    """As in Lightning's own loops, the datamodule's hook wins over the module's."""
    datamodule = _datamodule(trainer)
    overridden = datamodule is not None and is_overridden(name, datamodule)
    return getattr(datamodule if overridden else trainer.lightning_module, name)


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
