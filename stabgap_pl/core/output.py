"""Finding a run's folder and loggers, and bringing new ones up to date."""

import os
import warnings
from pathlib import Path
from typing import Any

from stabgap_pl.core.host import Host, ScalarLog
from stabgap_pl.core.run import Run
from stabgap_pl.core.sinks import FolderSink, LoggerSink, Sink
from stabgap_pl.errors import InputError
from stabgap_pl.storage.claims import Claim, claim_first_free, claim_numbered, local_path
from stabgap_pl.storage.files import CURVES_FILE, LOGS_FOLDER, METRICS_FILE
from stabgap_pl.storage.runs import read_metrics


class Output:
    """
    Attributes:
        sinks: Empty until `open`, and in a process that does not write.
        known_loggers: Those that have the curves so far.
        may_move: Whether a `dirpath` that is taken gets a subfolder, in place of an error.
    """

    def __init__(self, dirpath: str | os.PathLike[str] | None) -> None:
        self._dirpath = dirpath if dirpath is None or isinstance(dirpath, Claim) else _absolute(dirpath)
        self.directory: Path | None = None
        self.sinks: list[Sink] = []
        self.known_loggers: list[str] = []
        self.may_move = self.is_open = False
        self._folder: FolderSink | None = None
        self._board: _Board | None = None

    @property
    def was_taken_over(self) -> bool:
        """Whether something else has written to the open run's curves, such as another run from the same checkpoint."""
        return self.is_open and self._folder is not None and not self._folder.is_up_to_date

    def open(self, run: Run, host: Host, whole_curves: bool) -> None:
        """A logger that is new to the run gets the `whole_curves`, or else only the row that it starts from."""
        if not host.is_writer:
            self.is_open = True
            return
        if self.was_taken_over and self.directory is not None and not isinstance(self._dirpath, Claim):
            self.close()
            self.directory = _move_into(self.directory)
            self._folder = FolderSink(run, self.directory)
        elif self._folder is None or self.directory is None or not self._folder.is_up_to_date:
            self.directory = self._find_folder(run, host.default_folder())
            self._folder = FolderSink(run, self.directory)
        loggers = host.loggers(self.directory)
        if loggers is None:
            self._board = self._board or _Board(self.directory, run.record.step)
            loggers, whole_curves = [ScalarLog(str(self.directory), self._board.write, has_charts=True)], True
        record = run.record
        is_waiting = record.task_is_open and bool(record.estimated_tasks())
        if new := [logger for logger in loggers if logger.identity not in self.known_loggers]:
            sink = LoggerSink(run, new, rows_logged=0 if whole_curves else len(record) - 1)
            (sink.row_added if is_waiting else sink.flush)()
            sink.stretches_ended(range(1, len(record.task_ends) + 1) if whole_curves else range(0))
        self.known_loggers = [logger.identity for logger in loggers]
        self.sinks = [self._folder, *([LoggerSink(run, loggers, len(record) - is_waiting)] if loggers else [])]
        self.is_open = True

    def flush(self) -> None:
        for sink in self.sinks:
            sink.flush()

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
        self.sinks, self._board, self.is_open = [], None, False

    def restore(self, directory: str | None, loggers: list[str]) -> None:
        """Take up where a saved run wrote."""
        self.close()
        self.directory, self.known_loggers, self._folder = Path(directory) if directory else None, list(loggers), None

    def _find_folder(self, run: Run, default: str | None) -> Path:
        wanted, earlier = self._dirpath, self.directory
        if isinstance(wanted, Claim):
            return wanted.path
        # With a dirpath, `earlier` matters only if it is a subfolder that this run was moved to.
        if (
            earlier is not None
            and wanted in (None, earlier.parent)
            and _continues_in(earlier, run, is_named=wanted is not None)
        ):
            return earlier
        folder = wanted or (_absolute(default) if default else None)
        if folder is None:
            return claim_numbered(Path(LOGS_FOLDER).absolute(), "version", first=0).path
        if _continues_in(folder, run, is_named=wanted is not None) or claim_first_free([folder]):
            return folder
        if wanted is not None and earlier is None and not self.may_move:
            raise InputError(
                f"{folder} holds another run's {CURVES_FILE} or {METRICS_FILE}. Choose another dirpath, carry that "
                "run on from its checkpoint, or delete the folder if you no longer need it."
            )
        return _move_into(folder)


def _move_into(folder: Path) -> Path:
    subfolder = claim_numbered(folder, "run", first=2).path
    warnings.warn(f"{folder} holds another run's files, so this run's go to {subfolder}.", stacklevel=1)
    return subfolder


class _Board:
    """TensorBoard's files, in the run's folder."""

    def __init__(self, directory: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # late, as it is slow to import

        # A run that resumes takes back the steps after its checkpoint.
        self._writer = SummaryWriter(str(directory), purge_step=step + 1 if step else None, flush_secs=2)

    def write(self, values: dict[str, Any], step: int) -> None:
        for tag, value in values.items():
            (self._writer.add_scalars if isinstance(value, dict) else self._writer.add_scalar)(tag, value, step)

    def close(self) -> None:
        self._writer.close()


def _absolute(folder: str | os.PathLike[str]) -> Path:
    return local_path(os.fspath(folder), "dirpath")


def _continues_in(folder: Path, run: Run, is_named: bool) -> bool:
    """Whether the folder holds this run, and nothing that going on from here would erase but a crashed attempt.

    Several runs may branch from one checkpoint. So unless the user names the folder, a later task there is another's.
    """
    try:
        found = read_metrics(folder)
    except InputError:
        return False
    if found is None or found["run_id"] != run.run_id or found["status"] == "diverged":
        return False
    begun, ends = len(found["task_order"]), found["task_ends"]
    has_later_task = begun > len(run.record.task_order)
    if begun == len(ends):  # its training came to a regular end
        return not has_later_task and ends[-1] <= run.record.step
    return found.get("setting") in (None, run.setting) and (is_named or not has_later_task)
