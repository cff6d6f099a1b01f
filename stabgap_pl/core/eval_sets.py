"""Turning the Datasets and DataLoaders users give into samples that can be fetched by position."""

import random
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from stabgap_pl.core import own_generators
from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_EVAL_SAMPLES, MAX_STREAMED_EVAL_SAMPLES, MAX_TASKS, check_count
from stabgap_pl.metrics.curves import default_task_names
from stabgap_pl.seeding import Purpose, generator

Positions = NDArray[np.int64]
EvalSets = Sequence[Any] | Mapping[Any, Any] | Dataset[Any] | DataLoader[Any]

DATASET_BATCH_SIZE = 250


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


class EvalSet:
    """One task's samples. A DataLoader lends its dataset, its collation, and one pass of its sampler.

    Positions count the samples that were picked in the order of the dataset, so a shuffle changes no subset.
    """

    def __init__(self, name: str, source: Any, batch_size: int | None) -> None:
        self.name = name
        self.collate = default_collate
        self._batch_size = batch_size or DATASET_BATCH_SIZE
        self._dataset: Any = source
        # By position: the index in the dataset, the place in the loader's order, and the batch sampler's own batch.
        self._indices: Positions | None = None
        self._places: Positions | None = None
        self._groups: Positions | None = None
        if isinstance(source, DataLoader):
            self._adopt(source, batch_size)
        if isinstance(self._dataset, IterableDataset):
            with own_generators.standing_in(own_generators.slots_within(self._dataset), _global_draw()):
                self._dataset = list(islice(self._dataset, MAX_STREAMED_EVAL_SAMPLES + 1))
            check_count(f"The length of iterable set {name!r}", len(self._dataset), most=MAX_STREAMED_EVAL_SAMPLES)
        if not isinstance(self._dataset, Dataset | list) and not _is_dataset_like(self._dataset):
            raise InputError(f"Evaluation set {name!r} is a {type(source).__name__}; give a Dataset or a DataLoader.")
        check_count(f"The number of samples in evaluation set {name!r}", len(self), most=MAX_EVAL_SAMPLES)
        self._generators = own_generators.slots_within(self._dataset, self.collate)

    def __len__(self) -> int:
        return len(self._dataset if self._indices is None else self._indices)

    def in_batches(self, positions: Positions) -> list[Positions]:
        """The positions as the loader would order and group them."""
        if self._places is not None:
            positions = positions[self._places[positions].argsort()]
        groups = [positions]
        if self._groups is not None:
            groups = np.split(positions, np.flatnonzero(np.diff(self._groups[positions])) + 1)
        size = self._batch_size
        return [group[start : start + size] for group in groups for start in range(0, len(group), size)]

    def indices_of(self, positions: Positions) -> Positions:
        """In the dataset."""
        return positions if self._indices is None else self._indices[positions]

    def fetch(self, positions: Positions, seed: int) -> Any:
        """One collated batch. `seed` is for generators that the dataset or the collation holds."""
        indices = self.indices_of(positions).tolist()
        fetch_many = getattr(self._dataset, "__getitems__", None)
        with own_generators.standing_in(self._generators, seed):
            return self.collate(fetch_many(indices) if fetch_many else [self._dataset[index] for index in indices])

    def _adopt(self, loader: DataLoader[Any], batch_size: int | None) -> None:
        batch_sampler = loader.batch_sampler
        if batch_sampler is None:
            raise InputError(
                f"The DataLoader of {self.name!r} has batch_size=None, so single samples cannot be drawn from it. "
                "Give it a dataset of single samples and a batch size."
            )
        self._dataset, self.collate = loader.dataset, loader.collate_fn
        is_stock = type(batch_sampler) is BatchSampler
        self._batch_size = batch_size or (batch_sampler.batch_size if is_stock else MAX_EVAL_SAMPLES)  # type: ignore[attr-defined]
        if isinstance(loader.dataset, IterableDataset):
            return
        sampler: Any = getattr(batch_sampler, "sampler", None)
        if is_stock and type(sampler).__iter__ is DistributedSampler.__iter__:  # a share of a set that is meant whole
            if sampler.shuffle:
                self._places = np.random.permutation(len(self))
            return
        # After a shuffle, drop_last drops no sample in particular.
        keeps_all = is_stock and isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        sizes: list[int] = []

        def measured(batch: Any) -> Any:
            sizes.append(len(batch := list(batch)))
            return batch

        with own_generators.standing_in(own_generators.slots_within(batch_sampler), _global_draw()):
            indices = sampler if keeps_all else chain.from_iterable(map(measured, batch_sampler))
            picks = np.fromiter(map(int, islice(indices, MAX_EVAL_SAMPLES + 1)), np.int64)
        self._places = picks.argsort(kind="stable")
        self._indices = picks[self._places]
        if not is_stock:
            self._groups = np.repeat(np.arange(len(sizes)), sizes)[self._places]


def by_name(given: Any) -> dict[Any, Any]:
    """What the user gave as `eval_sets`, as a mapping of the tasks' names to their sets."""
    sources = [given] if isinstance(given, Dataset | DataLoader) else given
    if not isinstance(sources, Sequence | Mapping) or isinstance(sources, str):
        raise InputError(f"eval_sets is a {type(sources).__name__}; give a list, or a dict from task name to set.")
    check_count("The number of eval_sets", len(sources), least=0, most=MAX_TASKS)
    if isinstance(sources, Mapping):
        return dict(sources)
    return dict(zip(default_task_names(len(sources)), sources, strict=True))


def _global_draw() -> int:
    """Sets are opened under a fixed seed."""
    return random.getrandbits(32)


def _is_dataset_like(source: Any) -> bool:
    """Datasets of other libraries need not inherit from torch's; an (inputs, targets) pair is no dataset."""
    is_plain_data = isinstance(source, tuple | str | Mapping) or hasattr(source, "dtype")
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not is_plain_data
