"""What a sweep asks of its workers. Each call imports torch there, so the sweep's own process never has to."""

import gc
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, TypedDict

from stabgap_pl.storage.schemas import Environment, Identity, ValidSetting
from stabgap_pl.sweep.settings import Job, Setting

_ONE_AT_A_TIME = threading.Lock()
_SHARE_OF_TIME_FOR_COLLECTING = 0.05


class _Collector:
    """A finished run's data hangs in reference cycles, and Python would let dozens of runs pile up."""

    def __init__(self) -> None:
        self._not_before = 0.0

    def collect(self) -> None:
        if (start := time.monotonic()) >= self._not_before:
            gc.collect()
            self._not_before = start + (time.monotonic() - start) / _SHARE_OF_TIME_FOR_COLLECTING


_collector = _Collector()


class Machine(TypedDict):
    """A worker's version of stabgap, and its environment under each value of `trainer.accelerator`."""

    code: str
    devices: dict[str, Environment]


@dataclass(frozen=True)
class Checked:
    """What a setting is, or what is wrong with it. If it `names_files`, the answer holds only until they are edited."""

    valid: ValidSetting | None = None
    names_files: bool = False
    error: str | None = None
    killed_its_worker: bool = False
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """A run's identity and its files by name, or why it failed. They travel by value, so workers need no shared disk.

    `found_contents` has the digests of the code and data, if the setting was no longer the one that had been checked.
    """

    identity: Identity | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    error: str | None = None
    found_contents: dict[str, str] | None = None

    @classmethod
    def of_folder(cls, identity: Identity, folder: Path) -> Outcome:
        files = (path for path in folder.rglob("*") if path.is_file())
        return cls(identity, {path.relative_to(folder).as_posix(): path.read_bytes() for path in files})


def describe(_: int) -> Machine:
    with _worker() as worker:
        machine: Machine = worker.describe()
        return machine


def check(alike: list[Setting]) -> list[Checked]:
    with _worker(alike[0]) as worker:
        return list(worker.check_together(alike))


def run_singly(jobs: list[Job]) -> list[Outcome]:
    with _worker(jobs[0].setting) as worker:
        return [worker.run(job) for job in jobs]


def run_stacked(jobs: list[Job]) -> list[Outcome]:
    if jobs[0].setting.names("model") or jobs[0].setting.names("data"):
        return run_singly(jobs)
    with _worker() as worker:
        return list(worker.run_together(jobs))


def time_run(setting: Setting) -> tuple[float, float]:
    with _worker() as worker:
        start_up, per_step = worker.time_run(setting)
        return start_up, per_step


@contextmanager
def _worker(setting: Setting | None = None) -> Iterator[Any]:
    # A Dask worker may have several threads, whose runs would share torch's global random generator.
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        worker = import_module(f"stabgap_pl.sweep.{'function_worker' if setting and setting.function else 'worker'}")
        warnings.simplefilter("ignore")
        yield worker
        _collector.collect()
