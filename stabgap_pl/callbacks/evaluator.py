"""Scoring the tasks in the middle of training, without leaving a trace on it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from lightning.pytorch import Trainer

from stabgap_pl import random_state
from stabgap_pl.callbacks.eval_batches import EvalBatches, Sampling
from stabgap_pl.callbacks.eval_mode import eval_mode
from stabgap_pl.callbacks.eval_sets import EvalSet
from stabgap_pl.callbacks.fast_scoring import SparseSamples, sparse_forward_of
from stabgap_pl.callbacks.scoring import Scorer
from stabgap_pl.callbacks.weight_average import weight_average_of

KEPT_BYTES = 2 * 2**30


class Evaluator:
    def __init__(self, eval_sets: list[EvalSet], sampling: Sampling, scorer: Scorer, record_raw: bool) -> None:
        self.eval_sets = eval_sets
        self.sampling = sampling
        self._scorer = scorer
        self._record_raw = record_raw
        self._batches: list[EvalBatches] = []
        self._sparse: dict[int, SparseSamples | None] = {}
        self._prepared_for: object = None

    def scores(self, trainer: Trainer, task_indices: Sequence[int], step: int) -> dict[int, float]:
        """Scores by their column in the record: the tasks', then those of the raw weights. NaN if not finite."""
        self._follow_device(trainer)
        average = weight_average_of(trainer)
        with _as_validation(trainer):
            with average.applied(trainer.lightning_module) if average else nullcontext():
                scores = self._score_tasks(trainer, task_indices, step)
            if self._record_raw:
                raw = self._score_tasks(trainer, task_indices, step)
                scores |= {len(self.eval_sets) + index: score for index, score in raw.items()}
        # Processes may differ in BatchNorm statistics; the first one's model is the one that is saved.
        return trainer.strategy.broadcast(scores)

    def _score_tasks(self, trainer: Trainer, task_indices: Sequence[int], step: int) -> dict[int, float]:
        forward = sparse_forward_of(trainer) if self._scorer.calls_module else None
        scores = {}
        for index in task_indices:
            if forward and index not in self._sparse:
                self._sparse[index] = SparseSamples.of(self._batches[index], trainer)
            if forward and (samples := self._sparse[index]):
                predictions = samples.predictions(forward, step)
            else:
                predictions = self._scorer.predictions(trainer, self._batches[index].for_step(trainer, step), index)
            score = self._scorer.score(predictions, trainer.lightning_module.device)
            scores[index] = score if math.isfinite(score) else math.nan
        return scores

    def _follow_device(self, trainer: Trainer) -> None:
        target = (trainer.lightning_module.device, trainer.precision)
        if target != self._prepared_for:
            budget = KEPT_BYTES // len(self.eval_sets)
            self._batches = [EvalBatches(one, i, self.sampling, budget) for i, one in enumerate(self.eval_sets)]
            self._prepared_for, self._sparse = target, {}


@contextmanager
def _as_validation(trainer: Trainer) -> Iterator[None]:
    module, stage = trainer.lightning_module, trainer.state.stage
    try:
        trainer.validating = True  # transfer hooks ask this before they augment
        with eval_mode(module), random_state.preserved(module.device), torch.no_grad():
            yield
    finally:
        trainer.state.stage = stage
