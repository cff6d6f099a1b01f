"""Writing a report's folder."""

import textwrap
from pathlib import Path

import matplotlib as mpl

from stabgap_pl.report import study_tables
from stabgap_pl.report.cells import BOUND_NOTE, ESTIMATE_NOTE
from stabgap_pl.report.differences import Findings, compare, differences_table, verdicts
from stabgap_pl.report.figures import overview_pictures, setting_pictures
from stabgap_pl.report.grids import final_score_grid, gap_grids
from stabgap_pl.report.groups import left_out
from stabgap_pl.report.page import Page
from stabgap_pl.report.plots.style import STYLE
from stabgap_pl.report.study import Study
from stabgap_pl.report.switch_figures import switch_pictures
from stabgap_pl.report.table import TERMINAL_WIDTH, Table
from stabgap_pl.report.trade_off import trade_off_pictures
from stabgap_pl.report.trends import trend_pictures
from stabgap_pl.storage.escaping import printable


def write_report(study: Study, folder: Path, title: str) -> str:
    """Returns the answer that the page opens with, for the terminal."""
    page = Page(folder, "report", listing=".written")
    tables, pictures = page.tables, page.pictures
    with mpl.rc_context(STYLE):
        main_pictures = [*switch_pictures(study)]  # before anything is written, since they check --task and --switch
        findings = compare(study)
        overview, (height, *other_grids) = study_tables.overview(study), gap_grids(study)
        tables(overview, study_tables.all_settings(study))
        sections = [
            *pictures(main_pictures[:1]),
            *tables(study_tables.comparison(study), differences_table(study, findings)),
            *pictures(trade_off_pictures(study), main_pictures[1:]),
            *tables(study_tables.heights(study), height, study_tables.stability(study)),
            *pictures(overview_pictures(study), trend_pictures(study)),
            *tables(study_tables.best_settings(study), study_tables.runs_left_out(study)),
        ]
        details = {
            "More on every task and switch": tables(final_score_grid(study), *other_grids),
            "Each setting's curves": pictures(setting_pictures(study)),
        }
    found, notes = _verdicts(study, findings), _notes(study)
    page.write(title=title, overview=overview, verdicts=found, notes=notes, sections=sections, details=details)
    return _as_text(overview, found, notes)


def _verdicts(study: Study, findings: Findings) -> list[str]:
    if study.baseline is None or not findings:
        return []
    how = "" if study.choices.baseline else " (the first setting; --baseline names another)"
    return [f"Against {study.names[study.baseline]}{how}:", *verdicts(study, findings)]


def _notes(study: Study) -> list[str]:
    window = "the whole task" if study.window is None else f"the first {study.window} steps after a switch"
    weight = study.choices.smoothing
    smoothed = "" if weight is None else f", on curves smoothed with weight {weight}"
    settings, runs = len(study.groups), len(study.runs)
    lines = [
        f"{settings:,} setting{'s' * (settings != 1)} and {runs:,} run{'s' * (runs != 1)}. "
        f"Left out of every mean: {left_out(study.runs)}.",
        f"Heights are sought over {window}{smoothed}. Metrics are computed for each run, and given as mean ± sample "
        "standard deviation.",
    ]
    if any(means.strides[1] > 1 for means in study.means.values()):
        lines.append(BOUND_NOTE)
    if any(group.is_estimate for group in study.groups):
        lines.append(ESTIMATE_NOTE)
    if any(run.status != "finished" for run in study.runs):
        lines.append("tables/left_out.csv says why each run is left out.")
    if others := sorted({run.measure.name for run in study.runs if run.status == "of another metric"}):
        lines.append(f"This report is of {study.measure.name}. Other runs measure {', '.join(others)}; see --metric.")
    if len(study.drawn) < sum(bool(group.finished) for group in study.groups) or len(study.shown) < len(study.groups):
        lines.append(
            f"By {study.rank_by}, the best {len(study.shown)} settings are tabulated and {len(study.drawn)} are drawn. "
            "tables/all_settings.csv has all."
        )
    return lines + study.notes


def _as_text(overview: Table, verdict_lines: list[str], notes: list[str]) -> str:
    lines = (
        textwrap.fill(printable(line), TERMINAL_WIDTH, subsequent_indent="  ") for line in [*verdict_lines, *notes[1:]]
    )
    return "\n".join([notes[0], "", *([overview.as_text(), ""] if overview.rows else []), *lines])
