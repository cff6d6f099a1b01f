"""Each metric against a swept number."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stabgap_pl.metrics.gaps import RECOVERY_PERCENTS
from stabgap_pl.metrics.statistics import enough_recovered
from stabgap_pl.report.figures import PAGE_WIDTH, Picture, omissions, panel_grid
from stabgap_pl.report.grouping import REPEAT_KEY
from stabgap_pl.report.groups import Group, Run
from stabgap_pl.report.labels import short_key
from stabgap_pl.report.plots import style
from stabgap_pl.report.plots.seeds import draw_trend
from stabgap_pl.report.study import Study
from stabgap_pl.storage.sweeps import ROW_KEY

_MOST_TRENDS = 10

ByValue = dict[float, list[Run]]
Line = Callable[[list[Run]], list[float]]


def trend_pictures(study: Study) -> Iterator[Picture]:
    swept = ((source, *pair) for source, groups in study.sources.items() for pair in _swept_numbers(groups))
    for number, (source, key, by_value) in enumerate(islice(swept, _MOST_TRENDS), 1):
        caption = (
            "Mean and standard deviation over the runs with that value, across the rest of its grid, of each run's "
            "mean over its gaps. Recovery is drawn where 85% of the gaps recovered."
        )
        omitted = omissions([group for group in study.sources[source] if key in group.values])
        yield Picture(
            f"trend_{number}", f"{source}: {key}", caption + omitted, _figure(study, short_key(key), by_value)
        )


def _swept_numbers(groups: list[Group]) -> Iterator[tuple[str, ByValue]]:
    # Runs that no sweep laid out are a series only if they differ in nothing but numbers.
    unswept = (pair for group in groups if group.stage == "runs" for pair in group.values.items())
    if any(type(value) not in (int, float) or key == REPEAT_KEY for key, value in unswept):
        return iter(())
    by_key: defaultdict[str, dict[float, list[Group]]] = defaultdict(dict)
    for group in (group for group in groups if ROW_KEY not in group.values):  # rows differ in more than a number
        for key, value in group.values.items():
            if type(value) in (int, float) and group.finished and group.stage != "rerun":
                by_key[key].setdefault(value, []).append(group)
    swept = ((key, by_value) for key, by_value in by_key.items() if len(by_value) > 1)
    return ((key, {value: _plainest(by_value[value]) for value in sorted(by_value)}) for key, by_value in swept)


def _plainest(groups: list[Group]) -> list[Run]:
    """A joined grid may add a key at only some values, whose runs would bend the trend."""
    fewest = min(len(group.values) for group in groups)
    return [run for group in groups if len(group.values) == fewest for run in group.finished]


def _figure(study: Study, label: str, by_value: ByValue) -> Figure:
    panels: dict[str, dict[str, Line]] = {
        style.score_label(study.measure): {
            "final": partial(_of_runs, "mean_final_accuracy"),
            "learning": partial(_of_runs, "learning_accuracy"),
        },
        "Height": {
            name.split("_")[0]: partial(_of_gaps, name) for name in ("height", "sustained_height", "lasting_drop")
        },
        "Recovery time (% of the task's length)": {f"to {p}%": partial(_recovery_shares, p) for p in RECOVERY_PERCENTS},
        "Steps to the worst score": {"": partial(_of_gaps, "time_to_min")},
        "Drop slope, for each step": {"": partial(_of_gaps, "drop_slope")},
        "AUC-LOSS": {"": partial(_of_gaps, "auc_loss")},
    }
    width = study.choices.width or PAGE_WIDTH
    rows, columns = panel_grid(len(panels), width)
    figure = Figure(figsize=(width, 2.6 * rows), layout="constrained")
    for index, (title, lines) in enumerate(panels.items(), 1):
        ax = figure.add_subplot(rows, columns, index, title=title, xlabel=style.shortened(label, 40))
        for (name, line), colour in zip(lines.items(), style.PALETTE, strict=False):
            _draw(ax, by_value, line, colour, name)
        ax.update_datalim([(value, 0) for value in by_value], updatey=False)  # also where no point is drawn
        ax.autoscale_view()
        if min(by_value) > 0 and max(by_value) / min(by_value) >= 100:
            ax.set_xscale("log")
            ax.xaxis.set_major_formatter("{x:g}")
            ax.tick_params(axis="x", which="minor", labelbottom=False)
        if len(lines) > 1:
            ax.legend(fontsize=8, frameon=False)
    return figure


def _draw(ax: Axes, by_value: ByValue, line: Line, colour: Any, name: str) -> None:
    samples = [line(runs) for runs in by_value.values()]
    mean = np.array([np.mean(values) if values else np.nan for values in samples])
    deviation = np.array([np.std(values, ddof=1) if len(values) > 1 else 0 for values in samples])
    draw_trend(ax, np.array(list(by_value), float), mean, deviation, colour, name)


def _of_runs(name: str, runs: list[Run]) -> list[float]:
    return [run.metrics[name] for run in runs]


def _of_gaps(name: str, runs: list[Run]) -> list[float]:
    return [mean for run in runs if (mean := run.mean_of_gaps(name)) is not None]


def _recovery_shares(percent: int, runs: list[Run]) -> list[float]:
    def share(run: Run, gap: dict[str, Any]) -> float | None:
        steps = gap["recovery"][str(percent)]
        return (
            None if steps is None else 100 * steps / (run.metrics["task_ends"][gap["stretch"] - 1] - gap["switch_step"])
        )

    per_run = [[share(run, gap) for gap in run.metrics["gaps"]] for run in runs]
    if not enough_recovered([one for own in per_run for one in own]):
        return []
    return [fmean(known) for own in per_run if (known := [one for one in own if one is not None])]
