"""Scoring the tasks in the middle of training, without leaving a trace on it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from stabgap_pl.core import random_state
from stabgap_pl.core.engines import Engine, PlainEngine
from stabgap_pl.core.eval_batches import Budget, EvalBatches, first_sample
from stabgap_pl.core.eval_sets import EvalSet, EvalSets, Sampling, by_name
from stabgap_pl.core.host import Host
from stabgap_pl.core.model_state import Guard, are_finite, eval_mode
from stabgap_pl.core.observers import LabelError, Observer, Predicted
from stabgap_pl.core.options import Options
from stabgap_pl.core.snapshot import Snapshot
from stabgap_pl.core.sparse_engine import SparseEngine
from stabgap_pl.core.task_masks import within_task
from stabgap_pl.errors import InputError
from stabgap_pl.seeding import Purpose, generator
from stabgap_pl.storage.files import RAW

Scores = dict[str, dict[int, float]]  # by channel and task

KEPT_BYTES = 2 * 2**30
NOT_FINITE = math.inf  # the score of predictions that are not finite; NaN is a metric that is undefined


class Evaluator(ABC):
    """What `GapMonitor` gets its scores from.

    Attributes:
        sizes: The number of samples in each set, by the user's key for it.
    """

    sizes: dict[Any, int]
    device: torch.device

    @abstractmethod
    def scores(self, tasks: Sequence[int], step: int, arrived: Collection[int]) -> Scores: ...

    @abstractmethod
    def weights_are_finite(self) -> bool: ...

    def follow(self, model: nn.Module, host: Host) -> None:  # noqa: B027
        """Go on with this model, which may have been changed or moved."""

    def take_new_sets(self) -> None:  # noqa: B027
        """Look whether there are more sets by now."""

    def keep_weights(self) -> Snapshot | None:
        """None if nothing can change the weights between two updates."""
        return None


class ModelEvaluator(Evaluator):
    def __init__(self, eval_sets: EvalSets | None, options: Options, sampling: Sampling, model: nn.Module, host: Host):
        self._given, self._options, self._sampling = eval_sets, options, sampling
        self._observers = options.observers()
        self._guard = Guard()
        self._sets: list[EvalSet] = []
        self._seeds: list[int] = []
        self._classes: list[Sequence[int]] = []
        self._batches: dict[int, EvalBatches] = {}
        self._prepared_for: object = None
        self.sizes = {}
        self.follow(model, host)
        self.take_new_sets()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        own = getattr(self._model, "device", None)
        tensors = chain(self._model.parameters(), self._model.buffers(), [torch.empty(0)])
        return own if isinstance(own, torch.device) and own.index is not None else next(tensors).device

    def follow(self, model: nn.Module, host: Host) -> None:
        self._model, self._host = model, host
        self._guard.watch_everything()

    def take_new_sets(self) -> None:
        with random_state.seeded(self._sampling.seed, self.device):  # a sampler or an iterable set may draw
            given = self._host.default_eval_sets() if self._given is None else self._given
            sources = by_name(given)
            new = {key: self._open(key, source) for key, source in sources.items() if key not in self.sizes}
            if new and self._sets and not isinstance(given, Mapping):
                self._check_order(sources)
        for key, eval_set in new.items():
            self._seeds.append(
                int(generator(self._sampling.seed, Purpose.MODEL_DRAWS, len(self._sets)).integers(2**32))
            )
            self._classes.append(self._classes_of(len(self._sets), eval_set.name))
            self._sets.append(eval_set)
            self.sizes[key] = len(eval_set)

    def scores(self, tasks: Sequence[int], step: int, arrived: Collection[int]) -> Scores:
        model, host, device = self._model, self._host, self.device
        if (device, host.precision) != self._prepared_for:
            self._prepared_for, self._batches, self._budget = (device, host.precision), {}, Budget(KEPT_BYTES)
        for task in tasks:
            if task not in self._batches:
                self._batches[task] = EvalBatches(self._sets[task - 1], task - 1, self._sampling, device, self._budget)
        outside_inference = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
        with outside_inference, torch.no_grad(), host.evaluating(device), random_state.preserved(device):
            with host.average.applied(model) if host.average else nullcontext():
                scores = self._score_tasks(tasks, step, arrived, self._observers, device)
            if self._options.record_raw:
                scores |= self._score_tasks(tasks, step, arrived, {RAW: self._observers[""]}, device)
        return scores

    def weights_are_finite(self) -> bool:
        return are_finite(self._model.parameters())

    def keep_weights(self) -> Snapshot:
        return Snapshot(self._model, (self._options.predict_fn, *self._host.state_holders))

    def _open(self, key: Any, source: Any) -> EvalSet:
        return EvalSet(str(key), self._host.as_eval_set(source), self._options.batch_size)

    def _classes_of(self, index: int, name: str) -> Sequence[int]:
        """Empty if all compete."""
        if (given := self._options.task_incremental) is False:
            return ()
        known = self._host.task_classes() if given is True else given
        if index >= len(known) or not len(known[index]):
            raise InputError(f"task_incremental has no classes for {name!r}, which is set number {index + 1}.")
        return [*map(int, known[index])]

    def _check_order(self, sources: dict[Any, Any]) -> None:
        """A list that has grown must have grown at its end."""
        known = [first_sample(one) for one in self._sets]
        for (key, source), earlier in zip(sources.items(), known, strict=False):
            if (now := first_sample(self._open(key, source))) != earlier:
                others = (first_sample(self._open(*item)) for item in sources.items())
                if now in known or earlier in others:
                    raise InputError(
                        "The list of evaluation sets has grown, but its earlier sets have moved. Add each new task "
                        "at the end, or give them as a dict by name, or pass eval_sets with all of them."
                    )

    def _score_tasks(
        self,
        tasks: Sequence[int],
        step: int,
        arrived: Collection[int],
        observers: dict[str, Observer],
        device: torch.device,
    ) -> Scores:
        scores: Scores = {channel: {} for channel in observers}
        sparse = SparseEngine.of(self._model, self._host) if self._options.predict_fn is None else None
        plain, begin_pass = PlainEngine(self._model, self._host, self._options.predict_fn), None
        with ExitStack() as stack:
            for task in tasks:
                batches, seed = self._batches[task], self._seeds[task - 1]
                try:
                    engine: Engine = sparse if sparse and sparse.serves(batches) else plain
                    if engine is plain:  # no other engine runs the model's own code
                        if begin_pass is None:
                            stack.enter_context(eval_mode(self._model))
                            begin_pass = stack.enter_context(self._guard.guarding(self._model))
                        # Each task gets the same draws at every step, and a model that no other task has touched.
                        begin_pass(seed)
                        random_state.seed(seed, device)
                    predicted = engine.predictions(batches, task - 1, step)
                    if classes := self._classes[task - 1]:
                        predicted = (within_task(one, classes, self._options.ignore_index) for one in predicted)
                    values = _observe(predicted, observers.values())
                except Exception as error:
                    if explained := _explained(error, self._sets[task - 1].name, task in arrived):
                        raise explained from error
                    raise
                for channel, value in zip(observers, values, strict=True):
                    scores[channel][task] = value
        return scores


def _observe(batches: Iterable[Predicted], observers: Collection[Observer]) -> list[float]:
    peaks = []
    for observer in observers:
        observer.reset()
    for batch in batches:
        if (
            isinstance(batch.predictions, Tensor)
            and batch.predictions.is_floating_point()
            and batch.predictions.numel()
        ):
            peaks.append(batch.predictions.max())
        for observer in observers:
            observer.update(batch)
    # The argmax of NaNs would pass for a poor but steady model. Minus infinity may be a mask.
    if peaks and not torch.stack(peaks).max().item() < math.inf:
        return [NOT_FINITE] * len(observers)
    return [value if math.isfinite(value := observer.compute()) else math.nan for observer in observers]


def _explained(error: Exception, name: str, has_arrived: bool) -> InputError | None:
    cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    if not has_arrived:
        return InputError(
            f"{name!r} cannot be scored before its task arrives. If the model grows with each task, pass "
            f"seen_only=True. The cause: {cause[:300].rstrip('.')}."
        )
    return InputError(f"{name!r} cannot be scored: {cause}.") if isinstance(error, LabelError) else None
