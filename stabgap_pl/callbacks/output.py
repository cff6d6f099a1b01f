"""Keeping a run's files and loggers in step with its record."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from stabgap_pl.callbacks.publishing import Publisher, logger_identity
from stabgap_pl.callbacks.record import Record
from stabgap_pl.callbacks.run_folder import claim_folder, continues_in
from stabgap_pl.run_files import CurvesWriter, write_metrics


class RecordObserver:
    """Mixed into a callback that derives metrics from an evaluation callback's record."""

    def observes(self, callback: object) -> bool:
        raise NotImplementedError

    def metrics_of(self, record: Record) -> dict[str, Any]:
        """The content of `metrics.json`."""
        raise NotImplementedError

    def log_task(self, loggers: Iterable[Logger], record: Record, train_task: int) -> None:
        """Log the metrics of a task that has ended."""
        raise NotImplementedError


class RunOutput:
    """Writes for one task sequence, across fits. Only the first process touches files."""

    def __init__(self, dirpath_may_be_taken: bool) -> None:
        self.directory: Path | None = None
        self._dirpath_may_be_taken = dirpath_may_be_taken
        self._known_loggers: list[str] = []
        self._writer: CurvesWriter | None = None

    def start_fit(
        self,
        trainer: Trainer,
        record: Record,
        publisher: Publisher,
        observer: RecordObserver | None,
        dirpath: str | None,
    ) -> None:
        self._record, self._publisher, self._observer = record, publisher, observer
        log_dir = trainer.log_dir  # every process has to ask
        if trainer.is_global_zero:
            if self._writer is None:
                self._open_files(dirpath, log_dir or trainer.default_root_dir)
            self._catch_up_loggers(trainer)
        if len(record.rows):
            publisher.offer_to_monitors(trainer, record.rows[-1].tolist())

    def row_added(self, trainer: Trainer) -> None:
        row = self._record.rows[-1].tolist()
        self._publisher.offer_to_monitors(trainer, row)
        if self._writer is not None:
            self._writer.append(row)
            self._publisher.log_row(trainer.loggers, row)

    def row_extended(self, trainer: Trainer, task_index: int) -> None:
        if self._writer is not None:
            row = self._record.rows[-1].tolist()
            self._writer.replace_last(row)
            self._publisher.log_row(trainer.loggers, row, only_task=task_index)

    def task_ended(self, trainer: Trainer) -> None:
        if self._writer is not None and self._observer is not None:
            self._observer.log_task(trainer.loggers, self._record, len(self._record.task_ends))

    def write_metrics(self) -> None:
        if self._writer is not None and self.directory is not None:
            record = self._record
            write_metrics(self.directory, self._observer.metrics_of(record) if self._observer else record.description())

    def state_dict(self) -> dict[str, Any]:
        return {"directory": self.directory and str(self.directory), "loggers": list(self._known_loggers)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.directory = state["directory"] and Path(state["directory"])
        self._known_loggers = list(state["loggers"])
        self._writer = None

    def _open_files(self, dirpath: str | None, log_dir: str) -> None:
        record, earlier = self._record, self.directory
        # With a dirpath, `earlier` matters only if it is a subfolder that this run was moved to.
        allowed = earlier is not None and (dirpath is None or earlier.parent == Path(dirpath).expanduser().absolute())
        if not (earlier and allowed and continues_in(earlier, record)):
            or_subfolder = dirpath is None or self._dirpath_may_be_taken or earlier is not None
            self.directory = claim_folder(dirpath or log_dir, record, or_subfolder=or_subfolder)
        assert self.directory is not None
        # Status first: a kill in between must not leave rewound curves beside a finished status.
        write_metrics(self.directory, record.description() | {"status": "running"})
        self._writer = CurvesWriter(self.directory, record.rows.tolist(), record.score_columns)
        self.write_metrics()

    def _catch_up_loggers(self, trainer: Trainer) -> None:
        """A new logger gets the whole curve on a resume, and the row it starts from on a new task."""
        new = [logger for logger in trainer.loggers if logger_identity(logger) not in self._known_loggers]
        self._known_loggers = [logger_identity(logger) for logger in trainer.loggers]
        record, resumed = self._record, trainer.ckpt_path is not None
        for row in (record.rows if resumed else record.rows[-1:]).tolist():
            self._publisher.log_row(new, row)
        if resumed and self._observer is not None:
            for train_task in range(1, len(record.task_ends) + 1):
                self._observer.log_task(new, record, train_task)
