"""The field's usual figure: one task's mean curve around a switch, with the settings overlaid."""

from collections.abc import Iterator
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from stabgap_pl.errors import InputError
from stabgap_pl.report.figures import PAGE_WIDTH, Picture, omissions, panel_grid
from stabgap_pl.report.grids import stretch_name, task_name
from stabgap_pl.report.groups import Group, ranked
from stabgap_pl.report.plots import style
from stabgap_pl.report.plots.seeds import draw_band
from stabgap_pl.report.study import Study

_MOST_PANELS = 12
_LEAST_SPAN = 100
_SHARE_BEFORE = 0.15


def switch_pictures(study: Study) -> Iterator[Picture]:
    groups = _overlaid(study)
    stretches = sorted({stretch for group in groups for stretch in study.means[group].around})
    chosen = _chosen_stretch(study, stretches)
    if chosen is None:
        return
    yield _picture(study, "switch", groups, [chosen], study.choices.width or style.TEXT_WIDTH)
    if len(stretches) > 1:
        yield _picture(study, "switches", groups, stretches[:_MOST_PANELS], study.choices.width or PAGE_WIDTH)


def _overlaid(study: Study) -> list[Group]:
    """The baseline and the best others, as many as there are colours."""
    best = sorted(ranked(study.drawn, study.rank_by), key=lambda group: group is not study.baseline)
    return [group for group in study.drawn if group in best[: len(style.PALETTE)]]


def _chosen_stretch(study: Study, stretches: list[int]) -> int | None:
    task, switch = study.choices.task, study.choices.switch
    if task is None and switch is None:
        return next(iter(stretches), None)
    numbers = [study.stretches.index(stretch) + 1 for stretch in stretches]
    if not numbers:
        raise InputError(f"{'The first task' if task is None else f'--task {task}'} has no gap in these runs.")
    if switch is not None and switch not in numbers:
        raise InputError(f"--switch is {switch}, but that task has its gaps at switches {str(numbers)[1:-1]:.200}.")
    return stretches[0] if switch is None else study.stretches[switch - 1]


def _picture(study: Study, name: str, groups: list[Group], stretches: list[int], width: float) -> Picture:
    runs = [run for group in groups for run in group.finished]
    tasks = {study.choices.task or run.metrics["task_order"][0] for run in runs}
    task = task_name(runs, tasks.pop()) if len(tasks) == 1 else "the first task"
    rows, columns = panel_grid(len(stretches), width, panel_width=2.0)
    height = min(0.55 * width, 3.0) if len(stretches) == 1 else 2.2 * rows
    figure = Figure(figsize=(width, max(height, 2.1)), layout="constrained")
    axes: list[Axes] = []
    for index, stretch in enumerate(stretches):
        axes.append(ax := figure.add_subplot(rows, columns, index + 1, sharey=axes[0] if axes else None))
        _draw(ax, study, groups, stretch)
        target = style.shortened(stretch_name(runs, stretch), 30)
        ax.set_xlabel(style.wrapped(f"Steps since the switch to {target}", width / columns))
        if index % columns == 0:
            ax.set_ylabel(style.wrapped(style.score_label(study.measure, style.shortened(task, 30)), 2.2))
    if study.measure.percent:
        low, high = axes[0].get_ylim()
        axes[0].set_ylim(max(low, -1), min(high, 100.5))
    handles = [Line2D([], [], linewidth=1.4, **style.setting_line(study.drawn.index(group))) for group in groups]
    style.add_legend(figure, handles, [study.names[group] for group in groups])
    counts = sorted({count for group in groups for _, count in study.means[group].around.values()})
    caption = (
        f"The mean of {' to '.join(map(str, dict.fromkeys([counts[0], counts[-1]])))} run{'s' * (counts[-1] > 1)} a "
        "setting, with a band of one standard deviation. Runs dip at different steps, so a mean curve dips less than "
        f"their mean height.{omissions(groups)}"
    )
    if len(groups) < len(study.drawn):
        caption += f" These are the baseline and the {len(groups) - 1} best other settings."
    where = "a switch" if name == "switch" else "each switch"
    where = f"its first {_MOST_PANELS} switches" if len(stretches) == _MOST_PANELS else where
    return Picture(name, f"{task[0].upper()}{task[1:]} around {where}", caption, figure)


def _draw(ax: Axes, study: Study, groups: list[Group], stretch: int) -> None:
    bands = {study.drawn.index(group): study.means[group].around.get(stretch) for group in groups}
    longest = max(int(found[0][0][-1]) for found in bands.values() if found)
    span = max(1, min(longest, study.choices.span or _span_of_the_dips(groups, stretch)))
    first = -max(1, round(_SHARE_BEFORE * span))
    for index, found in bands.items():
        if found:
            (steps, mean, deviation), line = found[0], style.setting_line(index)
            # One point beyond each end, so that a sparse curve reaches the frame.
            near = slice(max(0, steps.searchsorted(first, "right") - 1), steps.searchsorted(span) + 1)
            draw_band(ax, steps[near], mean[near], deviation[near], line.pop("color"), linewidth=1.3, **line)
    style.mark_switches(ax, (0,))
    ax.set_xlim(first, span)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def _span_of_the_dips(groups: list[Group], stretch: int) -> int:
    """Long enough to show every setting's usual minimum, and some of what follows."""
    gaps = (
        [gap for run in group.finished for gap in run.metrics["gaps"] if gap["stretch"] == stretch] for group in groups
    )
    reaches = (median(1.5 * gap["time_to_min"] + gap["max_spacing"] for gap in own) for own in gaps if own)
    return round(max(_LEAST_SPAN, *reaches))
