"""Telling a gap from noise. Every curve here is one on which higher is better."""

from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stabgap_pl.metrics.curves import Values, largest_fall

SUSTAINED_OVER = 5
NOISE_STEPS = 100
NOISE_FACTOR = 1.5
_LEAST_NOISE_EVALUATIONS = 10


def sustained_height(before: Values, after: Values) -> float | None:
    """The median of the last 5 values `before`, less the least median of 5 consecutive values `after`; at least 0.

    >>> sustained_height(np.array([0, 88, 90, 89, 91, 92]), np.array([80, 50, 84, 85, 86, 90]))
    6.0
    """
    if min(len(before), len(after)) < SUSTAINED_OVER:
        return None
    medians = np.sort(sliding_window_view(after, SUSTAINED_OVER))[:, SUSTAINED_OVER // 2]
    return max(0.0, float(median(before[-SUSTAINED_OVER:].tolist()) - medians.min()))


def noise_floor(settled: Values) -> float | None:
    """The largest fall of a curve while the task did not change.

    >>> noise_floor(np.array([90, 92, 91, 89.5, 93, 92, 92, 92, 92, 92]))
    2.5
    """
    return largest_fall(settled, len(settled)) if len(settled) >= _LEAST_NOISE_EVALUATIONS else None
