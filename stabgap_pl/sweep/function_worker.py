"""Checking and calling the user's own training function, inside a worker."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from stabgap_pl.core import random_state
from stabgap_pl.core.assignment import Assignment
from stabgap_pl.core.checks import describe_environment
from stabgap_pl.errors import InputError, as_input_error
from stabgap_pl.experiment.fingerprints import contents_named_in
from stabgap_pl.experiment.loading import loading_afresh, with_new_modules
from stabgap_pl.experiment.machine import automatic_accelerator
from stabgap_pl.experiment.tracebacks import users_traceback, with_users_line
from stabgap_pl.seeding import SEED_VARIABLE
from stabgap_pl.storage.configs import flatten
from stabgap_pl.storage.files import CURVES_FILE, METRICS_FILE
from stabgap_pl.storage.identity import as_json_holds_it, digest
from stabgap_pl.storage.probes import PROBES_FOLDER, read_probes
from stabgap_pl.storage.runs import read_metrics, write_metrics
from stabgap_pl.storage.schemas import Identity, ValidSetting
from stabgap_pl.sweep.jobs import Checked, Outcome
from stabgap_pl.sweep.settings import Function, Job, Setting


def check_together(alike: list[Setting]) -> list[Checked]:
    try:
        with _loaded(alike[0]):
            return [Checked(_describe(setting), names_files=True) for setting in alike]
    except InputError as error:
        return [Checked(error=with_users_line(error))] * len(alike)


def run(job: Job) -> Outcome:
    setting = job.setting
    with TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        assignment = Assignment(_as_stored(setting), job.seed, str(folder))
        try:
            with with_new_modules(), _loaded(setting, assignment) as function:
                if (before := _describe(setting))["identity"]["setting"] != job.expected:
                    return Outcome(found_contents=before["contents"])
                with chdir(Path.cwd()):
                    _call(function, setting.for_function(), job.seed, folder)
            with _loaded(setting):  # it may have imported a module, or read a file, only after an edit
                if (after := _describe(setting)) != before:
                    return Outcome(found_contents=after["contents"])
            _take_results(folder, assignment)
            return Outcome.of_folder(before["identity"], folder)
        except (Exception, SystemExit) as error:
            return Outcome(error=users_traceback(error))


@contextmanager
def _loaded(setting: Setting, assignment: Assignment | None = None) -> Iterator[Callable[..., object]]:
    """The function. Seeding comes first, since a module may build its model when it is imported."""
    named, environment, default_type = setting.function, dict(os.environ), torch.get_default_dtype()
    assert named is not None
    torch.set_num_threads(named.threads)
    arguments, sys.argv, path = sys.argv, [named.name], [*sys.path]  # its argparse must not see the sweep's own
    try:
        if assignment is not None:
            os.environ |= assignment.as_environment() | {SEED_VARIABLE: str(assignment.run_seed)}
            random_state.seed(assignment.run_seed, torch.device("cpu"))
            torch.manual_seed(assignment.run_seed)
        with loading_afresh(named.folder):
            function = _import(named)
            _describe(setting)  # takes the digests of what has just been imported
        with torch.enable_grad():
            yield function
    finally:
        sys.argv, sys.path[:] = arguments, path
        os.environ.clear()
        os.environ |= environment
        torch.set_default_dtype(default_type)


def _import(named: Function) -> Callable[..., object]:
    module, _, name = named.name.rpartition(".")
    places = {Path(folder).resolve() for folder in (".", named.folder)}
    specs = (PathFinder.find_spec(module.partition(".")[0], [str(place)]) for place in places)
    if len(origins := sorted(spec.origin for spec in specs if spec and spec.origin)) > 1:
        raise InputError(
            f"function {named.name} may be in {' or in '.join(origins)}. Run the sweep from its own folder."
        )
    try:
        with as_input_error(f"Cannot load function {named.name}"):
            function: Callable[..., object] = getattr(import_module(module), name)
    except SystemExit as error:
        raise InputError(
            f'Importing {module} made it exit. Put its start under `if __name__ == "__main__":`.'
        ) from error
    with as_input_error(f"{named.name} must take (setting, seed, dirpath)"):
        inspect.signature(function).bind(None, None, None)
    return function


def _call(function: Callable[..., object], *arguments: Any) -> None:
    try:
        function(*arguments)
    except SystemExit as error:
        if error.code:
            raise


def _as_stored(setting: Setting) -> dict[str, Any]:
    flat = flatten(as_json_holds_it(setting.for_function()), depth=100)
    return {key: None if value == {} else value for key, value in flat.items()}


def _describe(setting: Setting) -> ValidSetting:
    assert setting.function is not None
    values = _as_stored(setting)
    contents = contents_named_in(values, values) | contents_named_in({"function": setting.function.name}, ())
    environment = describe_environment(torch.device(automatic_accelerator()), processes=1)
    identity: Identity = {
        "setting": digest([setting.function.name, values, contents]),
        "environment": environment | {"threads": setting.function.threads},
        "window": None,  # the function chooses these itself
        "smoothing": 0,
    }
    return {"identity": identity, "contents": contents, "accelerator": "auto", "steps": 0, "tasks": 0, "unused": {}}


def _is_ours(path: Path) -> bool:
    """A script may write a file of that name too, in a format of its own."""
    return (path.parent / CURVES_FILE).exists() and read_metrics(path.parent) is not None


def _take_results(folder: Path, assignment: Assignment) -> None:
    """Make the one run that it measured the folder's own, under the sweep's setting and seed."""
    found = [path.parent for path in folder.rglob(METRICS_FILE) if _is_ours(path)]
    if len(found) != 1:
        raise InputError(
            f"The function must measure one run into dirpath, but left {len(found)}. Give dirpath to one GapMonitor or "
            "PerIterationEvalCallback, and use that for all tasks."
        )
    metrics = read_metrics(found[0]) or {}
    if metrics["status"] == "running":
        raise InputError(f"The run is unfinished. {metrics.get('unfinished_because') or ''}")
    if found[0] != folder:
        for name in (METRICS_FILE, CURVES_FILE, *[PROBES_FOLDER] * bool(read_probes(found[0]))):
            if (folder / name).exists():  # the script's own
                (folder / name).rename(folder / f"own_{name}")
            (found[0] / name).rename(folder / name)
    setting = (metrics.get("setting") or {}) | assignment.setting
    write_metrics(folder, metrics | {"setting": setting, "run_seed": assignment.run_seed, "engine": "function"})
