"""What the probes' figures share."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from stabgap_pl.report.figures import PAGE_WIDTH
from stabgap_pl.report.plots.seeds import draw_band
from stabgap_pl.report.plots.style import shortened

_EVEN_STEPS, _LEGEND_CHARACTERS = 10, 144


def panels(*titles: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(PAGE_WIDTH, 3.3), layout="constrained")

    axes = [*figure.subplots(1, len(titles), squeeze=False)[0]]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, loc="left")
    return figure, axes


def draw_runs(ax: Axes, curves: Sequence[pd.Series[float]], colour: Any, label: str, **line: Any) -> None:
    """The mean and the standard deviation, at the points that all runs have."""
    if curves:
        table = pd.concat(curves, axis=1).dropna().sort_index()
        mean, deviation = table.mean(axis=1).to_numpy(), table.std(axis=1).fillna(0).to_numpy()
        marker: dict[str, Any] = {"marker": "."} if len(table) < 3 else {}
        draw_band(ax, table.index.to_numpy(), mean, deviation, colour, label=shortened(label, 34), **marker | line)


def finish(ax: Axes, y_label: str, x_label: str | None = None) -> None:
    """By default x counts from the switch, evenly over the first steps and then by powers of ten."""
    if x_label is None:
        ax.set_xscale("symlog", linthresh=_EVEN_STEPS)
        ax.set_xlim(left=0)
        ax.set_xticks([tick for tick in (0, 5, 10, *(10**power for power in range(2, 8))) if tick <= ax.get_xlim()[1]])
        ax.xaxis.set_major_formatter(ScalarFormatter())
    ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))  # labels that changed with the layout would be cut
    ax.set(xlabel=x_label or "Steps since the switch", ylabel=y_label)
    if len(labels := ax.get_legend_handles_labels()[1]) > 1:  # below the axes, where it hides no curve
        columns = max(1, _LEGEND_CHARACTERS // len(ax.figure.axes) // (max(map(len, labels)) + 7))
        ax.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.24), ncols=columns, fontsize=8, frameon=False, columnspacing=1
        )
