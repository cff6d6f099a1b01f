"""Checking and training settings, inside a worker."""

import time
import traceback
import warnings
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml

from stabgap_pl.core.checks import describe_environment
from stabgap_pl.errors import InputError
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.fit import train
from stabgap_pl.experiment.preflight import check_fit, check_schedule
from stabgap_pl.experiment.schedules import ScheduleVariants
from stabgap_pl.storage.files import CONFIG_FILE
from stabgap_pl.storage.runs import read_metrics, write_metrics
from stabgap_pl.sweep import stacked
from stabgap_pl.sweep.fingerprints import fingerprint, forget_if_edited
from stabgap_pl.sweep.jobs import Checked, Outcome
from stabgap_pl.sweep.settings import Job, Setting, as_arguments

_STEPS_TIMED = (2, 2, 22)  # the first run warms up


def describe(outside_inputs: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """This worker's environment, and the fingerprint of each input."""
    described = describe_environment(torch.device("cuda" if torch.cuda.is_available() else "cpu"), processes=1)
    del described["threads"]  # each setting says
    return described | {"stabgap": version("stabgap")}, {name: fingerprint(name) for name in outside_inputs}


def check_together(alike: list[Setting]) -> list[Checked]:
    """Build the first valid setting in full; the others differ from it only in their schedule."""
    results, variants = [], None
    for setting in alike:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                if variants is None:
                    variants = ScheduleVariants(_checked_experiment(setting))
                else:
                    check_schedule(variants.experiment, variants.model(as_arguments(setting.schedule_overrides)))
            except InputError as error:
                results.append(Checked(error=str(error)))
                continue
        data = variants.experiment.datamodule
        results.append(Checked(data.planned_updates, data.num_tasks, warnings=tuple(str(w.message) for w in caught)))
    return results


def run(job: Job) -> Outcome:
    try:
        with TemporaryDirectory() as folder:
            experiment = _checked_experiment(job.setting, job.seed)
            experiment.evaluation.options.dirpath = folder
            train(experiment)
            return _outcome(Path(folder), experiment.settings, "single")
    except Exception:
        return Outcome(error=traceback.format_exc())


def run_together(jobs: list[Job]) -> list[Outcome]:
    """Train as one stacked model the jobs that allow it, and the others one by one."""
    variants = ScheduleVariants(_checked_experiment(jobs[0].setting))
    experiment = variants.experiment
    outcomes, members, settings = {}, {}, {}
    with TemporaryDirectory() as folder:
        for job in jobs:
            arguments = as_arguments(job.setting.schedule_overrides)
            member = stacked.Member(job.seed, variants.model(arguments), Path(folder, job.name))
            settings[job.name] = variants.settings(arguments) | {"seed_everything": job.seed}
            if stacked.can_stack(member, settings[job.name], _default_settings()):
                members[job.name] = member
        if members:
            stacked.train(experiment, list(members.values()))
        for name, member in members.items():
            outcomes[name] = _outcome(member.folder, settings[name], "stacked")
    return [outcomes.get(job.name) or run(job) for job in jobs]


def time_run(setting: Setting) -> tuple[float, float]:
    """Seconds to start a run, and for each of its steps."""
    seconds, steps = [], []
    for steps_per_task in _STEPS_TIMED:
        short = replace(setting, overrides=setting.overrides | {"data.steps_per_task": steps_per_task})
        steps.append(check_together([short])[0].steps)
        start = time.perf_counter()
        run(Job(short, 0, "timing"))
        seconds.append(time.perf_counter() - start)
    return seconds[1], max(0, seconds[2] - seconds[1]) / (steps[2] - steps[1])


@cache
def _default_settings() -> dict[str, Any]:
    return Experiment("fit", ["--trainer.accelerator=cpu"], headless=True).settings


def _checked_experiment(setting: Setting, seed: int = 0) -> Experiment:
    for name in setting.outside_inputs():
        forget_if_edited(name)
    arguments = as_arguments(setting.overrides | {"seed_everything": seed})
    experiment = Experiment("fit", arguments, setting.base, headless=True)
    trainer = experiment.trainer
    if trainer.world_size > 1:
        raise InputError("A sweep gives each run one device, so trainer.devices and trainer.num_nodes must be 1.")
    if trainer.max_steps < experiment.datamodule.planned_updates or experiment.settings["trainer"]["max_time"]:
        raise InputError("trainer.max_steps and max_time would leave runs unfinished. Set data.steps_per_task.")
    check_fit(experiment)
    return experiment


def _outcome(folder: Path, settings: dict[str, Any], engine: str) -> Outcome:
    metrics = read_metrics(folder)
    if metrics is None or metrics["status"] == "running":
        return Outcome(error="The run stopped before its last step.")
    write_metrics(folder, metrics | {"engine": engine})
    (folder / CONFIG_FILE).write_text(yaml.safe_dump(settings, sort_keys=False))
    return Outcome({path.name: path.read_bytes() for path in folder.iterdir()})
