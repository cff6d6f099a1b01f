"""What a small gap costs: the height against the final score, and against the speed of learning."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from stabgap_pl.metrics.curves import Values
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.metrics.statistics import pareto_front
from stabgap_pl.report.cells import metric_cell
from stabgap_pl.report.figures import Picture, omissions
from stabgap_pl.report.groups import Group
from stabgap_pl.report.plots import style
from stabgap_pl.report.plots.seeds import name_points
from stabgap_pl.report.study import Study
from stabgap_pl.storage.escaping import printable

_LETTERS_AT_A_POINT_PER_INCH = 6
_LETTERS_IN_ALL_PER_INCH = 20
_SPREAD_FOR_A_LOG_SCALE = 10
_SPEED = "mean_steps_to_90"


@dataclass(frozen=True)
class _Point:
    """The mean and the standard deviation of the height, and of another metric. NaN where a table has a dash."""

    mean: Values
    deviation: Values

    @classmethod
    def of(cls, study: Study, group: Group, metric: str) -> _Point:
        cells = [[*metric_cell(group, name, study.measure).numbers("").values()] for name in ("mean_height", metric)]
        mean, deviation, _ = np.array(cells, dtype=float).T
        return cls(mean, deviation)


def trade_off_pictures(study: Study) -> Iterator[Picture]:
    groups = [group for group in study.groups if group.signed_mean("mean_height") is not None]
    if len(groups) < 2:
        return
    score = f"Final {style.score_label(study.measure).lower()}"
    figure, caption = _draw(study, groups, "mean_final_accuracy", score)
    yield Picture("trade_off", f"Final {study.measure.name} against height", caption, figure)
    if any(np.isfinite(_Point.of(study, group, _SPEED).mean).all() for group in groups):
        figure, caption = _draw(study, groups, _SPEED, "Steps to 90% on a new task")
        yield Picture("learning_speed", "Learning speed against height", caption, figure)


def _draw(study: Study, groups: list[Group], metric: str, label: str) -> tuple[Figure, str]:
    width = study.choices.width or style.TEXT_WIDTH
    figure = Figure(figsize=(width, min(max(0.62 * width, 2.4), 4.4)), layout="constrained")
    ax = figure.add_subplot()
    unit = " (points)" if study.measure.percent else ""
    ax.set(xlabel=f"Mean height of the gaps{unit}", ylabel=label)
    points = {group: _Point.of(study, group, metric) for group in groups}
    means = np.array([point.mean for point in points.values()])
    _choose_scales(ax, means, may_log_y=metric == _SPEED)
    is_slow = np.isnan(means[:, 1])
    stable = means[~is_slow & [not group.is_unstable for group in groups]]
    front = stable[pareto_front(RUN_METRICS[metric].sign(study.measure) * stable[:, 1], stable[:, 0])]
    ax.step(*front.T, where="post", color="0.6", linewidth=0.7, linestyle=":", zorder=0)
    if is_slow.any():
        means[is_slow, 1] = _level_of_never(ax, means[~is_slow, 1])
    places, named = dict(zip(groups, means, strict=True)), [group for group in study.drawn if group in points]
    unnamed = means[[group not in named for group in groups]]
    ax.scatter(unnamed[:, 0], unnamed[:, 1], color="0.75", s=4, linewidths=0)
    colours = [style.setting_colour(study.drawn.index(group)) for group in named]
    for group, colour in zip(named, colours, strict=True):
        (height, value), (across, up) = places[group], np.nan_to_num(points[group].deviation)
        marker = "x" if group.is_unstable else ">" if group.max_spacing > 1 else "o"
        ax.errorbar(height, value, up, across, marker=marker, color=colour, markersize=4.5, elinewidth=0.8)
    ax.margins(0.12)
    if is_slow.any():  # that line stands for no number
        low, high = ax.get_ylim()[0], (means[is_slow, 1][0] + 2 * means[~is_slow, 1].max()) / 3
        ax.set_yticks([tick for tick in ax.get_yticks() if low <= tick <= high])
    names = _names_or_numbers(figure, [study.names[group] for group in named], colours)
    name_points(ax, np.array([places[group] for group in named]).reshape(-1, 2), names, colours)
    remarks = {
        "Each point is a setting, with bars of one standard deviation over its runs.": True,
        "The dotted line joins those that no other beats in both.": len(front) > 1,
        "On the dashed line, over 15% of the runs had a task that never reached 90%.": is_slow.any(),
        "Grey points are the settings that are not drawn.": len(named) < len(groups),
        "A cross has diverged or failed runs, and is kept off that line.": any(group.is_unstable for group in groups),
        "A triangle's height is a lower bound.": any(group.max_spacing > 1 for group in named),
        "Some points come from adaptive evaluation.": any(group.is_estimate for group in named),
    }
    return figure, " ".join(text for text, applies in remarks.items() if applies) + omissions(groups)


def _choose_scales(ax: Axes, means: Values, may_log_y: bool) -> None:
    """A linear scale would crowd the best settings into a corner."""
    for axis, set_scale, values in [(ax.xaxis, ax.set_xscale, means[:, 0]), (ax.yaxis, ax.set_yscale, means[:, 1])]:
        if (axis is ax.xaxis or may_log_y) and np.nanmax(values) > _SPREAD_FOR_A_LOG_SCALE * np.nanmin(values) > 0:
            set_scale("log")
            axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())


def _level_of_never(ax: Axes, reached: Values) -> float:
    level = float(reached.max()) * (2.5 if ax.get_yscale() == "log" else 1.4) + 1
    ax.axhline(level, **style.SWITCH_LINE)
    ax.text(0.01, level, "not reached", transform=ax.get_yaxis_transform(), va="bottom", color="0.4", fontsize=8)
    return level


def _names_or_numbers(figure: Figure, names: list[str], colours: list[str]) -> list[str]:
    """The names, if there is room for them at the points. Else their numbers in a legend."""
    width, lengths = figure.get_figwidth(), [*map(len, names)]
    is_crowded = len(names) > len(style.PALETTE) and sum(lengths) > _LETTERS_IN_ALL_PER_INCH * width
    if not is_crowded and max(lengths, default=0) <= _LETTERS_AT_A_POINT_PER_INCH * width:
        return [*map(printable, names)]
    handles = [Line2D([], [], color=colour, marker="o", markersize=4, linestyle="") for colour in colours]
    style.add_legend(figure, handles, [f"{number}: {name}" for number, name in enumerate(names, 1)])
    return [str(number) for number in range(1, len(names) + 1)]
