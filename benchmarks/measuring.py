"""Running each measurement in a process of its own, so that its peak memory is its own."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from stabgap_pl.report.table import Table

ROOT = Path(__file__).resolve().parents[1]
CONFIGS = ROOT / "configs"


class Measured(NamedTuple):
    seconds: float
    peak_mb: float
    output: str

    @property
    def value(self):
        return float(self.output.splitlines()[-1])


def python(*args):
    with TemporaryFile("w+") as output, TemporaryFile("w+") as errors:
        start = time.perf_counter()
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        process = subprocess.Popen([sys.executable, *map(str, args)], stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{args} failed:\n{errors.read()[-2000:]}")
        return Measured(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), output.read())


def stabgap(*args):
    return python("-m", "stabgap_pl", *args)


def call(function, **arguments):
    module, name = function.split(".")
    return python("-c", f"from benchmarks.{module} import {name}; print({name}(**{arguments!r}))")


def show(title, headers, rows):
    print(f"\n{title}\n\n{Table(headers, list(rows)).as_markdown(has_markup=True)}", flush=True)
