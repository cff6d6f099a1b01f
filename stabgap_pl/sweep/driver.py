"""A whole sweep, from its file to its ranked table."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta

from filelock import FileLock, Timeout
from tqdm import tqdm

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.report.cells import mean_and_deviation
from stabgap_pl.report.groups import Group, left_out, ranked
from stabgap_pl.report.table import Table
from stabgap_pl.storage.sweeps import LOCK_FILE, MANIFEST_FILE, RESULTS_FILE, SweepFolder
from stabgap_pl.sweep import jobs
from stabgap_pl.sweep.executors import Workers
from stabgap_pl.sweep.runner import Engine, Runner
from stabgap_pl.sweep.search import probe_settings, run_search
from stabgap_pl.sweep.settings import Setting
from stabgap_pl.sweep.spec import SweepSpec

_MOST_SETTINGS_PRINTED = 15
_TITLES = {"grid": "Settings", "search": "Trials", "rerun": "The best settings again, on fresh seeds"}
_BYTES_PER_RUN, _BYTES_PER_ROW, _BYTES_PER_SCORE = 16_000, 35, 6


def run_sweep(spec: SweepSpec, folder: SweepFolder, workers: Workers, engine: Engine) -> int:
    """Returns the exit code: 1 if any run failed."""
    interval = 0.2 if sys.stderr.isatty() else 10
    with closing(workers), tqdm(total=spec.runs, unit="run", smoothing=0, mininterval=interval, delay=0.1) as progress:
        settings = _settings_to_check(spec)
        with _locked(folder):
            runner = Runner(folder, workers, engine, spec.rank_by, progress)
            runner.require_valid(settings)
            if spec.search:
                run_search(spec, spec.search, runner)
            else:
                runner.run(settings, spec.seeds, "grid")
            best = [group for group in ranked(runner.groups, spec.rank_by) if group.finished][: spec.rerun_best]
            if best:
                runner.run([spec.setting(group.values, is_rerun=True) for group in best], spec.rerun_seeds, "rerun")
    _print_outcome(runner.groups, spec.rank_by, folder)
    if spec.search and settings[0].merged()["data.holdout"]:
        print("Trials were scored on held-out training images, not on the test set.")
    return int(any(run.status == "failed" for group in runner.groups for run in group.runs))


def dry_run(spec: SweepSpec, folder: SweepFolder, workers: Workers, engine: Engine) -> int:
    with closing(workers):
        runner, settings = Runner(folder, workers, engine, spec.rank_by, tqdm(disable=True)), _settings_to_check(spec)
        runner.require_valid(settings)
        missing = runner.missing(settings, spec.seeds)
        ((_, timing),) = workers.completed(jobs.time_run, settings[:1])
        start_up, per_step = timing.result()
        size, sizes = workers.size, runner.sizes([job.setting for job in missing] or settings[:1])
    reruns = spec.rerun_best * len(spec.rerun_seeds)
    count = spec.runs if spec.search else len(missing) + reruns
    seconds = count * sum(start_up + per_step * steps for steps, _ in sizes) / len(sizes) / max(1, min(size, count))
    disk = count * sum(_BYTES_PER_RUN + n * (_BYTES_PER_ROW + _BYTES_PER_SCORE * k) for n, k in sizes) / len(sizes)
    plan = f"{spec.size:,} settings x {len(spec.seeds)} seeds + {reruns} reruns = {spec.runs:,} runs"
    print(f"{plan}; at most {count:,} to do.")
    print(f"About {timedelta(seconds=round(seconds))} (h:mm:ss) on {size} workers, and {disk / 1e6:,.1f} MB of disk.")
    print("The time is scaled from a short run of the first setting, alone on one worker.")
    return 0


def _settings_to_check(spec: SweepSpec) -> list[Setting]:
    return probe_settings(spec, spec.search) if spec.search else spec.grid_settings()


@contextmanager
def _locked(folder: SweepFolder) -> Iterator[None]:
    path = folder.path
    if (path / RESULTS_FILE).exists() and not (path / MANIFEST_FILE).exists() and not (path / "runs").is_dir():
        raise InputError(f"{path} has a {RESULTS_FILE} that is not a sweep's. Choose another --out.")
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / LOCK_FILE).acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another sweep is running in {path}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}.") from error
    with lock:
        yield


def _print_outcome(groups: list[Group], rank_by: str, folder: SweepFolder) -> None:
    columns = list(dict.fromkeys([rank_by, "mean_final_accuracy", "mean_height"]))
    for stage, title in _TITLES.items():
        best = ranked((group for group in groups if group.stage == stage), rank_by)
        rows = [
            [
                group.label,
                *(mean_and_deviation(group.metric(name)) for name in columns),
                str(len(group.finished)),
                left_out(group.runs),
            ]
            for group in best[:_MOST_SETTINGS_PRINTED]
        ]
        if rows:
            print(f"\n{title}, best first ({len(rows)} of {len(best)}):\n")
            print(
                Table(["setting", *(RUN_METRICS[name].caption for name in columns), "runs", "left out"], rows).as_text()
            )
    runs = [run for group in groups for run in group.runs]
    print(f"\nOf {len(runs)} runs, left out: {left_out(runs)}. The finished ones are in {folder.path / RESULTS_FILE}.")
    if failed := next((run for run in runs if run.status == "failed"), None):
        print(
            f"Running the sweep again retries failed runs. One's error is in {folder.error_file(failed.folder.name)}."
        )
    print(f"Figures and tables: stabgap report {shlex.quote(str(folder.path.absolute()))}")
