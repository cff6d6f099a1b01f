"""The tables of every gap: a row for each setting and task, and a column for each switch."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from stabgap_pl.metrics.gaps import RECOVERY_PERCENTS, flat_measures
from stabgap_pl.report.cells import Cell, digits_of
from stabgap_pl.report.groups import Group, Run
from stabgap_pl.report.study import Study
from stabgap_pl.report.table import Table

Place = tuple[int, int]  # a task, and a stretch of training
ByPlace = dict[Group, dict[Place, list[dict[str, Any]]]]

_RECOVERY_NOTE = "The mean of the runs that recovered, with their count if some did not, and a dash if under 85% did."
# Each measure's title, and its digits if it is no score.
_MEASURES: dict[str, tuple[str, int | None]] = {
    "height": ("Height of every gap", None),
    "lasting_drop": ("Lasting drop", None),
    "transient_drop": ("Transient drop", None),
    "sustained_height": ("Sustained height", None),
    "noise_floor": ("Noise floor", None),
    "time_to_min": ("Steps to the worst score", 0),
    **{f"recovery_{percent}": (f"Steps to recover to {percent}%", 0) for percent in RECOVERY_PERCENTS},
    "drop_slope": ("Drop slope, for each step", 3),
    "auc_loss": ("Lost share of the area under the curve (AUC-LOSS)", 4),
}


def gap_grids(study: Study) -> list[Table]:
    def gaps(run: Run) -> Iterator[tuple[Place, dict[str, Any]]]:
        how = {"is_estimate": bool(run.metrics["adaptive"])}
        return (((gap["task"], gap["stretch"]), flat_measures(gap) | how) for gap in run.metrics["gaps"])

    def cell(name: str, digits: int | None, found: list[dict[str, Any]]) -> Cell:
        is_bound = name in ("height", "transient_drop") and any(gap["max_spacing"] > 1 for gap in found)
        digits = digits_of(study.measure) if digits is None else digits
        mark = "≥ " if is_bound else "≈ " if found[0]["is_estimate"] else ""
        return Cell([gap[name] for gap in found], digits, name.startswith("recovery"), mark)

    by_place = _by_place(study, gaps)
    return [
        _grid(study, name, title, "during", by_place, partial(cell, name, digits))
        for name, (title, digits) in _MEASURES.items()
    ]


def final_score_grid(study: Study) -> Table:
    def scores(run: Run) -> Iterator[tuple[Place, dict[str, Any]]]:
        for stretch, row in enumerate(run.metrics["final_accuracy"], 1):
            yield from (((task, stretch), {"score": one}) for task, one in enumerate(row, 1) if one is not None)

    def cell(found: list[dict[str, Any]]) -> Cell:
        return Cell([one["score"] for one in found], digits_of(study.measure))

    title = f"Each task's {study.measure.name} at the end of each task"
    return _grid(study, "final_accuracy", title, "after", _by_place(study, scores), cell)


def stretch_name(runs: list[Run], stretch: int) -> str:
    """By its task, unless that differs among the runs or has been trained before."""
    orders = {tuple(run.metrics["task_order"][:stretch]) for run in runs if len(run.metrics["task_order"]) >= stretch}
    if len({order[-1] for order in orders}) != 1:
        return f"stretch {stretch}"
    *earlier, task = min(orders)
    return task_name(runs, task) + (f" (stretch {stretch})" if task in earlier else "")


def task_name(runs: list[Run], task: int) -> str:
    names = {name for run in runs for name in run.metrics["task_names"][task - 1 : task]}
    return names.pop() if len(names) == 1 and f"task_{task}" not in names else f"task {task}"


def _by_place(study: Study, entries: Callable[[Run], Iterator[tuple[Place, dict[str, Any]]]]) -> ByPlace:
    by_place: ByPlace = {group: defaultdict(list) for group in study.shown}
    for group, own in by_place.items():
        for place, entry in (pair for run in group.finished for pair in entries(run)):
            own[place].append(entry)
    return by_place


def _grid(
    study: Study, name: str, title: str, when: str, by_place: ByPlace, cell_of: Callable[[list[dict[str, Any]]], Cell]
) -> Table:
    runs = [run for group in study.shown for run in group.finished]
    stretches = sorted({stretch for own in by_place.values() for _, stretch in own})
    rows, records = [], []
    for group, own in by_place.items():
        texts: defaultdict[int, dict[int, str]] = defaultdict(dict)
        for (task, stretch), found in sorted(own.items()):
            cell, is_in_all = cell_of(found), len(found) == len(group.finished)
            texts[task][stretch] = cell.text + ("" if is_in_all else f" (n={len(found)})")
            spacing = {"max_spacing": max(gap["max_spacing"] for gap in found)} if "max_spacing" in found[0] else {}
            place = {"setting": study.names[group], "task": task, "stretch": stretch}
            records.append(place | cell.numbers(name) | spacing)
        rows += [
            [study.names[group], task_name(group.finished, task), *(row.get(stretch, "") for stretch in stretches)]
            for task, row in texts.items()
        ]
    headers = ["setting", "task", *(f"{when} {stretch_name(runs, stretch)}" for stretch in stretches)]
    return Table(headers, rows, name, title, _RECOVERY_NOTE if name.startswith("recovery") else "", 2, records)
