"""Choosing the engine for each task, and running the model without leaving a trace on it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import nn

from stabgap_pl.core import random_state, trials
from stabgap_pl.core.conv_engine import ConvEngine, Route, find_route, may_have_a_route
from stabgap_pl.core.engines import Engine, PlainEngine
from stabgap_pl.core.eval_batches import ALL, EvalBatches
from stabgap_pl.core.eval_sets import Positions
from stabgap_pl.core.host import Host
from stabgap_pl.core.model_state import Guard, eval_mode
from stabgap_pl.core.observers import Predicted
from stabgap_pl.core.options import Options
from stabgap_pl.core.sparse_engine import SparseEngine
from stabgap_pl.core.task_masks import within_task
from stabgap_pl.core.torch_internals import has_no_running_statistics

_STEPS_BETWEEN_TRIALS = 16
ANY_ROUNDING = 0.02  # even that of 16 bits


@dataclass(eq=False)
class FollowedTask:
    """An evaluation set, and what trials have shown of the model on it.

    Attributes:
        seed: For the model's random draws.
        classes: Those that compete; empty for all.
        is_independent: Whether a sample's answer is the same in any batch. Only adaptive evaluation asks.
        trials: The steps of those since the model was last changed.
    """

    name: str
    batches: EvalBatches
    seed: int
    classes: Sequence[int]
    route: Route | None = None
    is_independent: bool = False
    trials: tuple[int, ...] = ()

    def needs_trial(self, step: int) -> bool:
        """Also after the first update, since weights that start at zero hide what a model does."""
        return not self.trials or step - self.trials[-1] >= (_STEPS_BETWEEN_TRIALS if self.trials[1:] else 1)


class Predictor(ExitStack):
    """Serves one evaluation, during which the weights stand still. Leaving it puts the model back as it was."""

    def __init__(
        self, model: nn.Module, host: Host, options: Options, guard: Guard, step: int, device: torch.device
    ) -> None:
        super().__init__()
        self._model, self._host, self._options, self._guard = model, host, options, guard
        self._step, self._device = step, device
        self._sparse = SparseEngine.of(model, host) if options.predict_fn is None else None
        self._plain = PlainEngine(model, host, options.predict_fn)
        self._engines: dict[FollowedTask, Engine] = {}

    def predictions(self, task: FollowedTask, part: slice = ALL) -> Iterator[Predicted]:
        """For that `part` of the task's batches."""
        if self._engines.get(task, self._sparse) is not self._sparse:  # choosing an engine begins the first pass
            self._begin_pass(task)
        return self._masked(task, self._engine_for(task).predictions(task.batches, self._step, part))

    def select(self, task: FollowedTask, positions: Positions) -> Iterator[Predicted]:
        """For any of its samples. The model is not put back first, so this is for trials and independent models."""
        return self._masked(task, self._engine_for(task).select(task.batches, positions))

    def is_independent(self, task: FollowedTask) -> bool:
        return self._engine_for(task) is self._sparse or task.is_independent

    @property
    def model_has_state(self) -> bool:
        """Whether a forward pass changes it, so that an answer may depend on the batches before."""
        return self._guard.has_seen_writes

    def _engine_for(self, task: FollowedTask) -> Engine:
        if task not in self._engines:
            self._engines[task] = self._choose_engine(task)
        return self._engines[task]

    def _choose_engine(self, task: FollowedTask) -> Engine:
        if self._sparse and self._sparse.serves(task.batches):  # it runs none of the model's own code
            return self._sparse
        self._begin_pass(task)
        if task.needs_trial(self._step):
            self._try(task)
        if task.route is None:
            return self._plain
        return ConvEngine(self._model, self._host, self._options.predict_fn, task.route)

    def _try(self, task: FollowedTask) -> None:
        task.trials, task.route, task.is_independent = (*task.trials[-1:], self._step), None, False
        model, options = self._model, self._options
        may_have_route = may_have_a_route(model, self._device)
        if not (may_have_route or options.adaptive) or any(map(has_no_running_statistics, model.modules())):
            return
        if may_have_route:
            task.route = find_route(model, self._host, options.predict_fn, task.batches, options.batch_size is None)
        if options.adaptive:
            predict, positions = partial(self._plain.select, task.batches), trials.spread_samples(task.batches)
            expected = trials.answers_of(predict, positions)
            task.is_independent = bool(expected and trials.gives_the_same(expected, predict, positions, ANY_ROUNDING))
        self._begin_pass(task)
        if self.model_has_state:
            task.route, task.is_independent = None, False

    @cached_property
    def _put_back(self) -> Callable[[int], None]:
        self.enter_context(eval_mode(self._model))
        return self.enter_context(self._guard.guarding(self._model))

    def _begin_pass(self, task: FollowedTask) -> None:
        """Each task gets the same draws at every step, and a model that no other task has touched."""
        self._put_back(task.seed)
        random_state.seed(task.seed, self._device)

    def _masked(self, task: FollowedTask, batches: Iterator[Predicted]) -> Iterator[Predicted]:
        return (within_task(batch, task.classes) for batch in batches) if task.classes else batches
