"""Turning the Datasets and DataLoaders users give into samples that can be fetched by position."""

from collections.abc import Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
)

from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_EVAL_SAMPLES, MAX_STREAMED_EVAL_SAMPLES, MAX_TASKS, check_count
from stabgap_pl.metrics.curves import default_task_names

Positions = NDArray[np.int64]
EvalSets = Sequence[Any] | Mapping[Any, Any] | Dataset[Any] | DataLoader[Any]

DATASET_BATCH_SIZE = 250
_SAMPLERS_OF_WHOLE_SETS = (SequentialSampler, RandomSampler, WeightedRandomSampler, DistributedSampler)


class EvalSet:
    """One task's samples. A DataLoader lends its dataset, selection, collation and batch size."""

    def __init__(self, name: str, source: Any, batch_size: int | None) -> None:
        self.name = name
        self.collate = default_collate
        self.batch_size = batch_size or DATASET_BATCH_SIZE
        self._selection: Positions | None = None
        self._dataset: Any = source
        if isinstance(source, DataLoader):
            self._adopt(source, batch_size)
        if isinstance(self._dataset, IterableDataset):
            self._dataset = list(islice(self._dataset, MAX_STREAMED_EVAL_SAMPLES + 1))
            check_count(f"The length of iterable set {name!r}", len(self._dataset), most=MAX_STREAMED_EVAL_SAMPLES)
        if not isinstance(self._dataset, Dataset | list) and not _is_dataset_like(self._dataset):
            raise InputError(f"Evaluation set {name!r} is a {type(source).__name__}; give a Dataset or a DataLoader.")
        check_count(f"The number of samples in evaluation set {name!r}", len(self), most=MAX_EVAL_SAMPLES)

    def __len__(self) -> int:
        return len(self._dataset if self._selection is None else self._selection)

    def fetch(self, positions: Positions) -> Any:
        """One collated batch."""
        indices = (positions if self._selection is None else self._selection[positions]).tolist()
        fetch_many = getattr(self._dataset, "__getitems__", None)
        return self.collate(fetch_many(indices) if fetch_many else [self._dataset[index] for index in indices])

    def _adopt(self, loader: DataLoader[Any], batch_size: int | None) -> None:
        if loader.batch_sampler is None:
            raise InputError(
                f"The DataLoader of {self.name!r} has batch_size=None, so single samples cannot be drawn from it. "
                "Give it a dataset of single samples and a batch size."
            )
        self._dataset, self.collate = loader.dataset, loader.collate_fn
        if isinstance(loader.dataset, IterableDataset):
            own_size = loader.batch_size
        elif type(loader.batch_sampler) is BatchSampler:
            own_size, sampler = loader.batch_sampler.batch_size, loader.batch_sampler.sampler
            if not isinstance(sampler, _SAMPLERS_OF_WHOLE_SETS):  # it may pick one task's classes from a larger set
                self._selection = np.unique([int(index) for index in islice(sampler, MAX_EVAL_SAMPLES)])
        else:
            batches = list(islice(loader.batch_sampler, MAX_EVAL_SAMPLES))
            own_size = max(map(len, batches), default=None)
            self._selection = np.unique([int(index) for batch in batches for index in batch])
        self.batch_size = batch_size or own_size or DATASET_BATCH_SIZE


def open_eval_sets(given: EvalSets | None, trainer: Trainer, batch_size: int | None) -> list[EvalSet]:
    sources = _from_datamodule(trainer) if given is None else given
    if isinstance(sources, Dataset | DataLoader):
        sources = [sources]
    if not isinstance(sources, Sequence | Mapping):
        raise InputError(f"eval_sets is a {type(sources).__name__}; give a list, or a dict from task name to set.")
    check_count("The number of eval_sets", len(sources), most=MAX_TASKS)
    named = (
        sources if isinstance(sources, Mapping) else dict(zip(default_task_names(len(sources)), sources, strict=True))
    )
    return [EvalSet(str(name), source, batch_size) for name, source in named.items()]


def _from_datamodule(trainer: Trainer) -> Any:
    datamodule = getattr(trainer, "datamodule", None)
    if datamodule is not None and hasattr(datamodule, "eval_dataloader"):
        return datamodule.eval_dataloader()
    for hook in ("test_dataloader", "val_dataloader"):
        if datamodule is not None and is_overridden(hook, datamodule):
            try:
                return getattr(datamodule, hook)()
            except AttributeError as error:
                raise InputError(
                    f"The datamodule's {hook}() is not ready during fit ({error}). "
                    "Prepare it in setup('fit') too, or pass eval_sets."
                ) from error
    raise InputError("There is nothing to evaluate: pass eval_sets, or fit a datamodule with a test_dataloader().")


def _is_dataset_like(source: Any) -> bool:
    """Datasets of other libraries need not inherit from torch's; an (inputs, targets) pair is no dataset."""
    is_plain_data = isinstance(source, tuple | str | Mapping) or hasattr(source, "dtype")
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not is_plain_data
