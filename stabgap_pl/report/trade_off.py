"""Final score against height, with the Pareto front."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from stabgap_pl.metrics.curves import Values
from stabgap_pl.metrics.statistics import pareto_front
from stabgap_pl.report.figures import Picture, omissions
from stabgap_pl.report.groups import Group
from stabgap_pl.report.plots import style
from stabgap_pl.report.plots.seeds import name_points
from stabgap_pl.report.study import Study

_LETTERS_AT_A_POINT_PER_INCH = 6
_AXES = ("mean_height", "mean_final_accuracy")


def trade_off_pictures(study: Study) -> Iterator[Picture]:
    groups = [group for group in study.groups if group.signed_mean("mean_height") is not None]
    named = [group for group in study.drawn if group in groups]
    if len(groups) < 2:
        return
    width = study.choices.width or style.TEXT_WIDTH
    figure = Figure(figsize=(width, min(max(0.62 * width, 2.4), 4.4)), layout="constrained")
    ax = figure.add_subplot()
    unnamed = _means([group for group in groups if group not in named])
    ax.scatter(unnamed[:, 0], unnamed[:, 1], color="0.75", s=4, linewidths=0)
    stable = _means([group for group in groups if not group.is_unstable])
    front = stable[pareto_front(study.measure.sign * stable[:, 1], stable[:, 0])]
    ax.step(*front.T, where="post", color="0.6", linewidth=0.7, linestyle=":", zorder=0)
    colours = [style.setting_colour(study.drawn.index(group)) for group in named]
    for group, colour in zip(named, colours, strict=True):
        values = _values(group)
        across, up = values.std(0, ddof=1) if len(values) > 1 else (None, None)
        marker = "x" if group.is_unstable else ">" if group.max_spacing > 1 else "o"
        height, score = values.mean(0)
        ax.errorbar(height, score, up, across, marker=marker, color=colour, markersize=4.5, elinewidth=0.8, capsize=1.5)
    unit = " (points)" if study.measure.percent else ""
    ax.set(xlabel=f"Mean height of the gaps{unit}", ylabel=f"Final {style.score_label(study.measure).lower()}")
    ax.margins(0.12)
    names, longest = [study.names[group] for group in named], int(_LETTERS_AT_A_POINT_PER_INCH * width)
    if len(names) > len(style.PALETTE) or max(map(len, names), default=0) > longest:
        handles = [Line2D([], [], color=colour, marker="o", markersize=4, linestyle="") for colour in colours]
        style.add_legend(figure, handles, [f"{number}: {name}" for number, name in enumerate(names, 1)])
        names = [str(number) for number in range(1, len(names) + 1)]
    name_points(ax, _means(named), [style.shortened(name, longest) for name in names], colours)
    remarks = {
        "Each point is a setting, with bars of one standard deviation over its runs.": True,
        "The dotted line joins those that no other beats in both.": len(front) > 1,
        "Grey points are the settings that are not drawn.": len(unnamed) > 0,
        "A cross has diverged or failed runs, and is kept off that line.": len(stable) < len(groups),
        "A triangle's height is a lower bound.": any(group.max_spacing > 1 for group in named),
    }
    caption = " ".join(text for text, applies in remarks.items() if applies) + omissions(groups)
    yield Picture("trade_off", f"Final {study.measure.name} against height", caption, figure)


def _values(group: Group) -> Values:
    return np.array([[run.metrics[name] for name in _AXES] for run in group.finished])


def _means(groups: list[Group]) -> Values:
    return np.array([_values(group).mean(0) for group in groups]).reshape(-1, len(_AXES))
