"""Writing `explain.html` and the files beside it."""

from dataclasses import replace
from pathlib import Path
from types import ModuleType

import matplotlib as mpl
import pandas as pd

from stabgap_pl.errors import InputError
from stabgap_pl.report.cells import Cell, digits_of
from stabgap_pl.report.explaining import classes, gradients, head, own, path, sharpness, wording
from stabgap_pl.report.explaining.subject import Subject, shared_gaps
from stabgap_pl.report.page import Page
from stabgap_pl.report.plots.style import STYLE, task_name
from stabgap_pl.report.table import Table
from stabgap_pl.storage.escaping import spreadsheet_text
from stabgap_pl.storage.files import CURVES_FILE, METRICS_FILE, replacing
from stabgap_pl.storage.probes import PROBES_FILE, PROBES_FOLDER

# Each has `summary`, the probe's figures for any gap, and `picture`, which is None where it has recorded nothing.
_READERS: dict[str | None, ModuleType] = {
    "classes": classes,
    "gradients": gradients,
    "head": head,
    "path": path,
    "sharpness": sharpness,
}
_MOST_GAPS = 60


def open_page(folder: Path) -> Page:
    if any((folder / name).exists() for name in (CURVES_FILE, METRICS_FILE, f"{PROBES_FOLDER}/{PROBES_FILE}")):
        raise InputError(f"{folder} is a run's own folder, whose probes would be overwritten. Choose another --out.")
    return Page(folder, "explain", listing=".explained")


def write_explanation(subject: Subject, page: Page, title: str, notes: list[str]) -> list[str]:
    """Returns the page's paragraphs, for the terminal."""
    readers = {name: _READERS.get(probe["kind"], own) for name, probe in subject.probes.items()}
    with mpl.rc_context(STYLE):
        pictures = {name: reader.picture(subject, name) for name, reader in readers.items()}
        sections = page.pictures(filter(None, pictures.values()))
    empty = [f"The probe {name} has nothing to draw for this gap." for name, found in pictures.items() if not found]
    notes = [_opening(subject), *notes, *_limits(subject), *empty]
    _write_tables(subject, page)
    page.write(title=title, notes=notes, sections=[*sections, *page.tables(_every_gap(subject, readers))], details={})
    return [*notes, *(f"{one.title} {one.reading}" for one in pictures.values() if one)]


def _opening(subject: Subject) -> str:
    gaps, count = subject.gaps, len(subject.runs)
    bound = "at least " if subject.skips_steps else ""
    height = wording.amount((gap["height"] for gap in gaps), subject.curves.measure)
    return (
        f"This page is about {subject.task_name} after switch {subject.switch}, where the height over "
        f"the whole task is {bound}{height} of {subject.curves.measure.name}. --task and --switch choose another gap "
        "than the highest."
        + f" Figures are the mean ± standard deviation of {count} runs, and so are the bands."
        * (count > 1)
    )


def _limits(subject: Subject) -> list[str]:
    metrics, measure, notes = subject.runs[0].run.metrics, subject.curves.measure, []
    changes = [measure.sign * (gap["boundary_change"] or 0) for gap in subject.gaps]
    if (status := subject.runs[0].run.status) != "finished":
        notes.append(f"The run is {status}, so its last task may be cut short.")
    if subject.is_within_noise:
        notes.append("This gap is no higher than the curve's own noise, so the readings draw no conclusion about it.")
    if subject.runs[0].is_averaged:
        notes.append(
            "That height is of the averaged weights. The probes see the weights being trained, and without record_raw "
            "they may miss those weights' lowest point."
        )
    elif metrics.get("averaging"):
        notes.append("All of this page is about the weights being trained, and not about their average.")
    if min(changes) < 0 and not metrics["sampling"]["resample"]:
        notes.append(
            f"A change to the model between the tasks cost {wording.amount((-one for one in changes), measure)}. The "
            "probes begin after it."
        )
    if metrics["sampling"]["resample"]:
        notes.append("The run drew new samples at every step and the probes do not, so their heights differ a little.")
    if len(subject.runs) > 1:
        notes.append(
            "A figure has the steps that all runs probed, and so may miss the lowest points that a reading gives."
        )
    return notes


def _every_gap(subject: Subject, readers: dict[str, ModuleType]) -> Table:
    each = [replace(subject, gap=key) for key in shared_gaps([run.gaps for run in subject.runs])]
    highest = sorted(each, key=lambda one: -sum(gap["height"] for gap in one.gaps))[:_MOST_GAPS]
    rows, records, headers = [], [], []
    for one in sorted(highest, key=lambda one: one.gap[::-1]):
        found = {"height": [gap["height"] for gap in one.gaps]}
        for name, reader in readers.items():
            suffix = "" if name in _READERS else f" ({name})"
            found |= {header + suffix: values for header, values in reader.summary(one, name).items()}
        cells = {header: Cell([*map(float, values)], digits_of(one.curves.measure)) for header, values in found.items()}
        headers, switch = [*cells], one.switch
        rows.append([task_name(one.curves, one.gap.task), str(switch), *(cell.text for cell in cells.values())])
        numbers = (cell.numbers(header.lower().replace(" ", "_")) for header, cell in cells.items())
        records.append({"task": one.gap.task, "switch": switch} | {k: v for own in numbers for k, v in own.items()})
    title = "Every gap" if len(each) == len(highest) else f"The {_MOST_GAPS} highest gaps"
    note = (
        "The first height is that of the run's curves. Gradients and sharpness belong to the switch, not to one task."
    )
    return Table(["task", "switch", "height", *headers[1:]], rows, "probed_gaps", title, note, records=records)


def _write_tables(subject: Subject, page: Page) -> None:
    """All runs' rows together."""
    for name in dict.fromkeys(name for run in subject.runs for name in run.tables):
        parts = {(number, run.run.seed): run.tables.get(name) for number, run in enumerate(subject.runs, 1)}
        rows = pd.concat(
            [part.assign(run_number=n, run_seed=seed) for (n, seed), part in parts.items() if part is not None]
        )
        with replacing(page.file(f"{PROBES_FOLDER}/{name}.csv")) as partial:
            rows.rename(columns=spreadsheet_text).to_csv(partial, index=False, lineterminator="\n")
