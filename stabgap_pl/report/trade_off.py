"""Final score against height, with the Pareto front."""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from stabgap_pl.metrics.curves import Values
from stabgap_pl.metrics.statistics import pareto_front
from stabgap_pl.report.figures import Picture
from stabgap_pl.report.groups import Group, left_out
from stabgap_pl.report.plots import style
from stabgap_pl.report.plots.seeds import draw_front
from stabgap_pl.report.study import Study

_MOST_FRONT_LABELS = 12


def trade_off_pictures(study: Study) -> Iterator[Picture]:
    stable = _with_height(study.groups, is_unstable=False)
    if len(stable) < 2:
        return
    figure = Figure(figsize=(7.2, 4.4), layout="constrained")
    ax, handles = figure.add_subplot(), []
    for index, groups in enumerate(study.sources.values()):
        colour = style.PALETTE[index % len(style.PALETTE)]
        handles.append(Line2D([], [], color=colour, marker="o", linestyle=""))
        for is_unstable, marker in ((False, "o"), (True, "x")):
            heights, scores = _points(_with_height(groups, is_unstable))
            ax.scatter(heights, scores, color=colour, marker=marker, s=16 if len(heights) < 200 else 4, alpha=0.8)
    heights, scores = _points(stable)
    front = pareto_front(study.measure.sign * scores, heights)
    named = front[:: math.ceil(len(front) / _MOST_FRONT_LABELS)]
    draw_front(ax, heights[front], scores[front], [str(named.index(i) + 1) if i in named else "" for i in front])
    ax.set(xlabel="Mean height", ylabel=f"Mean final {style.score_label(study.measure).lower()}")
    labels = [style.shortened(source, 30) for source in study.sources]
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    key = "; ".join(f"({number}) {study.name(stable[index])}" for number, index in enumerate(named, 1))
    caption = (
        f"Each point is a setting. The line is the Pareto front: {key}. A cross has diverged or failed runs, and "
        f"is kept off the front. Left out: {left_out(study.runs)}."
    )
    yield Picture("trade_off", "Final score against height", caption, figure)


def _with_height(groups: list[Group], is_unstable: bool) -> list[Group]:
    return [
        group for group in groups if group.signed_mean("mean_height") is not None and group.is_unstable == is_unstable
    ]


def _points(groups: list[Group]) -> tuple[Values, Values]:
    def means(name: str) -> Values:
        return np.array([fmean(run.metrics[name] for run in group.finished) for group in groups])

    return means("mean_height"), means("mean_final_accuracy")
