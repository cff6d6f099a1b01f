"""The thesis's tables, for any settings."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

from stabgap_pl.metrics.gaps import RECOVERY_PERCENTS, all_gaps
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.metrics.statistics import bootstrap_difference
from stabgap_pl.metrics.summary import THESIS_WINDOW
from stabgap_pl.report.cells import mean_and_deviation, recovery_text
from stabgap_pl.report.collect import config_of
from stabgap_pl.report.groups import Group, Run, left_out, ranked
from stabgap_pl.report.labels import describe_value
from stabgap_pl.report.study import GapKey, Study, gap_name, gaps_of, stretch_name
from stabgap_pl.report.table import Table

Column = Callable[[Group], str]

_MOST_FINAL_COLUMNS = 10
_MOST_RECOVERY_TABLES = 3


def make_tables(study: Study) -> list[Table]:
    keys = study.gap_keys()
    tables = [_overview(study), _stability(study), _differences(study), _final_accuracy(study)]
    if keys:
        tables += [
            _per_gap(study, "height", "Height", "Table 6", _digits(study)),
            *(_recovery(study, key) for key in keys[:_MOST_RECOVERY_TABLES]),
            _per_gap(study, "drop_slope", "Drop slope, in points a step", "Table 9", 3),
            _per_gap(study, "auc_loss", "AUC-LOSS", "Table 10", 4),
        ]
    return [table for table in [*tables, _best_settings(study)] if table.rows]


def all_settings(study: Study) -> Table:
    """Too long for the page, so it is only written to files."""
    names = dict.fromkeys([study.rank_by, "mean_final_accuracy", "mean_height"])
    columns: dict[str, Column] = {name: partial(_metric, study, name) for name in names}
    return _table(study, "all_settings", "Every setting, best first", "", columns, ranked(study.groups, study.rank_by))


def _table(
    study: Study, name: str, title: str, note: str, columns: dict[str, Column], groups: list[Group] | None = None
) -> Table:
    rows = [
        [study.name(group), *(cell(group) for cell in columns.values()), str(len(group.finished)), left_out(group.runs)]
        for group in groups or study.shown
    ]
    return Table(["setting", *columns, "runs", "left out"], rows, name, title, note)


def _digits(study: Study) -> int:
    return 2 if study.measure.percent else 4


def _metric(study: Study, name: str, group: Group) -> str:
    if name == "mean_steps_to_90":
        return recovery_text(group.metric(name))
    return _bound(group) * (name == "mean_height") + mean_and_deviation(group.metric(name), _digits(study))


def _bound(group: Group) -> str:
    return "≥ " * any(gap["max_spacing"] > 1 for run in group.finished for gap in run.metrics["gaps"])


def _overview(study: Study) -> Table:
    def height(window: int | None, group: Group) -> str:
        per_run = [[gap["height"] for gap in all_gaps(curves, window)] for curves in study.curves(group)]
        return _bound(group) + mean_and_deviation([fmean(heights) for heights in per_run if heights], _digits(study))

    columns: dict[str, Column] = {
        f"mean final {study.measure.name}": partial(_metric, study, "mean_final_accuracy"),
        f"mean height, first {THESIS_WINDOW} steps": partial(height, THESIS_WINDOW),
        "mean height, whole task": partial(height, None),
        **{RUN_METRICS[name].caption: partial(_metric, study, name) for name in ("objective", study.rank_by)},
        "evaluated on": _evaluation,
    }
    note = "As the thesis's Table 1, best first. A height after ≥ is a lower bound: some steps were not evaluated."
    return _table(study, "overview", "Overview", note, columns, ranked(study.shown, study.rank_by))


def _evaluation(group: Group) -> str:
    config = config_of(group.finished[0]) if group.finished else {}
    if not config:
        return "-"
    images = "held-out" if config.get("data.holdout") else "test"
    if config["eval.num_samples"] is None:
        return f"all {images}"
    return f"{config['eval.num_samples']} {images}, {'resampled' if config['eval.resample'] else 'fixed'}"


def _stability(study: Study) -> Table:
    names = [name for name, metric in RUN_METRICS.items() if metric.table == "stability"]
    note = "A model that learns slowly has a small gap; the last two metrics show that price."
    return _table(study, "stability", "Stability and its price", note, {n: partial(_metric, study, n) for n in names})


def _differences(study: Study) -> Table:
    candidates = ranked((group for group in study.shown if len(group.finished) > 1), study.rank_by)

    def difference(name: str, group: Group) -> str:
        own, best = ([value for value in one.metric(name) if value is not None] for one in (group, candidates[0]))
        if min(len(own), len(best)) < 2:
            return "-"
        mean, low, high = (f"{value:z.{_digits(study)}f}" for value in bootstrap_difference(own, best))
        return f"{mean} [{low}, {high}]"

    if len(candidates) < 2:
        return Table([], [])
    note = (
        f"Each setting minus {study.name(candidates[0])}, with a 95% bootstrap interval over runs. "
        "With fewer than about ten runs, such intervals are too narrow."
    )
    names = ("mean_final_accuracy", "mean_height", "objective")
    columns: dict[str, Column] = {RUN_METRICS[name].caption: partial(difference, name) for name in names}
    return _table(study, "differences", "Differences from the best", note, columns, candidates[1:])


def _final_accuracy(study: Study) -> Table:
    def scores(run: Run) -> dict[tuple[int, int, int], float]:
        """By task, stretch and the task trained in it."""
        rows = enumerate(zip(run.metrics["task_order"], run.metrics["final_accuracy"], strict=False), 1)
        cells = ((task, stretch, trained, s) for stretch, (trained, row) in rows for task, s in enumerate(row, 1))
        return {(task, stretch, trained): score for task, stretch, trained, score in cells if score is not None}

    def cell(key: tuple[int, int, int], group: Group) -> str:
        return mean_and_deviation([run[key] for run in by_group[id(group)] if key in run], _digits(study))

    by_group = {id(group): [scores(run) for run in group.finished] for group in study.shown}
    keys = sorted({key for runs in by_group.values() for run in runs for key in run})
    if len(keys) > _MOST_FINAL_COLUMNS:
        last = max(stretch for _, stretch, _ in keys)
        keys = [key for key in keys if key[1] == last][:_MOST_FINAL_COLUMNS]
    columns: dict[str, Column] = {f"task {key[0]} after {stretch_name(*key[1:])}": partial(cell, key) for key in keys}
    return _table(study, "final_accuracy", f"Final {study.measure.name}", "As the thesis's Table 5.", columns)


def _per_gap(study: Study, field: str, title: str, thesis_table: str, digits: int) -> Table:
    def cell(key: GapKey, group: Group) -> str:
        values = [gap[field] for gap in gaps_of(group.finished, key)]
        return _bound(group) * (field == "height" and bool(values)) + mean_and_deviation(values, digits)

    columns: dict[str, Column] = {gap_name(key): partial(cell, key) for key in study.gap_keys()}
    return _table(study, field, title, f"As the thesis's {thesis_table}.", columns)


def _recovery(study: Study, key: GapKey) -> Table:
    def cell(percent: int, group: Group) -> str:
        return recovery_text([gap["recovery"][str(percent)] for gap in gaps_of(group.finished, key)])

    note = (
        "As the thesis's Tables 7 and 8: the mean over the runs that recovered, with their count if some did not, "
        "and a dash if under 85% did."
    )
    columns: dict[str, Column] = {f"to {percent}%": partial(cell, percent) for percent in RECOVERY_PERCENTS}
    return _table(
        study,
        f"recovery_{key[0]}_{key[1]}" + f"_{key[2]}" * (key[1] != key[2]),
        f"Steps to recover, {gap_name(key)}",
        note,
        columns,
    )


def _best_settings(study: Study) -> Table:
    rows = []
    for source, groups in study.sources.items():
        best = ranked(groups, study.rank_by)[0]
        if best.finished:
            counts = [str(len(best.finished)), left_out(best.runs)]
            rows += [[source, key, describe_value(value, key), *counts] for key, value in best.values.items()]
    note = f"As the thesis's Tables 11 and 12, by {study.rank_by}."
    return Table(["sweep", "key", "value", "runs", "left out"], rows, "best_settings", "Best settings", note)
