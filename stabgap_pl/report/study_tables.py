"""The tables with a row for each setting, and the list of runs that are in no mean."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.report.cells import Cell, digits_of, metric_cell
from stabgap_pl.report.differences import headline_metrics
from stabgap_pl.report.groups import Group, left_out, ranked
from stabgap_pl.report.labels import describe_value, describe_values
from stabgap_pl.report.mean_curves import EARLY_STEPS
from stabgap_pl.report.study import Study
from stabgap_pl.report.table import Table
from stabgap_pl.storage.sweeps import ROW_KEY

Columns = dict[str, tuple[str, Callable[[Group], Cell]]]  # by CSV name: the caption, and each setting's cell

_PARTS_OF_A_HEIGHT = ("mean_lasting_drop", "mean_transient_drop", "mean_sustained_height")
_STABILITY = ("forgetting", "backward_transfer", "min_acc", "wc_acc", "wf10", "wf100", "wp10", "wp100")


def overview(study: Study) -> Table:
    note = (
        f"Best first by {study.rank_by}. Learning {study.measure.name} is each task's score at the end of its own "
        "training: a model that learns little has a small gap too."
    )
    columns = _metrics(study, dict.fromkeys([*headline_metrics(study), study.rank_by]))
    return _table(study, "overview", "Overview", note, columns, ranked(study.shown, study.rank_by))


def comparison(study: Study) -> Table:
    """Empty unless a sweep has named its rows."""
    rows = [group for group in study.groups if ROW_KEY in group.values]
    groups = ranked(dict.fromkeys([*rows, *study.shown]) if rows else [], study.rank_by)
    accuracy, height, _, *speed = headline_metrics(study)
    columns = _metrics(study, [accuracy, height]) | _noise_floor(study) | _metrics(study, speed)
    values = {group: describe_values({k: v for k, v in group.values.items() if k != ROW_KEY}) for group in groups}
    note = f"Best first by {study.rank_by}. A row with several settings has the one that did best in its trials."
    return _table(study, "comparison", "The rows of the comparison", note, columns, groups, values)


def heights(study: Study) -> Table:
    def height(index: int, group: Group) -> Cell:
        if (means := study.means.get(group)) is None:
            return Cell([])
        mark = "≥ " if means.strides[index] > 1 else "≈ " if group.is_estimate else ""
        return Cell(means.heights[index], digits_of(study.measure), bound=mark)

    columns: Columns = {
        f"mean_height_first_{EARLY_STEPS}": (f"height, first {EARLY_STEPS} steps", partial(height, 0)),
        "mean_height_whole_task": ("height, whole task", partial(height, 1)),
        **_metrics(study, _PARTS_OF_A_HEIGHT),
        **_noise_floor(study),
        "percent_within_noise": ("% within noise", partial(_mean_of_gaps, "within_noise", 100, 0)),
    }
    note = (
        "Means over each run's gaps. The lasting drop is still there when the new task ends, and the transient one "
        "came back. The sustained height holds for five evaluations. The noise floor is the largest fall just "
        "before the switch, and a height of up to 1.5 times that is within noise."
    )
    return _table(study, "heights", "What the heights are made of", note, columns, study.shown)


def stability(study: Study) -> Table:
    note = "min_acc, wc_acc and the windowed falls (wf) and rises (wp) are those of De Lange et al. (ICLR 2023)."
    columns = _metrics(study, [*_STABILITY, "anytime_accuracy"])
    return _table(study, "stability", "Forgetting and stability", note, columns, study.shown)


def all_settings(study: Study) -> Table:
    """Too long for the page, so it is only written to files."""
    columns = _metrics(study, dict.fromkeys([study.rank_by, *headline_metrics(study), *RUN_METRICS]))
    return _table(study, "all_settings", "Every setting, best first", "", columns, ranked(study.groups, study.rank_by))


def best_settings(study: Study) -> Table:
    records = []
    for source, groups in study.sources.items():
        best = ranked(groups, study.rank_by)[0]
        if best.finished and best.stage != "runs":
            own = {"runs": len(best.finished), "left out": left_out(best.runs)}
            records += [
                {"sweep": source, "key": k, "value": describe_value(v, k)} | own for k, v in best.values.items()
            ]
    return _of_records(records, "best_settings", "Each sweep's best setting", f"By {study.rank_by}.", text_columns=2)


def runs_left_out(study: Study) -> Table:
    names = {id(run): study.names[group] for group in study.groups for run in group.runs}
    records = [
        {"run": str(run.folder), "setting": names.get(id(run), ""), "status": run.status, "reason": run.reason}
        for run in study.runs
        if run.status != "finished"
    ]
    return _of_records(records, "left_out", "Runs left out", "These were found, but are in no mean.", text_columns=4)


def _of_records(records: list[dict[str, Any]], name: str, title: str, note: str, text_columns: int) -> Table:
    rows = [[*map(str, record.values())] for record in records]
    return Table([*records[0]] if records else [], rows, name, title, note, text_columns, records)


def _metrics(study: Study, names: Iterable[str]) -> Columns:
    return {
        name: (RUN_METRICS[name].title(study.measure), partial(metric_cell, name=name, measure=study.measure))
        for name in names
    }


def _noise_floor(study: Study) -> Columns:
    return {"mean_noise_floor": ("noise floor", partial(_mean_of_gaps, "noise_floor", 1, digits_of(study.measure)))}


def _mean_of_gaps(name: str, factor: int, digits: int, group: Group) -> Cell:
    means = (run.mean_of_gaps(name) for run in group.finished)
    return Cell([None if mean is None else factor * mean for mean in means], digits)


def _table(
    study: Study,
    name: str,
    title: str,
    note: str,
    columns: Columns,
    groups: list[Group],
    values: dict[Group, str] | None = None,
) -> Table:
    is_evaluated_alike = len({*study.evaluations.values()} - {""}) <= 1
    shows_evaluation = name in ("overview", "comparison") and not is_evaluated_alike
    rows, records = [], []
    for group in groups:
        cells = {key: cell(group) for key, (_, cell) in columns.items()}
        counts = {"runs": len(group.finished), "left out": left_out(group.runs)}
        counts |= {"evaluated on": study.evaluations.get(group, "")} if shows_evaluation else {}
        texts = {"setting": study.names[group]} | ({"values": values[group]} if values else {})
        rows.append([*texts.values(), *(cell.text for cell in cells.values()), *map(str, counts.values())])
        numbers = {column: number for key, cell in cells.items() for column, number in cell.numbers(key).items()}
        how = {"max_spacing": group.max_spacing, "forward_share": group.forward_share}
        records.append({**texts, **numbers, **how, **counts})
    first = ["setting", "values"] if values else ["setting"]
    headers = [*first, *(caption for caption, _ in columns.values()), "runs", "left out"]
    return Table(headers + ["evaluated on"] * shows_evaluation, rows, name, title, note, len(first), records)
