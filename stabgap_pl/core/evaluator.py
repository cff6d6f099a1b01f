"""Scoring the tasks in the middle of training, without leaving a trace on it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from stabgap_pl.core import random_state
from stabgap_pl.core.engines import PlainEngine
from stabgap_pl.core.eval_batches import ALL, Budget, EvalBatches, first_sample
from stabgap_pl.core.eval_sets import EvalSet, EvalSets, Positions, Sampling, by_name
from stabgap_pl.core.host import Host
from stabgap_pl.core.model_state import Guard, are_finite
from stabgap_pl.core.observers import Observer, Predicted
from stabgap_pl.core.options import Options
from stabgap_pl.core.predictor import FollowedTask, Predictor
from stabgap_pl.core.readout import Readout
from stabgap_pl.core.scoring import Scores, Scoring
from stabgap_pl.core.snapshot import Snapshot
from stabgap_pl.errors import InputError
from stabgap_pl.seeding import Purpose, generator
from stabgap_pl.storage.files import RAW
from stabgap_pl.storage.identity import digest

KEPT_BYTES = 2 * 2**30
_REUSED_BYTES = 30 * 2**20


class Evaluator(ABC):
    """What `GapMonitor` gets its scores from.

    Attributes:
        sizes: The number of samples in each set, by the user's key for it.
        readout: Whatever waits in it reaches the host along with the next scores.
    """

    sizes: dict[Any, int]
    device: torch.device
    readout: Readout

    @abstractmethod
    def scores(self, tasks: Sequence[int], step: int, arrived: Collection[int], together: bool = False) -> Scores:
        """`together` says that the other processes are likely to be making this very call."""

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
        self.observers, self.seed, self.ignore_index = options.observers(), sampling.seed, options.ignore_index
        self._guard = Guard()
        self._sets: list[EvalSet] = []
        self._seeds: list[int] = []
        self._classes: list[Sequence[int]] = []
        self._tasks: dict[int, FollowedTask] = {}
        self._may_share = True
        self._prepared_for: object = None
        self.sizes, self.readout = {}, Readout()
        # Once so large a block has been freed, glibc keeps smaller ones for reuse. Until then it may return each
        # batch's activations to the system, and touching fresh pages takes a third of a convolution's time.
        torch.UntypedStorage(_REUSED_BYTES)
        self.follow(model, host)
        self.take_new_sets()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        own = getattr(self.model, "device", None)
        tensors = chain(self.model.parameters(), self.model.buffers(), [torch.empty(0)])
        return own if isinstance(own, torch.device) and own.index is not None else next(tensors).device

    def follow(self, model: nn.Module, host: Host) -> None:
        self.model, self.host = model, host
        self.forget_trials()

    def forget_trials(self) -> None:
        """The model may have been changed."""
        self._guard.watch_everything()
        for task in self._tasks.values():
            task.trials = ()

    def take_new_sets(self) -> None:
        with random_state.seeded(self._sampling.seed, self.device):  # a sampler or an iterable set may draw
            given = self.host.default_eval_sets() if self._given is None else self._given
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

    def scores(self, tasks: Sequence[int], step: int, arrived: Collection[int], together: bool = False) -> Scores:
        scores = self.channels(self.observers, tasks, step, arrived, together)
        return scores | self.raw_scores(tasks, step, arrived, together)

    def raw_scores(self, tasks: Sequence[int], step: int, arrived: Collection[int], together: bool = False) -> Scores:
        observers = {RAW: self.observers[""]}
        return self.channels(observers, tasks, step, arrived, together) if self._options.record_raw else {}

    def channels(
        self, observers: dict[str, Observer], tasks: Sequence[int], step: int, arrived: Collection[int], together: bool
    ) -> Scores:
        team = self.host.team
        if together and self._may_share and team is not None:
            purpose = [(channel, type(one).__name__, one.measure.name) for channel, one in observers.items()]
            self._may_share = team.meets(digest([purpose, tasks]), step)
        if together and self._may_share and team is not None:
            with team.with_the_writers_buffers(self.model), self.scoring(observers, step, arrived) as scoring:
                scores, has_shared = scoring.shared(self.followed(tasks), team)
                self._may_share = has_shared or not tasks  # trying costs a little, and all processes agree on this
                return scores
        with self.scoring(observers, step, arrived) as scoring:
            return scoring.alone(self.followed(tasks))

    def followed(self, tasks: Sequence[int]) -> dict[int, FollowedTask]:
        device, host = self.device, self.host
        if (device, host.precision) != self._prepared_for:
            self._prepared_for, self._tasks, self._budget = (device, host.precision), {}, Budget(KEPT_BYTES)
        for task in tasks:
            if task not in self._tasks:
                eval_set, index = self._sets[task - 1], task - 1
                batches = EvalBatches(eval_set, index, self._sampling, device, self._budget)
                self._tasks[task] = FollowedTask(eval_set.name, batches, self._seeds[index], self._classes[index])
        return {task: self._tasks[task] for task in tasks}

    @contextmanager
    def scoring(self, observers: dict[str, Observer], step: int, arrived: Collection[int]) -> Iterator[Scoring]:
        """One evaluation: of the averaged weights if there are any, unless it is for the raw channel."""
        model, host, device = self.model, self.host, self.device
        with (
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
            torch.no_grad(),
            host.evaluating(device),
            random_state.preserved(device),
            host.average.applied(model) if host.average and RAW not in observers else nullcontext(),
            Predictor(model, host, self._options, self._guard, step, device) as predictor,
        ):
            yield Scoring(predictor, observers, self.readout, arrived, self._options.ignore_index)

    def plain_predictions(self, task: int, step: int) -> Iterator[Predicted]:
        """With none of `scoring`'s protections, and outside the host's mixed precision."""
        host: Any = copy(self.host)
        host.predicting = nullcontext
        engine = PlainEngine(self.model, host, self._options.predict_fn)
        return engine.predictions(self.followed([task])[task].batches, step, ALL)

    def indices_of(self, task: int, positions: Positions) -> Positions:
        return self._sets[task - 1].indices_of(positions)

    def with_other_samples(self, num_samples: int | None, *, of_other_sets: bool) -> ModelEvaluator:
        """One with fixed samples: of these sets, later ones included, or of those that `take_sets` gives it."""
        sampling = Sampling(num_samples or self._sampling.num_samples, resample=False, seed=self.seed)
        other = ModelEvaluator({}, replace(self._options, adaptive=False), sampling, self.model, self.host)
        if not of_other_sets:
            other._sets, other._seeds, other._classes, other.sizes = self._sets, self._seeds, self._classes, self.sizes
        return other

    def take_sets(self, given: Mapping[Any, Any]) -> None:
        self._given = given
        self.take_new_sets()

    def weights_are_finite(self) -> bool:
        return are_finite(self.model.parameters())

    def keep_weights(self) -> Snapshot:
        return Snapshot(self.model, (self._options.predict_fn, *self.host.state_holders))

    def _open(self, key: Any, source: Any) -> EvalSet:
        return EvalSet(str(key), self.host.as_eval_set(source), self._options.batch_size)

    def _classes_of(self, index: int, name: str) -> Sequence[int]:
        """Empty if all compete."""
        if (given := self._options.task_incremental) is False:
            return ()
        known = self.host.task_classes() if given is True else given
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
