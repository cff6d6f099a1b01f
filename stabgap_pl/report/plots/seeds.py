"""Drawing across seeds and settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stabgap_pl.metrics.curves import Steps, Values


def draw_band(ax: Axes, steps: Steps, mean: Values, deviation: Values, colour: Any) -> None:
    ax.plot(steps, mean, color=colour)
    if deviation.any():
        ax.fill_between(steps, mean - deviation, mean + deviation, color=colour, alpha=0.25, linewidth=0)


def draw_trend(ax: Axes, x: Values, mean: Values, deviation: Values, colour: Any, fit: bool, linestyle: str) -> None:
    """Points with error bars, and either their least-squares line or a line through them. NaN leaves a point out."""
    known = ~np.isnan(mean)
    ax.errorbar(x[known], mean[known], deviation[known], fmt="o", color=colour, markersize=3, elinewidth=0.6)
    if fit and known.sum() > 1:
        ends = x[known][[0, -1]]
        ax.plot(ends, np.polyval(np.polyfit(x[known], mean[known], 1), ends), color=colour, linestyle=linestyle)
    elif not fit:
        ax.plot(x, mean, color=colour, linestyle=linestyle)


def draw_front(ax: Axes, heights: Values, scores: Values, labels: Sequence[str]) -> None:
    """The staircase of a Pareto front, given by rising height."""
    ax.step(heights, scores, where="post", color="0.3", linewidth=0.8, zorder=0)
    for height, score, label in zip(heights, scores, labels, strict=True):
        ax.annotate(label, (height, score), xytext=(-3, 3), textcoords="offset points", ha="right", fontsize=8)
