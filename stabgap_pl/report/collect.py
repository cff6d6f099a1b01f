"""Finding every run and sweep in some folders."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stabgap_pl.errors import InputError
from stabgap_pl.report.grouping import GroupBy, group_runs
from stabgap_pl.report.groups import Group, Run, sweep_group
from stabgap_pl.report.labels import folder_names, label_apart
from stabgap_pl.storage.files import CURVES_FILE, METRICS_FILE
from stabgap_pl.storage.importers.names import counting_order
from stabgap_pl.storage.sweeps import MANIFEST_FILE, SweepFolder


@dataclass
class Collection:
    """
    Attributes:
        strays: The runs that are in no group, each with the reason.
        rank_by: The metric of the first sweep, if there is one.
        notes: What a reader should know of how the runs were grouped and measured.
    """

    groups: list[Group]
    strays: list[Run]
    rank_by: str | None
    notes: list[str] = field(default_factory=list)

    @property
    def runs(self) -> list[Run]:
        return [*(run for group in self.groups for run in group.runs), *self.strays]


def collect(paths: Sequence[Path], group_by: GroupBy = "setting") -> Collection:
    sweeps, others = _find(paths)
    names = [folder.name for folder in sweeps]
    found = Collection([], [], None)
    for folder, source in zip(sweeps, names if len({*names}) == len(names) else folder_names(sweeps), strict=True):
        if manifest := SweepFolder(folder).read_manifest():
            found.groups += [sweep_group(SweepFolder(folder), entry, source) for entry in manifest["settings"]]
            found.rank_by = found.rank_by or manifest["rank_by"]
    asked_for, sweep_runs = {run.folder for run in found.runs}, {folder / "runs" for folder in sweeps}
    plain: list[Run] = []
    by_id = {run.metrics["run_id"]: run for run in found.runs if run.metrics.get("run_id")}
    for run in filter(None, (Run.read(folder) for folder in others if folder not in asked_for)):
        if run.folder.parent in sweep_runs:
            run.leave_out("outdated", "Its sweep last asked for other settings or seeds, or for other code or devices.")
        elif original := by_id.get(run.metrics.get("run_id")):
            run.leave_out("repeated", f"It is a copy of {original.folder}.")
        (plain if run.metrics and run.status not in ("outdated", "repeated") else found.strays).append(run)
    groups, repeated = group_runs(plain, group_by)
    found.groups += groups
    found.strays += repeated
    if not found.runs:
        raise _holds_nothing(paths[0])
    label_apart(found.groups)
    return found


def _find(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The folders of sweeps, and those that may hold a run. Each counts once, by whichever path it is reached."""
    sweeps: dict[Path, Path] = {}
    runs: dict[Path, Path] = {}
    for path in paths:
        folders = [*_walk(path.expanduser().resolve())]
        if not folders:
            raise _holds_nothing(path)
        for real, folder, files in folders:
            if MANIFEST_FILE in files:
                sweeps.setdefault(real, folder)
            if files - {MANIFEST_FILE}:
                runs.setdefault(real, folder)
    in_sweeps = {real: sweeps[real.parents[1]] / "runs" / real.name for real in runs if _is_in(real, sweeps)}
    return [*sweeps.values()], [*(runs | in_sweeps).values()]


def _is_in(run: Path, sweeps: dict[Path, Path]) -> bool:
    return run.parent.name == "runs" and run.parents[1] in sweeps


def _walk(top: Path) -> Iterator[tuple[Path, Path, set[str]]]:
    """Each folder with a file of ours: where it really is, where it was found, and those files."""
    visited = set()
    for folder, subfolders, files in os.walk(top, followlinks=True, onerror=_refuse_unless_missing):
        real = Path(folder).resolve()
        is_new = real not in visited
        visited.add(real)
        subfolders[:] = sorted((name for name in subfolders if is_new and not name.startswith(".")), key=counting_order)
        if is_new and (ours := {MANIFEST_FILE, METRICS_FILE, CURVES_FILE}.intersection(files)):
            yield real, Path(folder), ours


def _refuse_unless_missing(error: OSError) -> None:
    if isinstance(error, PermissionError) and Path(error.filename).name != "lost+found":
        raise InputError(f"Cannot look for runs in {error.filename}: {error.strerror}. Name the other folders.")


def _holds_nothing(path: Path) -> InputError:
    return InputError(f"{path} holds no run ({METRICS_FILE} and {CURVES_FILE}) and no sweep ({MANIFEST_FILE}).")
