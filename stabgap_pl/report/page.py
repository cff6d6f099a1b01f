"""A page of HTML that stands alone, with the files of its figures and tables beside it."""

import base64
import re
from collections.abc import Iterable
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

from jinja2 import Template

from stabgap_pl.errors import InputError
from stabgap_pl.report.figures import Picture
from stabgap_pl.report.table import FORMATS, Table
from stabgap_pl.storage.files import replacing

_PIXELS_PER_INCH = 110
_MOST_CELLS = 5000


class Page:
    """`stabgap COMMAND` writes it as COMMAND.html. `listing` is a file in which it notes what else it has written."""

    def __init__(self, folder: Path, command: str, listing: str) -> None:
        self.path, self._folder, self._command = folder / f"{command}.html", folder, command
        self._listing, self._written = folder / listing, list[str]()
        own_mark = f'<meta name="generator" content="stabgap {command}">'.encode()
        if self.path.exists() and own_mark not in self.path.read_bytes():
            raise InputError(f"{self.path} exists and is not stabgap's. Choose another --out.")

    def file(self, name: str) -> Path:
        """Where to write one of its files, whose name is SUBFOLDER/FILE."""
        self._written.append(name)
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def tables(self, *made: Table) -> list[Table]:
        """Saves those that have rows, and gives them as sections."""
        tables = [table for table in made if table.rows]
        for table in tables:
            for suffix, render in FORMATS.items():
                with replacing(self.file(f"tables/{table.name}.{suffix}")) as partial:
                    partial.write_text(render(table), encoding="utf-8")
        return tables

    def pictures(self, *made: Iterable[Picture]) -> list[dict[str, Any]]:
        """Saves them, and gives them as sections."""
        return [self._save(picture) for picture in chain(*made)]

    def write(self, **parts: Any) -> None:
        """`parts` are the variables of `page.html`."""
        template = Template((files("stabgap_pl.report") / "page.html").read_text("utf-8"), autoescape=True)
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as partial:
            partial.write_text(template.render(parts, command=self._command, most_cells=_MOST_CELLS), "utf-8")
        self._remove_outdated()

    def _save(self, picture: Picture) -> dict[str, Any]:
        png, figure = self.file(f"figures/{picture.name}.png"), picture.figure
        figure.savefig(png, dpi=200 if figure.get_figwidth() < 7 else 150, pil_kwargs={"compress_level": 3})
        figure.set_layout_engine("none")  # it is laid out now, and a second pass would double the time
        figure.savefig(self.file(f"figures/{picture.name}.pdf"))
        return {
            "title": picture.title,
            "reading": picture.reading,
            "note": picture.caption,
            "width": round(_PIXELS_PER_INCH * figure.get_figwidth()),
            "png": base64.b64encode(png.read_bytes()).decode(),
        }

    def _remove_outdated(self) -> None:
        """Files of the last page that this one lacks would pass for current. Other files are left alone."""
        for name in set(self._listing.read_text().split() if self._listing.exists() else ()) - set(self._written):
            if re.fullmatch(r"(figures|tables|probes)/\w+(\.\w+)+", name):
                (self._folder / name).unlink(missing_ok=True)
        self._listing.write_text("\n".join(self._written))
