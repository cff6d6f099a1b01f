"""The reading of a user's own probe, of which only the columns are known."""

from stabgap_pl.report.explaining.drawing import draw_runs, finish, panels
from stabgap_pl.report.explaining.subject import Subject
from stabgap_pl.report.explaining.wording import spread_of_any_size
from stabgap_pl.report.figures import Picture
from stabgap_pl.report.plots.style import PALETTE, shortened
from stabgap_pl.storage.probes import PROBE_COLUMNS

_MOST_COLUMNS = 4


def summary(subject: Subject, probe: str) -> dict[str, list[float]]:
    return {}


def picture(subject: Subject, probe: str) -> Picture | None:
    has_tasks = all("task" in run.tables.get(probe, ()) for run in subject.runs) and bool(subject.rows(probe))
    tables = [rows.select_dtypes("number") for rows in subject.rows(probe, of_task=has_tasks)]
    shared = (
        name for name in (tables[0] if tables else ()) if all(name in one and one[name].count() for one in tables)
    )
    if not (columns := [str(name) for name in shared if name not in (*PROBE_COLUMNS, "task")]):
        return None
    figure, axes = panels(*(shortened(name, 30) for name in columns[:_MOST_COLUMNS]))
    sentences = []
    for ax, name in zip(axes, columns, strict=False):
        curves = [rows[name].dropna().groupby(level=0).mean() for rows in tables]
        draw_runs(ax, curves, PALETTE[0], name)
        finish(ax, "")
        first, last = (spread_of_any_size(curve.iloc[at] for curve in curves) for at in (0, -1))
        low, high = spread_of_any_size(map(min, curves)), spread_of_any_size(map(max, curves))
        sentences.append(f"In this task, {name} goes from {first} to {last}, and lies between {low} and {high}.")
    caption = f"These are the rows for {subject.task_name}. " * has_tasks + "Rows of one step are averaged."
    caption += f" probes/{probe}.csv has further columns." * (len(columns) > _MOST_COLUMNS)
    return Picture(probe, f"The probe {probe}", caption, figure, " ".join(sentences))
