"""Where a run's rows and the ends of its tasks go: the folder, the loggers, and whatever monitors a score."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from stabgap_pl.core.host import ScalarLog
from stabgap_pl.core.record import Record
from stabgap_pl.core.run import Run
from stabgap_pl.metrics.gaps import flat_measures
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.storage.files import DIVERGED_TAG, OWN_TAG_PREFIX, RAW, SHARE, SHARE_TAG
from stabgap_pl.storage.probes import ProbesWriter
from stabgap_pl.storage.runs import CurvesWriter, write_metrics


class Sink:
    def __init__(self, run: Run) -> None:
        self._run, self._record = run, run.record

    def row_added(self) -> None:
        pass

    def row_extended(self, tasks: Collection[int]) -> None:
        """The last row has gained these tasks' scores."""

    def row_made_exact(self) -> None:
        """The last row's estimates have been replaced, since a task ends on it."""

    def flush(self) -> None:
        """No further row may come."""

    def stretches_ended(self, stretches: range) -> None:
        pass

    def status_changed(self) -> None:
        pass


class FolderSink(Sink):
    """`curves.csv`, `metrics.json` and the probes' tables."""

    def __init__(self, run: Run, directory: Path) -> None:
        super().__init__(run)
        self._directory, self._probes = directory, ProbesWriter(directory, run.prober.descriptions)
        # Status first: a kill in between must not leave rewound curves beside a finished status.
        write_metrics(directory, run.summary() | {"status": "running"})
        self._write_curves()
        self.status_changed()

    @property
    def is_up_to_date(self) -> bool:
        return self._writer.is_up_to_date

    def row_added(self) -> None:
        self._write_row(self._writer.append)

    def row_extended(self, tasks: Collection[int]) -> None:
        if self._task_names == self._record.task_names:
            self._write_row(self._writer.replace_last)
        else:
            self._write_curves()

    def row_made_exact(self) -> None:
        self._write_row(self._writer.replace_last)

    def status_changed(self) -> None:
        if self._writer.uses_stand_in:
            self._write_curves()
        self.flush()
        write_metrics(self._directory, self._run.summary())

    def flush(self) -> None:
        self._probes.write(self._run.prober.tables(task_has_ended=not self._record.task_is_open))

    def _write_row(self, write: Callable[[list[float]], None]) -> None:
        try:
            write(self._record.row())
        except PermissionError:  # a spreadsheet holds the file open
            self._write_curves()

    def _write_curves(self) -> None:
        self._task_names = self._record.task_names
        self._writer = CurvesWriter(self._directory, self._record.columns, self._record.rows())


class LoggerSink(Sink):
    """Every point, numbered by updates, and each task's metrics when it ends."""

    def __init__(self, run: Run, loggers: Sequence[ScalarLog], rows_logged: int) -> None:
        super().__init__(run)
        self._loggers, self._rows_logged = loggers, rows_logged

    def row_added(self) -> None:
        """A logger cannot take a point back, so a row with estimates waits until the next shows that it stays."""
        self._catch_up(len(self._record) - bool(self._record.estimated_tasks()))

    def row_made_exact(self) -> None:
        self.flush()

    def flush(self) -> None:
        self._catch_up(len(self._record))

    def _catch_up(self, rows: int) -> None:
        for row in range(self._rows_logged, rows):
            self._log_row(row)
        self._rows_logged = max(rows, self._rows_logged)

    def _log_row(self, row: int) -> None:
        leading = self._record.leading(row)
        training = {OWN_TAG_PREFIX + key: value for key, value in _finite(leading).items() if key != "step"}
        shares = [*filter(math.isfinite, self._record.scores(SHARE, row))] if self._record.is_adaptive else []
        training |= {SHARE_TAG: fmean(shares)} if shares else {}
        self._log_scores(row, range(1, len(self._record.task_names) + 1), training)

    def row_extended(self, tasks: Collection[int]) -> None:
        self._log_scores(-1, tasks, {})

    def status_changed(self) -> None:
        for logger in self._loggers if self._run.has_diverged else ():
            logger.write({DIVERGED_TAG: 1}, self._record.step)

    def stretches_ended(self, stretches: range) -> None:
        for stretch in stretches:
            values: dict[str, float] = {}
            for channel, measure in self._record.measures.items():
                if channel != RAW:
                    own = self._metrics_of(self._run.results(channel, stretch, finished=True), stretch)
                    values |= {f"{measure.name}_{tag}": float(value) for tag, value in own.items() if value is not None}
            for logger in self._loggers:
                logger.write(values, self._record.task_ends[stretch - 1])

    def _log_scores(self, row: int, tasks: Iterable[int], training: dict[str, float]) -> None:
        labels, charts = task_labels(self._record.task_names), dict[str, dict[str, float]]()
        for channel, measure in self._record.measures.items():
            scores, prefix = self._record.scores(channel, row), "raw_" if channel == RAW else ""
            own = _finite({prefix + labels[task - 1]: scores[task - 1] for task in tasks})
            charts.setdefault(measure.name, {}).update(own)
        values = {f"{name}/{label}": score for name, own in charts.items() for label, score in own.items()}
        step = int(self._record.leading(row)["step"])
        for logger in self._loggers:
            logger.write(
                values | (training if logger.logs_training else {}) | (charts if logger.has_charts else {}), step
            )

    def _metrics_of(self, results: dict[str, Any], stretch: int) -> dict[str, Any]:
        if len(results["final_accuracy"]) < stretch:
            return {}
        labels = task_labels(self._record.task_names)
        values = {f"summary/{name}": results[name] for name in RUN_METRICS}
        values |= {f"final/{label}": score for label, score in zip(labels, results["final_accuracy"][-1], strict=False)}
        for gap in results["gaps"]:
            if gap["stretch"] == stretch:
                label = labels[gap["task"] - 1]
                values |= {f"gap/{label}/{key}": value for key, value in flat_measures(gap).items()}
        return values


def monitored_scores(record: Record, scores: Mapping[str, Mapping[int, float]]) -> dict[str, float]:
    """By the tags that schedulers, early stopping and checkpoints can monitor."""
    labels, seen, values = task_labels(record.task_names), record.seen, dict[str, float]()
    for channel, by_task in scores.items():
        if channel != RAW:
            own = {labels[task - 1]: score for task, score in by_task.items()}
            own["seen_tasks"] = fmean(by_task.get(task, math.nan) for task in seen)
            own["current_task"] = by_task.get(record.task, math.nan)
            values |= {f"{record.measures[channel].name}/{key}": value for key, value in _finite(own).items()}
    return values


@cache
def task_labels(task_names: tuple[str, ...]) -> tuple[str, ...]:
    """`task_1`, or `task_1_<name>`, cut down to what every logger accepts in a tag and a folder name."""
    labels = []
    for task, name in enumerate(task_names, 1):
        plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:40]
        labels.append(f"task_{task}" if plain in ("", f"task_{task}") else f"task_{task}_{plain}")
    return tuple(labels)


def _finite(values: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in values.items() if math.isfinite(value)}
