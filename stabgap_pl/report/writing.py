"""Writing a report's folder."""

import base64
import re
import textwrap
from collections.abc import Iterable
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

import matplotlib as mpl
from jinja2 import Template

from stabgap_pl.errors import InputError
from stabgap_pl.report import study_tables
from stabgap_pl.report.cells import BOUND_NOTE, ESTIMATE_NOTE
from stabgap_pl.report.differences import Findings, compare, differences_table, verdicts
from stabgap_pl.report.figures import Picture, overview_pictures, setting_pictures
from stabgap_pl.report.grids import final_score_grid, gap_grids
from stabgap_pl.report.groups import left_out
from stabgap_pl.report.plots.style import STYLE
from stabgap_pl.report.study import Study
from stabgap_pl.report.switch_figures import switch_pictures
from stabgap_pl.report.table import FORMATS, TERMINAL_WIDTH, Table
from stabgap_pl.report.trade_off import trade_off_pictures
from stabgap_pl.report.trends import trend_pictures
from stabgap_pl.storage.escaping import printable
from stabgap_pl.storage.files import replacing

PAGE_FILE = "report.html"
_OWN_PAGE_MARK = b'<meta name="generator" content="stabgap report">'
_WRITTEN_FILES = ".written"
_PAGE_PIXELS_PER_INCH = 110
_MOST_CELLS_ON_THE_PAGE = 5000


def write_report(study: Study, folder: Path, title: str) -> str:
    """Returns the answer that the page opens with, for the terminal."""
    page = folder / PAGE_FILE
    if page.exists() and _OWN_PAGE_MARK not in page.read_bytes():
        raise InputError(f"{page} exists and is not stabgap's. Choose another --out.")
    with mpl.rc_context(STYLE):
        main_pictures = [*switch_pictures(study)]  # before anything is written, since they check --task and --switch
        findings, written = compare(study), list[str]()
        for part in ("figures", "tables"):
            (folder / part).mkdir(parents=True, exist_ok=True)

        def tables(*made: Table) -> list[Table]:
            return [_save_table(table, folder, written) for table in made if table.rows]

        def pictures(*made: Iterable[Picture]) -> list[dict[str, Any]]:
            return [_save(picture, folder, written) for picture in chain(*made)]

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
    template = Template((files("stabgap_pl.report") / "page.html").read_text("utf-8"), autoescape=True)
    opening = {"overview": overview, "verdicts": _verdicts(study, findings), "notes": _notes(study)}
    with replacing(page) as partial:
        parts = {"title": title, "sections": sections, "details": details, "most_cells": _MOST_CELLS_ON_THE_PAGE}
        partial.write_text(template.render(opening | parts), "utf-8")
    _remove_outdated(folder, written)
    return _as_text(overview, _verdicts(study, findings), _notes(study))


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


def _save_table(table: Table, folder: Path, written: list[str]) -> Table:
    for suffix, render in FORMATS.items():
        written.append(f"tables/{table.name}.{suffix}")
        with replacing(folder / written[-1]) as partial:
            partial.write_text(render(table), encoding="utf-8")
    return table


def _save(picture: Picture, folder: Path, written: list[str]) -> dict[str, Any]:
    png, pdf = f"figures/{picture.name}.png", f"figures/{picture.name}.pdf"
    picture.figure.savefig(
        folder / png, dpi=200 if picture.figure.get_figwidth() < 7 else 150, pil_kwargs={"compress_level": 3}
    )
    picture.figure.set_layout_engine("none")  # it is laid out now, and a second pass would double the time
    picture.figure.savefig(folder / pdf)
    written += [png, pdf]
    return {
        "title": picture.title,
        "note": picture.caption,
        "width": round(_PAGE_PIXELS_PER_INCH * picture.figure.get_figwidth()),
        "png": base64.b64encode((folder / png).read_bytes()).decode(),
    }


def _remove_outdated(folder: Path, written: list[str]) -> None:
    """Files of the last report that this one lacks would pass for current. Other files are left alone."""
    listing = folder / _WRITTEN_FILES
    for name in set(listing.read_text().split() if listing.exists() else ()) - set(written):
        if re.fullmatch(r"(figures|tables)/\w+\.\w+", name):
            (folder / name).unlink(missing_ok=True)
    listing.write_text("\n".join(written))
