"""The comparison's figures."""

from itertools import groupby
from pathlib import Path

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from reproduction.cells import TITLES, Cell, Comparison
from reproduction.runs import GRID_RANKINGS, finished, table_1_rows
from stabgap_pl.report.plots.style import PALETTE, STYLE, mark_switches

_SWITCHES = (500, 1000)
_MOST_DEVIATIONS = 6
_TRENDS = {
    "Final accuracy of task 3 (%)": ("final_accuracy", (3, 3)),
    "Height of gap 1": ("height", (1, 2)),
    "Height of gap 2": ("height", (1, 3)),
    "Steps to 99%, gap 2": ("recovery_99", (1, 3)),
    "Drop slope, gap 2": ("drop_slope", (1, 3)),
    "AUC-LOSS, gap 2": ("auc_loss", (1, 3)),
}


def save_figures(comparison: Comparison, curves: pd.DataFrame, folder: Path) -> list[str]:
    runs, cells = comparison.runs, comparison.cells
    folder.mkdir(exist_ok=True)
    with mpl.rc_context(STYLE):
        figures = {
            "schedules.png": _schedules(curves),
            "differences.png": _differences(cells),
            "constant_lrs.png": _constant_lrs(cells),
            "grids.png": _grids(finished(runs), cells),
        }
        for name, figure in figures.items():
            figure.savefig(folder / name, dpi=130)
    return list(figures)


def _schedules(curves: pd.DataFrame) -> Figure:
    shown = [row for key, row in table_1_rows(curves).items() if key in ("constant", "cyclic", "plateau")]
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    axes = figure.subplots(2, len(shown), sharex=True, sharey="row", height_ratios=[3, 1], squeeze=False)
    for (title, own), (scores, lr) in zip(shown, axes.T, strict=True):
        for task, arrival in enumerate((0, *_SWITCHES), 1):
            arrived = own[own["step"] >= arrival]
            scores.plot(arrived["step"], arrived[f"task_{task}"], color=PALETTE[task - 1], label=f"Task {task}")
        lr.plot(own["step"], own["lr"], color="0.2")
        scores.set(title=title, ylim=(75, 100))
        lr.set(xlabel="Step", ylim=(0, 1), xlim=(0, own["step"].max()))
        for ax in (scores, lr):
            mark_switches(ax, _SWITCHES)
    axes[0, 0].set_ylabel("Mean accuracy (%)")
    axes[1, 0].set_ylabel("Mean LR")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _differences(cells: list[Cell]) -> Figure:
    figure = Figure(figsize=(10, 11), layout="constrained")
    for ax, (table, title) in zip(figure.subplots(len(TITLES), 1), TITLES.items(), strict=True):
        _draw_differences(ax, [cell for cell in cells if cell.table == table])
        ax.set_title(title, loc="left")
    figure.supylabel("stabgap minus thesis, in the thesis's standard deviations, with 95% intervals", fontsize=9)
    kinds = {"interval includes 0": "0.45", "interval excludes 0": PALETTE[0], "outside two deviations": PALETTE[1]}
    handles = [Line2D([], [], color=colour, marker="o", markersize=3) for colour in kinds.values()]
    handles += [Line2D([], [], color=PALETTE[1], marker=marker, linestyle="") for marker in "^x"]
    labels = [*kinds, "off the scale", "a dash on one side only"]
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw_differences(ax: Axes, cells: list[Cell]) -> None:
    """A cluster for each setting, with its cells in the order of the thesis's columns."""
    settings = [(name, list(own)) for name, own in groupby(cells, lambda cell: cell.setting)]
    for place, (_, own) in enumerate(settings):
        for index, cell in enumerate(own):
            _draw_difference(ax, place + 0.12 * (index - (len(own) - 1) / 2), cell)
    ax.axhspan(-2, 2, color="0.93", zorder=0)
    ax.axhline(0, color="0.2", linewidth=0.6)
    ax.grid(False)
    ax.set_xticks(range(len(settings)), [name for name, _ in settings], fontsize=8)
    ax.set(xlim=(-0.6, max(len(settings), 1) - 0.4), ylim=(-_MOST_DEVIATIONS, _MOST_DEVIATIONS), yticks=range(-4, 5, 2))


def _draw_difference(ax: Axes, x: float, cell: Cell) -> None:
    if cell.difference is None:
        if (cell.thesis is None) != (cell.ours is None):
            ax.plot(x, 0, "x", color=PALETTE[1])
        return
    mean, low, high = (2 * value / cell.tolerance for value in cell.difference)
    colour = PALETTE[1] if not cell.agrees else PALETTE[0] if cell.differs else "0.45"
    ax.vlines(x, low, high, color=colour, linewidth=0.8)
    edge = _MOST_DEVIATIONS - 0.5
    if abs(mean) > edge:
        ax.plot(x, edge if mean > 0 else -edge, "^" if mean > 0 else "v", color=colour)
    else:
        ax.plot(x, mean, "o", color=colour, markersize=3)


def _constant_lrs(cells: list[Cell]) -> Figure:
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    axes = figure.subplots(2, 3)
    for ax, (title, key) in zip(axes.flat, _TRENDS.items(), strict=True):
        own = [cell for cell in cells if (cell.metric, cell.gap) == key]
        sides = {"Thesis": [cell.thesis for cell in own], "stabgap": [cell.ours for cell in own]}
        for (label, samples), colour, shift in zip(sides.items(), ("0.45", PALETTE[0]), (-0.14, 0.14), strict=True):
            points = [(place + shift, one.mean, one.deviation) for place, one in enumerate(samples) if one]
            x, mean, deviation = zip(*points, strict=True) if points else ((), (), ())
            ax.errorbar(x, mean, deviation, fmt="o", color=colour, markersize=3, elinewidth=0.7, label=label)
        ax.set_xticks(range(len(own)), [f"{cell.lr:g}" for cell in own], rotation=90, fontsize=8)
        ax.set(title=title, xlabel="LR")
        if key[0].startswith("recovery"):
            ax.set_yscale("log")
            ax.yaxis.set(major_formatter="{x:g}", minor_formatter="")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _grids(runs: pd.DataFrame, cells: list[Cell]) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    rows = {key: own for key, (_, own) in table_1_rows(runs).items()}
    printed = {(cell.schedule, cell.metric): cell.thesis.mean for cell in cells if cell.table == 1 and cell.thesis}
    panels = [("cyclic", "mean_height_first_100"), *((schedule, "mean_height") for schedule in GRID_RANKINGS)]
    axes = figure.subplots(1, len(panels), sharey=True)
    for ax, (schedule, height) in zip(axes, panels, strict=True):
        columns = [height, "mean_final_accuracy"]
        grid = runs[(runs["part"] == schedule) & (runs["stage"] == "grid")]
        ax.scatter(*grid[columns].to_numpy().T, s=10, color="0.55", label="A setting of the grid, one seed")
        for key, colour, label in ((schedule, 0, "The thesis's choice, run here"), ("constant", 2, "Constant LR 0.2")):
            if key in rows:
                ax.scatter(*rows[key][columns].mean(), color=PALETTE[colour], marker="D", label=label)
        if (schedule, height) in printed:
            point = [printed[schedule, column] for column in columns]
            ax.scatter(*point, s=90, color=PALETTE[1], marker="+", label="As the thesis reports it")
        span = "whole task" if height == "mean_height" else "100 steps"
        ax.set(title=schedule.capitalize(), xlabel=f"Mean height, {span}", xlim=(0, None))
    axes[0].set_ylabel("Mean final accuracy (%)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure
