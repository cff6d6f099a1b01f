"""A report's figures of whole curves and schedules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stabgap_pl.report.groups import Group, Run, left_out
from stabgap_pl.report.mean_curves import MeanCurves
from stabgap_pl.report.plots import style
from stabgap_pl.report.plots.run import add_task_legend
from stabgap_pl.report.plots.seeds import draw_band
from stabgap_pl.report.study import Study

PAGE_WIDTH = 9.6
_PANEL_WIDTH = 2.7


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    caption: str
    figure: Figure
    reading: str = ""


def omissions(groups: list[Group]) -> str:
    """The end of a caption."""
    runs = left_out(run for group in groups for run in group.runs)
    return "" if runs == "none" else f" Left out: {runs}."


def overview_pictures(study: Study) -> Iterator[Picture]:
    if len(study.drawn) > 1:
        figure, axes = _panels(study, study.drawn, height=2.3)
        for ax, group in zip(axes, study.drawn, strict=True):
            _draw_scores(ax, study.means[group])
        axes[0].set_ylim(*_range_of_gaps(study))
        figure.supylabel(style.score_label(study.measure), fontsize=9)
        examples = (study.means[group].example for group in study.drawn)
        add_task_legend(figure, max(examples, key=lambda curves: len(curves.task_names)))
        caption = "Means over runs, with a band of one standard deviation, at the scale of the gaps."
        yield Picture("curves", "Every task, side by side", caption + _caveats(study, study.drawn), figure)

    if schedules := {group: lr for group in study.drawn if (lr := study.means[group].lr) is not None}:
        figure, axes = _panels(study, [*schedules], height=1.7)
        for ax, (group, lr) in zip(axes, schedules.items(), strict=True):
            draw_band(ax, *lr, style.PALETTE[0])
            style.mark_switches(ax, study.means[group].example.switches)
        axes[0].set_ylim(bottom=0)
        figure.supylabel("LR", fontsize=9)
        caption = "The LR of each update, for the settings in which it changes."
        yield Picture("schedules", "LR schedules", caption + _caveats(study, [*schedules]), figure)


def setting_pictures(study: Study) -> Iterator[Picture]:
    for number, group in enumerate(study.drawn, 1):
        figure = Figure(figsize=(study.choices.width or 7.2, 3.2), layout="constrained")
        ax = figure.add_subplot()
        _draw_scores(ax, study.means[group])
        title = style.wrapped(study.names[group], figure.get_figwidth())
        ax.set(title=title, xlabel="Step", ylabel=style.score_label(study.measure))
        if study.measure.percent:
            ax.set_ylim(0, 100)
        add_task_legend(figure, study.means[group].example)
        count = len(group.finished)
        caption = f"Mean and standard deviation of {count} runs." if count > 1 else "One run."
        yield Picture(f"curves_{number}", study.names[group], caption + _caveats(study, [group]), figure)


def panel_grid(count: int, width: float, panel_width: float = _PANEL_WIDTH) -> tuple[int, int]:
    """Rows and columns, as evenly filled as the width allows."""
    rows = math.ceil(count / max(1, int(width / panel_width)))
    return rows, math.ceil(count / rows)


def _caveats(study: Study, groups: list[Group]) -> str:
    are_aligned = all(study.means[group].are_aligned for group in groups)
    blurred = " The runs of a setting switch at different steps or to different tasks, which blurs their gaps here."
    return ("" if are_aligned else blurred) + omissions(groups)


def _panels(study: Study, groups: list[Group], height: float) -> tuple[Figure, list[Axes]]:
    width = study.choices.width or PAGE_WIDTH
    rows, columns = panel_grid(len(groups), width)
    figure = Figure(figsize=(width, rows * height + 0.7), layout="constrained")
    axes: list[Axes] = []
    for index, group in enumerate(groups):
        axes.append(figure.add_subplot(rows, columns, index + 1, sharey=axes[0] if axes else None))
        axes[-1].set_title(style.wrapped(study.names[group], width / columns), fontsize=8)
        axes[-1].set_xlabel("Step" if index + columns >= len(groups) else "")
    return figure, axes


def _draw_scores(ax: Axes, means: MeanCurves) -> None:
    for task, (steps, mean, _) in enumerate(means.raw, 1):
        ax.plot(steps, mean, color=style.task_colour(means.example, task), **style.RAW_LINE)
    for task, band in enumerate(means.tasks, 1):
        draw_band(ax, *band, style.task_colour(means.example, task))
    style.mark_switches(ax, means.example.switches)
    ax.set_xlim(0, max(1, *(int(steps.max(initial=0)) for steps, _, _ in means.tasks)))


def _range_of_gaps(study: Study) -> tuple[float | None, float | None]:
    if not (study.measure.percent and study.measure.higher_is_better):
        return None, None

    def lowest(run: Run) -> float:
        return float(min([run.metrics["mean_final_accuracy"], *(gap["minimum"] for gap in run.metrics["gaps"])]))

    return max(0, min(fmean(map(lowest, group.finished)) for group in study.drawn) - 5), 100
