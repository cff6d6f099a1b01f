"""Running each measurement in a process of its own, so that its peak memory is its own."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

from stabgap_pl.report.table import Table

ROOT = Path(__file__).resolve().parents[1]
CONFIGS = ROOT / "configs"
_SPAN, _TURN_SECONDS = "timed from and to:", 0.5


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
        return Measured(seconds, _peak_mb(usage), output.read())


def stabgap(*args):
    return python("-m", "stabgap_pl", *args)


def call(function, **arguments):
    return python("-c", _code(function, arguments))


def per_step(start, end, steps):
    """Seconds a step. `race` reads the line that this prints."""
    print(f"\n{_SPAN} {start} {end}")
    return (end - start) / steps


def race(calls, environment=None, interpreter=sys.executable):
    """For each name, what `call` would measure for its (function, arguments), with the processes taking turns.

    A shared machine's speed drifts by more than the differences sought, and in turns all see the same drift.
    """
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (environment or {})
    running, turns, measured = {}, {name: [] for name in calls}, {}
    with ExitStack() as stack:
        for name, (function, arguments) in calls.items():
            folder, output = stack.enter_context(TemporaryDirectory()), stack.enter_context(TemporaryFile("w+"))
            command = [interpreter, "-c", _code(function, arguments)]
            process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, cwd=folder)
            stack.callback(process.kill)
            process.send_signal(signal.SIGSTOP)
            running[name] = process, output
        while running:
            for name, (process, output) in list(running.items()):
                start = time.perf_counter()
                os.kill(process.pid, signal.SIGCONT)
                time.sleep(_TURN_SECONDS)
                os.kill(process.pid, signal.SIGSTOP)
                _, status, usage = os.wait4(process.pid, os.WUNTRACED)
                turns[name].append((start, time.perf_counter()))
                if not os.WIFSTOPPED(status):
                    output.seek(0)
                    measured[name] = _within_turns(turns[name], status, usage, output.read())
                    del running[name]
    return {name: measured[name] for name in calls}


def _within_turns(turns, status, usage, output):
    if status:
        raise RuntimeError(f"It ended with {os.waitstatus_to_exitcode(status)}: {output[-2000:]}")
    first, last, seconds = map(float, re.findall(rf"{_SPAN} (\S+) (\S+)\n(?:.*\n)*?([\d.e-]+)\n", output)[-1])
    own = sum(max(0, min(end, last) - max(start, first)) for start, end in turns)
    return Measured(sum(end - start for start, end in turns), _peak_mb(usage), str(seconds * own / (last - first)))


def _code(function, arguments):
    module, name = function.split(".")
    return f"from benchmarks.{module} import {name}; print({name}(**{arguments!r}), flush=True)"


def _peak_mb(usage):
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def show(title, headers, rows):
    print(f"\n{title}\n\n{Table(headers, list(rows)).as_markdown(has_markup=True)}", flush=True)
