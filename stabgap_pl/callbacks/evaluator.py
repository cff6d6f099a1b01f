"""Scoring the tasks in the middle of training, without leaving a trace on it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer

from stabgap_pl import random_state
from stabgap_pl.callbacks.eval_batches import EvalBatches, Sampling
from stabgap_pl.callbacks.eval_sets import EvalSet
from stabgap_pl.callbacks.scoring import Scorer

KEPT_BYTES = 2 * 2**30


class Evaluator:
    def __init__(self, eval_sets: list[EvalSet], sampling: Sampling, scorer: Scorer) -> None:
        self.eval_sets = eval_sets
        self.sampling = sampling
        self._scorer = scorer
        self._batches: list[EvalBatches] = []
        self._prepared_for: object = None

    def scores(self, trainer: Trainer, task_indices: Iterable[int], step: int) -> dict[int, float]:
        """Each task's score, by index; NaN where it is not finite."""
        self._follow_device(trainer)
        with _as_validation(trainer):
            scores = {
                index: self._scorer.score(trainer, self._batches[index].for_step(trainer, step), index)
                for index in task_indices
            }
        # Processes may differ in BatchNorm statistics; the first one's model is the one that is saved.
        return trainer.strategy.broadcast(
            {i: score if math.isfinite(score) else math.nan for i, score in scores.items()}
        )

    def _follow_device(self, trainer: Trainer) -> None:
        target = (trainer.lightning_module.device, trainer.precision)
        if target != self._prepared_for:
            budget = KEPT_BYTES // len(self.eval_sets)
            self._batches = [EvalBatches(one, i, self.sampling, budget) for i, one in enumerate(self.eval_sets)]
            self._prepared_for = target


@contextmanager
def _as_validation(trainer: Trainer) -> Iterator[None]:
    module, stage = trainer.lightning_module, trainer.state.stage
    # The flags are set directly: `train()` would unfreeze frozen BatchNorm, and overrides of it may merge weights.
    in_training = [part for part in module.modules() if part.training]
    try:
        for part in in_training:
            part.training = False
        trainer.validating = True  # transfer hooks ask this before they augment
        with random_state.preserved(module.device), torch.no_grad():
            yield
    finally:
        trainer.state.stage = stage
        for part in in_training:
            part.training = True
