"""Finding a folder for a run's files without overwriting another run's."""

from itertools import count
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_warn

from stabgap_pl.callbacks.record import Record
from stabgap_pl.errors import InputError
from stabgap_pl.run_files import CURVES_FILE, METRICS_FILE, read_metrics


def claim_folder(wanted: str, record: Record, *, or_subfolder: bool) -> Path:
    """`wanted` if it is free or holds this run's files; else a numbered subfolder, or an error."""
    if "://" in wanted:
        raise InputError(f"Curves are written row by row, which {wanted} cannot take. Pass a local dirpath.")
    folder = Path(wanted).expanduser().absolute()
    if continues_in(folder, record) or _take(folder):
        return folder
    if not or_subfolder:
        raise InputError(
            f"{folder} holds another run's {CURVES_FILE} or {METRICS_FILE}. Choose another dirpath, or carry that run "
            "on with fit(ckpt_path=...) or continue_from(...)."
        )
    subfolder = next(path for path in (folder / f"run_{number}" for number in count(2)) if _take(path))
    rank_zero_warn(f"{folder} holds another run's files, so this run's go to {subfolder}.")
    return subfolder


def continues_in(folder: Path, record: Record) -> bool:
    """Whether the folder holds this run, and not a final result that going on from `record` would erase."""
    try:
        found = read_metrics(folder)
    except InputError:
        return False
    if found is None or found["run_id"] != record.run_id:
        return False
    if found["status"] == "finished":
        return bool(found["task_ends"][-1] <= record.step)
    return bool(found["status"] == "running")


def _take(folder: Path) -> bool:
    """Creating the file is the claim, so of two runs that start together only one wins."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the folder {folder}: {error.strerror}.") from error
    try:
        if (folder / METRICS_FILE).exists():
            return False
        (folder / CURVES_FILE).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    return True
