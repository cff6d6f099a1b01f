"""Writing a report's folder."""

import base64
import re
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

import matplotlib as mpl
from jinja2 import Template

from stabgap_pl.errors import InputError
from stabgap_pl.report.figures import Picture, overview_pictures, setting_pictures
from stabgap_pl.report.groups import left_out
from stabgap_pl.report.plots.style import STYLE
from stabgap_pl.report.study import Study
from stabgap_pl.report.study_tables import all_settings, make_tables
from stabgap_pl.report.table import FORMATS
from stabgap_pl.report.trade_off import trade_off_pictures
from stabgap_pl.report.trends import trend_pictures
from stabgap_pl.storage.files import replacing

PAGE_FILE = "report.html"
_OWN_PAGE_MARK = b'<meta name="generator" content="stabgap report">'
_WRITTEN_FILES = ".written"
_PAGE_PIXELS_PER_INCH = 110


def write_report(study: Study, folder: Path) -> Path:
    page = folder / PAGE_FILE
    if page.exists() and _OWN_PAGE_MARK not in page.read_bytes():
        raise InputError(f"{page} exists and is not stabgap's. Choose another --out.")
    for part in ("figures", "tables"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    tables, written = make_tables(study), []
    for table in [*tables, all_settings(study)]:
        for suffix, render in FORMATS.items():
            written.append(f"tables/{table.name}.{suffix}")
            (folder / written[-1]).write_text(render(table), encoding="utf-8")
    with mpl.rc_context(STYLE):
        pictures = chain(overview_pictures(study), trade_off_pictures(study), trend_pictures(study))
        summaries = [_save(one, folder, written) for one in pictures]
        details = [_save(one, folder, written) for one in setting_pictures(study)]
    template = Template((files("stabgap_pl.report") / "page.html").read_text("utf-8"), autoescape=True)
    sections = [*tables[:1], *summaries, *tables[1:], *details]
    with replacing(page) as partial:
        partial.write_text(
            template.render(sources=", ".join(study.sources), notes=notes(study), sections=sections), "utf-8"
        )
    _remove_outdated(folder, written)
    return page


def notes(study: Study) -> list[str]:
    window = "the whole task" if study.window is None else f"the first {study.window} steps after a switch"
    smoothed = "" if study.smoothing is None else f", on curves smoothed with weight {study.smoothing}"
    lines = [
        f"{len(study.groups):,} settings and {len(study.runs):,} runs. Left out of every mean: {left_out(study.runs)}.",
        f"Metrics are computed for each run over {window}{smoothed}, and given as mean ± sample standard deviation.",
    ]
    if len(study.drawn) < len(study.groups):
        lines.append(
            f"By {study.rank_by}, the best {len(study.shown)} settings are tabulated and {len(study.drawn)} are drawn. "
            "tables/all_settings.csv has all."
        )
    return lines + study.notes


def _save(picture: Picture, folder: Path, written: list[str]) -> dict[str, Any]:
    png, pdf = f"figures/{picture.name}.png", f"figures/{picture.name}.pdf"
    picture.figure.savefig(folder / png, dpi=150, pil_kwargs={"compress_level": 3})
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
