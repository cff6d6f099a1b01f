"""Trying on a few samples whether another way to batch them gives a model's own answers."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from stabgap_pl.core.eval_batches import EvalBatches
from stabgap_pl.core.eval_sets import Positions
from stabgap_pl.core.observers import Predicted, joined

Predict = Callable[[Positions], Iterable[Predicted]]

_SAMPLES = 16
MASKED = 999  # a logit that far below zero is a mask, and says nothing of their scale


def spread_samples(batches: EvalBatches, count: int = _SAMPLES) -> Positions:
    """From all over the set, since neighbours may be alike. They fit in one batch."""
    positions = batches.positions(0)
    count = min(count, len(positions), max(batches.largest_batch, 2))
    return positions.take(np.linspace(0, len(positions) - 1, count).astype(np.int64))


def answers_of(predict: Predict, *groups: Positions) -> tuple[Tensor, Tensor] | None:
    """Predictions and targets with a row for each sample. None if they are anything else, or the model fails."""
    try:
        _, predictions, targets, _ = joined([batch for group in groups for batch in predict(group)])
    except Exception:  # the plain route will raise it again, if it is not of this trial's making
        return None
    return (predictions, targets) if len(predictions) == len(targets) == sum(map(len, groups)) else None


def fractions_in(predictions: Tensor) -> Tensor:
    """Zero for whole numbers, such as labels. Two different models may well agree on a few of those."""
    return predictions.float().frac().nan_to_num(0).abs().max()


def gives_the_same(expected: tuple[Tensor, Tensor], predict: Predict, positions: Positions, tolerance: float) -> bool:
    """Whether the samples get the `expected` answers in reverse order and other company.

    `tolerance` is a share of the largest prediction, and allows for rounding.
    """
    groups = np.array_split(positions[::-1].copy(), [len(positions) // 2 - 1] if len(positions) > 5 else 2)
    found = answers_of(predict, *filter(len, groups))
    if found is None or [one.shape for one in found] != [one.shape for one in expected]:
        return False
    wanted, given = (one.detach().cpu().double() for one in (expected[0], found[0].flip(0)))
    scale = wanted.nan_to_num(0, 0, 0).abs().where(wanted > -MASKED, 0).max()
    return torch.equal(expected[1], found[1].flip(0)) and torch.allclose(
        given, wanted, 0, tolerance * float(scale), equal_nan=True
    )
