"""A report's figures of curves and schedules."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stabgap_pl.metrics.curves import Curves
from stabgap_pl.metrics.statistics import mean_curve, mean_lr
from stabgap_pl.report.groups import Run, left_out
from stabgap_pl.report.plots import style
from stabgap_pl.report.plots.run import add_task_legend
from stabgap_pl.report.plots.seeds import draw_band
from stabgap_pl.report.study import Study


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    caption: str
    figure: Figure


def overview_pictures(study: Study) -> Iterator[Picture]:
    if not study.drawn:
        return
    omitted = f" Left out: {left_out(run for group in study.drawn for run in group.runs)}."
    figure, axes = _panels(study, height=2.3)
    for ax, group in zip(axes, study.drawn, strict=True):
        _draw_scores(ax, study.curves(group))
    axes[0].set_ylim(*_range_of_gaps(study))
    figure.supylabel(style.score_label(study.measure), fontsize=9)
    add_task_legend(figure, max((study.curves(group)[0] for group in study.drawn), key=lambda c: len(c.task_names)))
    caption = "Means over runs, with a band of one standard deviation, at the scale of the gaps (thesis figures 6, 12)."
    yield Picture("curves", "Curves side by side", caption + omitted, figure)

    figure, axes = _panels(study, height=1.7)
    for ax, group in zip(axes, study.drawn, strict=True):
        runs = study.curves(group)
        draw_band(ax, *mean_lr(runs), style.PALETTE[0])
        style.mark_switches(ax, runs[0].switches)
    axes[0].set_ylim(bottom=0)
    figure.supylabel("LR", fontsize=9)
    yield Picture("schedules", "LR schedules", "The LR of each update (thesis figure 3)." + omitted, figure)


def setting_pictures(study: Study) -> Iterator[Picture]:
    for number, group in enumerate(study.drawn, 1):
        figure = Figure(figsize=(7.2, 3.2), layout="constrained")
        ax, runs = figure.add_subplot(), study.curves(group)
        _draw_scores(ax, runs)
        ax.set(title=_title(study.name(group), 100), xlabel="Step", ylabel=style.score_label(study.measure))
        if study.measure.percent:
            ax.set_ylim(0, 100)
        add_task_legend(figure, runs[0])
        caption = (
            f"Mean and standard deviation of {len(runs)} runs (thesis figures 4, 5). Left out: {left_out(group.runs)}."
        )
        yield Picture(f"curves_{number}", study.name(group), caption, figure)


def _panels(study: Study, height: float) -> tuple[Figure, list[Axes]]:
    count = len(study.drawn)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(9.6, rows * height + 0.7), layout="constrained")
    axes: list[Axes] = []
    for index, group in enumerate(study.drawn):
        axes.append(figure.add_subplot(rows, columns, index + 1, sharey=axes[0] if axes else None))
        axes[-1].set_title(_title(study.name(group), 130 // columns), fontsize=8)
        axes[-1].set_xlabel("Step" if index + columns >= count else "")
    return figure, axes


def _title(name: str, width: int) -> str:
    return textwrap.fill(style.shortened(name, 3 * width), width)


def _draw_scores(ax: Axes, runs: list[Curves]) -> None:
    first, raw = runs[0], [run.raw for run in runs if run.raw is not None]
    for task in range(1, len(first.task_names) + 1):
        if raw:
            ax.plot(*mean_curve(raw, task)[:2], color=style.task_colour(first, task), **style.RAW_LINE)
        draw_band(ax, *mean_curve(runs, task), style.task_colour(first, task))
    style.mark_switches(ax, first.switches)
    ax.set_xlim(0, first.steps[-1])


def _range_of_gaps(study: Study) -> tuple[float | None, float | None]:
    if not (study.measure.percent and study.measure.higher_is_better):
        return None, None

    def lowest(run: Run) -> float:
        return float(min([run.metrics["mean_final_accuracy"], *(gap["minimum"] for gap in run.metrics["gaps"])]))

    return max(0, min(fmean(map(lowest, group.finished)) for group in study.drawn) - 5), 100
