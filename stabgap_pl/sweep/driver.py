"""A whole sweep, from its file to its ranked table."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from filelock import FileLock, Timeout
from tqdm import tqdm

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.report.groups import Group, ranked
from stabgap_pl.storage.schemas import ValidSetting
from stabgap_pl.storage.sweeps import LOCK_FILE, MANIFEST_FILE, RESULTS_FILE, TUNING_FOLDER, SweepFolder
from stabgap_pl.sweep import jobs
from stabgap_pl.sweep.comparison import Comparison
from stabgap_pl.sweep.effects import refuse_keys_without_effect
from stabgap_pl.sweep.executors import Workers
from stabgap_pl.sweep.outcome import print_outcome, require_ranking
from stabgap_pl.sweep.runner import Engine, Runner
from stabgap_pl.sweep.search import probe_settings, run_search
from stabgap_pl.sweep.settings import Setting
from stabgap_pl.sweep.spec import SweepSpec

_BYTES_PER_RUN, _BYTES_PER_ROW, _BYTES_PER_SCORE = 16_000, 35, 6


def run_sweep(spec: SweepSpec, folder: SweepFolder, workers: Workers, engine: Engine) -> int:
    """Returns the exit code: 1 if any run failed."""
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(total=spec.runs, unit="run", smoothing=0, mininterval=interval, delay=0.1) as progress:
        settings, trials = _settings_to_check(spec), list[Group]()
        with _locked(folder):
            runner = Runner(folder, workers, engine, spec.rank_by, progress)
            _print_devices(_check(spec, settings, runner), runner)
            if spec.search:
                run_search(spec, spec.search, runner)
            elif spec.rows:
                comparison = Comparison(spec, runner.checker)
                if comparison.trials:
                    with _locked(tuning := SweepFolder(folder.path / TUNING_FOLDER)):
                        trials = comparison.tune(Runner(tuning, workers, engine, spec.rank_by, progress))
                runner.run(comparison.settings, spec.seeds, "grid")
                settings = comparison.trials
            else:
                _keep_other_grids(spec, runner)
                runner.run(settings, spec.seeds, "grid")
            require_ranking(runner.groups, spec.rank_by, folder, needs_a_best=bool(spec.search or spec.rerun_best))
            best = [one for one in ranked(runner.groups, spec.rank_by) if one.signed_mean(spec.rank_by) is not None]
            if again := [spec.setting(group.values) for group in best[: spec.rerun_best]]:
                runner.run(again, spec.rerun_seeds, "rerun")
    if trials:
        print_outcome(trials, spec.rank_by, tuning)
    print_outcome(runner.groups, spec.rank_by, folder)
    if spec.search or trials:
        print(_what_scored(settings))
    return int(any(run.status == "failed" for group in [*trials, *runner.groups] for run in group.runs))


def check_sweep(spec: SweepSpec, folder: SweepFolder, workers: Workers, engine: Engine) -> None:
    """Refuse now what `run_sweep` would."""
    runner = Runner(folder, workers, engine, spec.rank_by, tqdm(disable=True))
    _check(spec, _settings_to_check(spec), runner)
    if spec.rows:
        Comparison(spec, runner.checker)


def dry_run(spec: SweepSpec, folder: SweepFolder, workers: Workers, engine: Engine) -> int:
    runner, settings = Runner(folder, workers, engine, spec.rank_by, tqdm(disable=True)), _settings_to_check(spec)
    _print_devices(valid := _check(spec, settings, runner), runner)
    _, missing = runner.enlist(settings, spec.seeds, "grid")
    reruns = spec.rerun_best * len(spec.rerun_seeds)
    count = spec.runs if spec.search else len(missing) + reruns
    plan = f"{spec.size:,} settings x {len(spec.seeds)} seeds + {reruns} reruns"
    if spec.rows:
        trials = len(Comparison(spec, runner.checker).trials) * len(spec.tuning_seeds)
        count, plan = spec.runs, f"{trials:,} trials + {len(spec.rows):,} rows x {len(spec.seeds)} seeds"
    print(f"{plan} = {spec.runs:,} runs; at most {count:,} to do.")
    if any(setting.names("data") for setting in settings):
        print("Only your own code knows how long a run is, so there is no estimate.")
    else:
        _estimate(valid[0][0], [run.valid for run in missing] or [valid[0][1]], count, workers)
    return 0


def _what_scored(trials: list[Setting]) -> str:
    if any(setting.names("data") for setting in trials):
        return "Trials were scored on your own evaluation sets. Keep the test set out of those."
    are_held_out = all(setting.merged()["data.holdout"] for setting in trials)
    images = "held-out training images, not on the test set" if are_held_out else "the test set, as the file asks"
    return f"Trials were scored on {images}."


def _estimate(first: Setting, to_do: list[ValidSetting], count: int, workers: Workers) -> None:
    ((_, timing),) = workers.completed(jobs.time_run, [first])
    if error := timing.exception():
        raise InputError(f"A short run of the first setting failed: {error!s:.300}")
    (start_up, per_step), size = timing.result(), workers.size
    seconds = count * fmean(start_up + per_step * one["steps"] for one in to_do) / max(1, min(size, count))
    disk = count * fmean(
        _BYTES_PER_RUN + one["steps"] * (_BYTES_PER_ROW + _BYTES_PER_SCORE * one["tasks"]) for one in to_do
    )
    print(f"About {timedelta(seconds=round(seconds))} (h:mm:ss) on {size} workers, and {disk / 1e6:,.1f} MB of disk.")
    print("The time is scaled from a short run of the first setting, alone on one worker.")


def _settings_to_check(spec: SweepSpec) -> list[Setting]:
    return probe_settings(spec, spec.search) if spec.search else spec.grid_settings()


def _check(spec: SweepSpec, settings: list[Setting], runner: Runner) -> list[tuple[Setting, ValidSetting]]:
    """Refuse what cannot give a ranking of different settings."""
    answers = runner.checker.require_valid(settings)
    valid = [(setting, answer.valid) for setting, answer in zip(settings, answers, strict=True) if answer.valid]
    if spec.is_whole:  # a key may have its effect in the settings that this command leaves out
        refuse_keys_without_effect(settings, answers, spec.fixed_keys)
    if RUN_METRICS[spec.rank_by].needs_two_tasks and all(one["tasks"] == 1 for _, one in valid):
        raise InputError(
            f"No run of one task has {spec.rank_by}. Rank by another, as in --rank-by mean_final_accuracy."
        )
    return valid


def _print_devices(valid: list[tuple[Setting, ValidSetting]], runner: Runner) -> None:
    identities = (identity for _, one in valid for identity in runner.checker.identities(one))
    print(f"Device: {', '.join(sorted({str(one['environment']['device']) for one in identities}))}", flush=True)


def _keep_other_grids(spec: SweepSpec, runner: Runner) -> None:
    """What earlier commands ran of the grids that `--only-grid` leaves out stays in the results, with its own seeds."""
    kept = [entry for entry in runner.earlier if entry["stage"] == "grid" and spec.is_in_other_grid(entry["values"])]
    settings = [spec.setting(entry["values"]) for entry in kept]
    runner.checker.require_valid([*settings, *spec.grid_settings()])
    for entry, setting in zip(kept, settings, strict=True):
        runner.enlist([setting], [*entry["runs"].values()], "grid")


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
