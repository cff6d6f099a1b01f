"""Writing the `probes` folder of a run, and finding what it holds."""

import csv
from collections.abc import Mapping
from pathlib import Path

from stabgap_pl.storage import formats
from stabgap_pl.storage.escaping import spreadsheet_text
from stabgap_pl.storage.files import current, read_json, replacing, write_json
from stabgap_pl.storage.schemas import ProbeDescription, ProbesFile

PROBES_FOLDER, PROBES_FILE = "probes", "probes.json"
PROBE_COLUMNS = ("step", "stretch", "train_task")

Cell = int | float | str | None
Row = dict[str, Cell]
Tables = dict[str, list[Row]]  # by NAME, or NAME.TABLE


class ProbesWriter:
    """Keeps a CSV file up to date for each table. Rows that are there already are not written again."""

    def __init__(self, directory: Path, probes: dict[str, ProbeDescription]) -> None:
        self._folder, self._probes = directory / PROBES_FOLDER, probes
        self._written: dict[str, tuple[list[str], int, Row]] = {}  # the columns, the number of rows and the last

    def write(self, tables: Tables) -> None:
        if not self._probes:
            return
        self._folder.mkdir(exist_ok=True)
        tables = {name: rows for name, rows in tables.items() if rows}
        for name, rows in tables.items():
            self._write_table(name, rows)
        listing: ProbesFile = {"probes": self._probes, "rows": {name: len(rows) for name, rows in tables.items()}}
        earlier = read_probes(self._folder.parent)
        write_json(self._folder / PROBES_FILE, formats.PROBES.stamped(listing))
        for name in earlier["rows"].keys() - tables.keys() if earlier else ():  # the run has gone back
            table_path(self._folder.parent, name).unlink(missing_ok=True)
            self._written.pop(name, None)

    def _write_table(self, name: str, rows: list[Row]) -> None:
        path, (columns, count, last) = self._folder / f"{name}.csv", self._written.get(name, ([], 0, {}))
        new = rows[count:]
        only_grew = 0 < count <= len(rows) and rows[count - 1] is last and all(row.keys() <= {*columns} for row in new)
        if not (only_grew and _appended(path, columns, new)):
            columns = [*dict.fromkeys(column for row in rows for column in row)]
            with replacing(path) as partial:
                _add(partial, columns, [dict(zip(columns, columns, strict=True)), *rows], "w")
        self._written[name] = columns, len(rows), rows[-1]


def _appended(path: Path, columns: list[str], rows: list[Row]) -> bool:
    try:
        _add(current(path).resolve(strict=True), columns, rows, "a")
    except FileNotFoundError, PermissionError:  # it was deleted, or a spreadsheet holds it open
        return False
    return True


def _add(path: Path, columns: list[str], rows: list[Row], mode: str) -> None:
    with path.open(mode, encoding="utf-8", newline="") as file:
        cells = ([spreadsheet_text(row.get(column)) for column in columns] for row in rows)
        csv.writer(file, lineterminator="\n").writerows(cells)


def read_probes(directory: Path) -> ProbesFile | None:
    """None if the run has no probes."""
    if (stored := read_json(path := directory / PROBES_FOLDER / PROBES_FILE)) is None:
        return None
    return formats.PROBES.read(stored if isinstance(stored, Mapping) else {}, path)


def table_path(directory: Path, name: str) -> Path:
    return current(directory / PROBES_FOLDER / f"{name}.csv")
