"""Each metric against a swept value: the thesis's figures 7 to 11."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from stabgap_pl.metrics.gaps import RECOVERY_PERCENTS
from stabgap_pl.metrics.statistics import enough_recovered
from stabgap_pl.report.figures import Picture
from stabgap_pl.report.groups import Group, Run, left_out
from stabgap_pl.report.labels import short_key
from stabgap_pl.report.plots import style
from stabgap_pl.report.plots.seeds import draw_trend
from stabgap_pl.report.study import GapKey, Study, gap_name, gaps_of

_MOST_TRENDS = 10
_MOST_LINES = 3

ByValue = dict[float, list[Run]]


def trend_pictures(study: Study) -> Iterator[Picture]:
    swept = ((source, *pair) for source, groups in study.sources.items() for pair in _swept_numbers(groups))
    for number, (source, key, by_value) in enumerate(islice(swept, _MOST_TRENDS), 1):
        omitted = left_out(run for group in study.sources[source] if key in group.values for run in group.runs)
        caption = (
            "Mean and standard deviation over all runs with that value, whatever their other settings; straight lines "
            f"are least-squares fits. Recovery is drawn where 85% of runs recovered. Left out: {omitted}."
        )
        yield Picture(f"trend_{number}", f"{source}: {key}", caption, _figure(study, short_key(key), by_value))


def _swept_numbers(groups: list[Group]) -> Iterator[tuple[str, ByValue]]:
    # Runs that no sweep laid out are a series only if they differ in nothing but numbers.
    if any(type(value) not in (int, float) for g in groups if g.stage == "runs" for value in g.values.values()):
        return iter(())
    by_key: defaultdict[str, ByValue] = defaultdict(dict)
    for group in groups:
        for key, value in group.values.items():
            if type(value) in (int, float) and group.finished and group.stage != "rerun":
                by_key[key].setdefault(value, []).extend(group.finished)
    return ((key, dict(sorted(by_value.items()))) for key, by_value in by_key.items() if len(by_value) > 1)


def _figure(study: Study, label: str, by_value: ByValue) -> Figure:
    figure = Figure(figsize=(9.6, 5.8), layout="constrained")
    final, height, recovery, slope, area, legends = figure.subplots(2, 3).flat
    keys = study.gap_keys()[:_MOST_LINES]
    tasks = min(_MOST_LINES, max(runs[0].metrics["tasks_followed"] for runs in by_value.values()))
    for task in range(tasks):
        _draw(final, by_value, partial(_final_scores, task), style.PALETTE[task], fit=False)
    for ax, field in ((height, "height"), (slope, "drop_slope"), (area, "auc_loss")):
        for key, colour in zip(keys, style.PALETTE, strict=False):
            _draw(ax, by_value, partial(_gap_values, key, field), colour, fit=True)
    for key, linestyle in zip(keys, ("-", "--"), strict=False):
        for percent, colour in zip(RECOVERY_PERCENTS, style.PALETTE[_MOST_LINES:], strict=True):
            _draw(recovery, by_value, partial(_recovery_shares, key, percent), colour, fit=False, linestyle=linestyle)
    titles = (
        f"Final {style.score_label(study.measure).lower()}",
        "Height",
        "Recovery time (% of the task's length)",
        "Drop slope (points a step)",
        "AUC-LOSS",
    )
    for ax, title in zip((final, height, recovery, slope, area), titles, strict=True):
        ax.set(title=title, xlabel=label)
    final.legend(
        [_line(colour) for colour in style.PALETTE[:tasks]], [f"Task {t + 1}" for t in range(tasks)], fontsize=8
    )
    entries = {gap_name(key): _line(colour) for key, colour in zip(keys, style.PALETTE, strict=False)}
    entries |= {
        f"recovery to {p}%": _line(c) for p, c in zip(RECOVERY_PERCENTS, style.PALETTE[_MOST_LINES:], strict=True)
    }
    entries |= {
        f"recovery of {gap_name(key)}": _line("0.5", dash) for key, dash in zip(keys, ("-", "--"), strict=False)
    }
    legends.axis("off")
    legends.legend(entries.values(), entries, loc="center", frameon=False, fontsize=8)
    return figure


def _line(colour: Any, linestyle: Any = "-") -> Line2D:
    return Line2D([], [], color=colour, linestyle=linestyle)


def _draw(
    ax: Axes,
    by_value: ByValue,
    values_of: Callable[[list[Run]], list[float]],
    colour: Any,
    fit: bool,
    linestyle: str = "-",
) -> None:
    samples = [values_of(runs) for runs in by_value.values()]
    mean = np.array([np.mean(values) if values else np.nan for values in samples])
    deviation = np.array([np.std(values, ddof=1) if len(values) > 1 else 0 for values in samples])
    draw_trend(ax, np.array(list(by_value), float), mean, deviation, colour, fit, linestyle)


def _final_scores(task_index: int, runs: list[Run]) -> list[float]:
    last_rows = (run.metrics["final_accuracy"][-1] for run in runs)
    return [row[task_index] for row in last_rows if task_index < len(row) and row[task_index] is not None]


def _gap_values(key: GapKey, field: str, runs: list[Run]) -> list[float]:
    return [gap[field] for gap in gaps_of(runs, key) if gap[field] is not None]


def _recovery_shares(key: GapKey, percent: int, runs: list[Run]) -> list[float]:
    gaps = gaps_of(runs, key)
    times = [gap["recovery"][str(percent)] for gap in gaps]
    if not enough_recovered(times):
        return []
    return [100 * time / gap["task_length"] for time, gap in zip(times, gaps, strict=True) if time is not None]
