"""Checking and training settings, inside a worker."""

import time
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml

from stabgap_pl.core.checks import describe_environment
from stabgap_pl.errors import InputError
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.fit import train
from stabgap_pl.experiment.loading import anything_is_edited, with_new_modules
from stabgap_pl.experiment.machine import automatic_accelerator
from stabgap_pl.experiment.own_code import own_code
from stabgap_pl.experiment.preflight import check_fit, check_schedule
from stabgap_pl.experiment.schedules import ScheduleVariants, Variant
from stabgap_pl.experiment.tracebacks import users_traceback, with_users_line
from stabgap_pl.experiment.unused_keys import unused_keys
from stabgap_pl.storage.configs import CONFIG_SUFFIXES
from stabgap_pl.storage.files import CONFIG_FILE
from stabgap_pl.storage.identity import OWN_CODE, contents_of, digest, identity_of
from stabgap_pl.storage.runs import read_metrics, write_metrics
from stabgap_pl.storage.schemas import Environment, ValidSetting
from stabgap_pl.sweep import stacked
from stabgap_pl.sweep.jobs import Checked, Machine, Outcome
from stabgap_pl.sweep.settings import Job, Setting, as_arguments

_STEPS_TIMED = (2, 2, 22)  # the first run warms up


def describe() -> Machine:
    devices = {kind: describe_environment(torch.device(kind), processes=1) for kind in {"cpu", automatic_accelerator()}}
    for environment in devices.values():
        del environment["threads"]  # each setting says
    return {"code": own_code(), "devices": devices | {"auto": devices[automatic_accelerator()]}}


def check_together(alike: list[Setting]) -> list[Checked]:
    """Build the first valid setting in full; the others differ from it only in their schedule."""
    results, variants, environment = [], None, Environment()
    for setting in alike:
        with warnings.catch_warnings(record=True) as caught, with_new_modules() if variants is None else nullcontext():
            warnings.simplefilter("always", UserWarning)
            try:
                if variants is None:
                    variants = ScheduleVariants(_checked_experiment(setting))
                    environment = describe_environment(variants.experiment.trainer.strategy.root_device, processes=1)
                variant = variants.with_arguments(as_arguments(setting.schedule_overrides))
                if variant.model is not None:
                    check_schedule(variants.experiment, variant.model)
            except InputError as error:
                results.append(Checked(error=with_users_line(error)))
                continue
        valid = _describe_valid(variants.experiment, variant, environment)
        names_files = valid["contents"].keys() != {OWN_CODE} or any(s in str(setting.merged()) for s in CONFIG_SUFFIXES)
        results.append(Checked(valid, names_files=names_files, warnings=tuple(str(one.message) for one in caught)))
    return results


def run(job: Job) -> Outcome:
    try:
        with TemporaryDirectory() as folder, with_new_modules():
            experiment = _checked_experiment(job.setting, job.seed)
            if digest(experiment.setting) != job.expected:
                return Outcome(found_contents=contents_of(experiment.setting))
            experiment.evaluation.options.dirpath = folder
            train(experiment)
            return _if_edited_meanwhile(job) or _outcome(Path(folder), experiment.settings, "single")
    except Exception as error:
        return Outcome(error=users_traceback(error))


def run_together(jobs: list[Job]) -> list[Outcome]:
    """Train as one stacked model the jobs that allow it, and the others one by one."""
    variants = ScheduleVariants(_checked_experiment(jobs[0].setting))
    members = {}
    with TemporaryDirectory() as folder:
        for job in jobs:
            variant = variants.with_arguments(as_arguments(job.setting.schedule_overrides))
            member = stacked.Member(job.seed, variant, Path(folder, job.name))
            if digest(variant.setting) == job.expected and stacked.can_stack(member, _default_settings()):
                members[job.name] = member
        if members:
            stacked.train(variants.experiment, list(members.values()))
        outcomes = {
            name: _outcome(member.folder, member.variant.settings | {"seed_everything": member.seed}, "stacked")
            for name, member in members.items()
        }
    return [_if_edited_meanwhile(job) or outcomes.get(job.name) or run(job) for job in jobs]


def time_run(setting: Setting) -> tuple[float, float]:
    """Seconds to start a run, and for each of its steps."""
    seconds, steps = [], []
    for steps_per_task in _STEPS_TIMED:
        length = {"data.steps_per_task": steps_per_task, "data.epochs_per_task": None}
        short = replace(setting, overrides=setting.overrides | length)
        experiment = _checked_experiment(short)
        steps.append(experiment.trainer.max_steps)
        start = time.perf_counter()
        if error := run(Job(short, 0, "timing", digest(experiment.setting))).error:
            raise InputError(error.strip().rpartition("\n")[2])
        seconds.append(time.perf_counter() - start)
    return seconds[1], max(0, seconds[2] - seconds[1]) / (steps[2] - steps[1])


@cache
def _default_settings() -> dict[str, Any]:
    return Experiment("fit", ["--trainer.accelerator=cpu"], headless=True).settings


def _checked_experiment(setting: Setting, seed: int = 0) -> Experiment:
    arguments = as_arguments(setting.overrides | {"seed_everything": seed})
    experiment = Experiment("fit", arguments, setting.base, headless=True)
    trainer = experiment.trainer
    if trainer.world_size > 1:
        raise InputError("A sweep gives each run one device, so trainer.devices and trainer.num_nodes must be 1.")
    stream = experiment.stream
    if stream and (trainer.max_steps < stream.planned_updates or experiment.settings["trainer"]["max_time"]):
        raise InputError("trainer.max_steps and max_time would leave runs unfinished. Set data.steps_per_task.")
    check_fit(experiment)
    return experiment


def _describe_valid(experiment: Experiment, variant: Variant, environment: Environment) -> ValidSetting:
    is_automatic = variant.settings["trainer"]["accelerator"] == "auto"
    return {
        "identity": identity_of({"setting": variant.setting, "environment": environment, **variant.settings["gap"]}),
        "contents": contents_of(variant.setting),
        "accelerator": "auto" if is_automatic else experiment.trainer.strategy.root_device.type,
        "steps": experiment.stream.planned_updates if experiment.stream else 0,
        "tasks": experiment.stream.num_tasks if experiment.stream else 0,
        "unused": unused_keys(variant.settings, variant.model),
    }


def _if_edited_meanwhile(job: Job) -> Outcome | None:
    """A run may have imported a module, or read a file, only after the edit."""
    setting = _checked_experiment(job.setting).setting if anything_is_edited() else None
    return Outcome(found_contents=contents_of(setting)) if setting and digest(setting) != job.expected else None


def _outcome(folder: Path, settings: dict[str, Any], engine: str) -> Outcome:
    metrics = read_metrics(folder)
    if metrics is None or metrics["status"] == "running":
        return Outcome(
            error=f"The run is unfinished or was stopped early. {metrics['unfinished_because'] if metrics else ''}"
        )
    write_metrics(folder, metrics | {"engine": engine})
    (folder / CONFIG_FILE).write_text(yaml.safe_dump(settings, sort_keys=False))
    return Outcome.of_folder(identity_of(metrics), folder)
