"""What a sweep asks of its workers. Each call imports torch there, so the sweep's own process never has to."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from stabgap_pl.sweep.settings import Job, Setting

_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Checked:
    """A setting's size, or what is wrong with it."""

    steps: int = 0
    tasks: int = 0
    error: str | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """A run's files by name, or why it failed. They travel by value, so workers need no shared disk."""

    files: dict[str, bytes] = field(default_factory=dict)
    error: str | None = None


def describe(outside_inputs: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    with _worker() as worker:
        environment, fingerprints = worker.describe(outside_inputs)
        return environment, fingerprints


def check(alike: list[Setting]) -> list[Checked]:
    with _worker() as worker:
        return list(worker.check_together(alike))


def run_singly(jobs: list[Job]) -> list[Outcome]:
    with _worker() as worker:
        return [worker.run(job) for job in jobs]


def run_stacked(jobs: list[Job]) -> list[Outcome]:
    with _worker() as worker:
        return list(worker.run_together(jobs))


def time_run(setting: Setting) -> tuple[float, float]:
    with _worker() as worker:
        start_up, per_step = worker.time_run(setting)
        return start_up, per_step


@contextmanager
def _worker() -> Iterator[Any]:
    # A Dask worker may have several threads, whose runs would share torch's global random generator.
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        from stabgap_pl.sweep import worker

        warnings.simplefilter("ignore")
        yield worker
