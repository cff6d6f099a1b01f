"""The figure of one run: close-ups of its gaps, the whole curves, and the LR."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from stabgap_pl.metrics.curves import Curves
from stabgap_pl.report.cells import format_height
from stabgap_pl.report.plots.style import (
    PALETTE,
    RAW_LINE,
    STYLE,
    SWITCH_LINE,
    add_legend,
    mark_switches,
    score_label,
    task_colour,
    task_name,
)

Gap = dict[str, Any]

_MOST_CLOSE_UPS = 3
_MOST_LABELS = 3


def save_run_figure(curves: Curves, gaps: list[Gap], path: Path) -> None:
    """Draw a run; the format follows from the suffix of `path`."""
    close_ups = _highest_by_switch(gaps)
    has_lr = curves.lr is not None and not np.isnan(curves.lr).all()
    heights = [2.4] * bool(close_ups) + [2.2] + [0.8] * has_lr
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(7.2, sum(heights) + 0.4), layout="constrained")
        rows = list(figure.add_gridspec(len(heights), 1, height_ratios=heights))  # type: ignore[call-overload]
        if close_ups:
            for cell, switch_gaps in zip(rows.pop(0).subgridspec(1, len(close_ups)), close_ups, strict=True):
                draw_close_up(figure.add_subplot(cell), curves, switch_gaps)
        bottom = whole = figure.add_subplot(rows[0])
        draw_curves(whole, curves, gaps)
        if has_lr:
            whole.tick_params(labelbottom=False)
            bottom = figure.add_subplot(rows[1], sharex=whole)
            draw_lr(bottom, curves)
        bottom.set_xlabel("Step")
        add_task_legend(figure, curves)
        figure.savefig(path, dpi=200)


def draw_curves(ax: Axes, curves: Curves, gaps: list[Gap]) -> None:
    """Every task over the whole run: faint before it arrives, with a marker at each gap's extreme."""
    last_step = int(curves.steps[-1])
    for task in range(1, len(curves.task_names) + 1):
        arrival = curves.arrival_of(task)
        arrival = last_step if arrival is None else arrival
        if curves.raw is not None:
            ax.plot(*curves.raw.between(task, arrival, last_step), color=task_colour(curves, task), **RAW_LINE)
        ax.plot(*curves.between(task, 0, arrival), color=task_colour(curves, task), alpha=0.3)
        ax.plot(*curves.between(task, arrival, last_step), color=task_colour(curves, task))
    ax.scatter(
        [gap["switch_step"] + gap["time_to_min"] for gap in gaps],
        [gap["minimum"] for gap in gaps],
        color=[task_colour(curves, gap["task"]) for gap in gaps] or None,
        s=12,
        zorder=3,
    )
    mark_switches(ax, curves.switches)
    ax.set(ylabel=score_label(curves.measure) + ", estimated" * curves.is_estimate, xlim=(0, max(last_step, 1)))
    if curves.measure.percent:
        ax.set_ylim(0, 100)


def draw_close_up(ax: Axes, curves: Curves, gaps: list[Gap]) -> None:
    """The earlier tasks around one switch, with an arrow for the height of each of the highest gaps."""
    switch, stretch = gaps[0]["switch_step"], gaps[0]["stretch"]
    labelled = sorted(gaps, key=lambda gap: -gap["height"])[:_MOST_LABELS]
    reach = max(max(60, 2 * gap["time_to_min"], gap["recovery"]["99"] or 0) + gap["max_spacing"] for gap in labelled)
    last = min(switch + reach, curves.end_of(stretch))
    first = max(switch - (last - switch) // 6, curves.start_of(stretch - 1))
    for gap in gaps:
        if curves.raw is not None:
            ax.plot(*curves.raw.between(gap["task"], first, last), color=task_colour(curves, gap["task"]), **RAW_LINE)
        ax.plot(*curves.between(gap["task"], first, last), color=task_colour(curves, gap["task"]))
    for gap in labelled:
        colour, worst_step = task_colour(curves, gap["task"]), switch + gap["time_to_min"]
        ax.hlines(gap["reference"], switch, last, color=colour, linestyle=":", linewidth=0.8)
        arrow = {"arrowstyle": "->", "color": colour, "shrinkA": 0, "shrinkB": 0, "linewidth": 1.2}
        ax.annotate("", (worst_step, gap["minimum"]), (worst_step, gap["reference"]), arrowprops=arrow)
    labels = [
        f"{task_name(curves, gap['task'])}: height {format_height(gap, curves.measure.percent)}".replace(">=", "≥ ")
        for gap in labelled
    ]
    handles = [Line2D([], [], color=task_colour(curves, gap["task"])) for gap in labelled]
    low, high = ax.get_ylim()
    ax.set_ylim(low - 0.15 * len(labelled) * (high - low), high)  # room for the labels, clear of the curves
    if curves.measure.percent:
        ax.yaxis.set_major_formatter(lambda tick, _: f"{tick:g}" if tick >= 0 else "")
    ax.legend(handles, labels, loc="lower right", fontsize=8, handlelength=1, frameon=False, borderaxespad=0)
    mark_switches(ax, (switch,))
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    task = gaps[0]["train_task"]
    is_named = curves.task_names[task - 1 : task] not in ((), (f"task_{task}",))
    ax.set(
        title=f"Switch to {task_name(curves, task) if is_named else f'task {task}'}", xlim=(first, last), xlabel="Step"
    )
    if ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
        ax.set_ylabel(score_label(curves.measure))


def draw_lr(ax: Axes, curves: Curves) -> None:
    assert curves.lr is not None
    known = ~np.isnan(curves.lr)
    ax.plot(curves.steps[known], curves.lr[known], color="0.2")
    mark_switches(ax, curves.switches)
    ax.set(ylabel="LR", ylim=(0, 1.15 * curves.lr[known].max() or 1))


def _highest_by_switch(gaps: list[Gap]) -> list[list[Gap]]:
    by_switch: dict[int, list[Gap]] = {}
    for gap in gaps:
        by_switch.setdefault(gap["switch_step"], []).append(gap)
    highest = sorted(by_switch, key=lambda switch: -max(gap["height"] for gap in by_switch[switch]))
    return [by_switch[switch] for switch in sorted(highest[:_MOST_CLOSE_UPS])]


def add_task_legend(figure: Figure, curves: Curves) -> None:
    count = len(curves.task_names)
    # Past the palette the colours form a ramp, which a few entries explain.
    tasks = np.linspace(1, count, min(count, len(PALETTE))).round().astype(int).tolist()
    handles = [Line2D([], [], color=task_colour(curves, task)) for task in tasks]
    labels = [task_name(curves, task) for task in tasks]
    if curves.raw is not None:
        handles.append(Line2D([], [], color="0.2", **RAW_LINE))
        labels.append("raw weights")
    if curves.switches:
        handles.append(Line2D([], [], **SWITCH_LINE))
        labels.append("task switch")
    add_legend(figure, handles, labels)
