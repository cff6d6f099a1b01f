"""A sweep's folder: `sweep.json` lists the runs it asks for, and `runs/` holds those that ended."""

import csv
import json
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.storage import formats
from stabgap_pl.storage.escaping import spreadsheet_text
from stabgap_pl.storage.files import current, replacing
from stabgap_pl.storage.schemas import Manifest

MANIFEST_FILE = "sweep.json"
RESULTS_FILE = "results.csv"
LOCK_FILE = ".lock"
TUNING_FOLDER = ".tuning"  # a report skips it, since trials are scored on other images
ROW_KEY = "row name"  # among a setting's values, its name in a comparison
_OWN_COLUMNS = ("seed", "stage", *RUN_METRICS, "max_spacing", "forward_share", "engine", "run")


def column_of_key(key: str) -> str:
    """A script's key may have the name of one of our columns."""
    return f"setting.{key}" if key in _OWN_COLUMNS else key


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def run_folder(self, name: str) -> Path:
        return self.path / "runs" / name

    def run_names(self) -> set[str]:
        return {path.name for path in self.path.glob("runs/*")}

    def error_file(self, name: str) -> Path:
        return self.path / "failed" / f"{name}.txt"

    def read_manifest(self) -> Manifest | None:
        path = current(self.path / MANIFEST_FILE)
        if not path.is_file():
            return None
        try:
            stored = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged. Delete it and run the sweep again; its runs are kept.") from error
        return formats.SWEEP.read(stored, path)

    def write_manifest(self, manifest: Manifest) -> None:
        with replacing(self.path / MANIFEST_FILE) as partial:
            partial.write_text(json.dumps(formats.SWEEP.stamped(manifest), default=str))

    def save_run(self, name: str, files: dict[str, bytes]) -> None:
        """The folder appears whole or not at all, and its presence is what marks a run as done."""
        staging = self.path / ".partial"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        for file, content in files.items():
            path = staging.joinpath(*(part for part in PurePosixPath(file).parts if part == Path(part).name != ".."))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        self.run_folder(name).parent.mkdir(exist_ok=True)
        if self.run_folder(name).exists():  # it is damaged, but its files are not ours to delete
            self.run_folder(name).rename(self.run_folder(f"damaged_{uuid.uuid4().hex[:8]}_{name}"))
        staging.rename(self.run_folder(name))
        self.error_file(name).unlink(missing_ok=True)

    def save_error(self, name: str, error: str) -> None:
        self.error_file(name).parent.mkdir(exist_ok=True)
        self.error_file(name).write_text(error, encoding="utf-8")


class ResultsWriter:
    """`results.csv`, written whole from the runs on disk and then extended as others finish."""

    def __init__(self, folder: SweepFolder, keys: list[str], rows: Iterable[dict[str, Any]]) -> None:
        self._path = folder.path / RESULTS_FILE
        self._columns = [*map(column_of_key, keys), *_OWN_COLUMNS]
        with replacing(self._path) as partial:
            self._write(partial, "w", [self._columns, *map(self._cells, rows)])

    def append(self, row: dict[str, Any]) -> None:
        with suppress(PermissionError):  # a spreadsheet holds it open; it is written whole again at the end
            self._write(current(self._path), "a", [self._cells(row)])

    def _cells(self, row: dict[str, Any]) -> list[Any]:
        cells = (row.get(column) for column in self._columns)
        return [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in cells]

    def _write(self, path: Path, mode: str, rows: list[list[Any]]) -> None:
        with path.open(mode, newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(map(spreadsheet_text, row) for row in rows)
