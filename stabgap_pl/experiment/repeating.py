"""Making runs of `stabgap fit` again, with probes."""

import shutil
from pathlib import Path
from typing import Any

import torch

from stabgap_pl.core.probes.base import ProbeError
from stabgap_pl.core.probes.choices import ALL
from stabgap_pl.errors import InputError
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.fit import train
from stabgap_pl.experiment.preflight import check_fit
from stabgap_pl.report.groups import Run
from stabgap_pl.storage.escaping import for_shell
from stabgap_pl.storage.files import CONFIG_FILE
from stabgap_pl.storage.identity import digest, for_any_torch


def repeat_with_probes(runs: list[Run], configs: list[dict[str, Any]], store: Path) -> tuple[list[Path], list[str]]:
    """The folders of the repeats, within `store`, and a note on each probe that refused the model."""
    probes, notes = [*ALL], list[str]()
    while True:
        try:
            return [_repeat(run, config, probes, store) for run, config in zip(runs, configs, strict=True)], notes
        except ProbeError as error:
            probes.remove(error.name)
            if not probes:
                raise
            notes.append(f"{error} It is left out. To give it arguments, train the run with eval.probes.")


def _repeat(run: Run, config: dict[str, Any], probes: list[str], store: Path) -> Path:
    """One that is there already is used, unless the code has been edited."""
    folder, metrics = run.folder, run.metrics
    environment = metrics.get("environment") or {}
    if environment.get("processes", 1) > 1:
        raise InputError(
            f"{folder} was trained in several processes. Repeat it yourself, and explain the result: "
            f"stabgap fit --config {for_shell(folder / CONFIG_FILE)} --eval.probes all"
        )
    arguments = [f"--eval.probes=[{','.join(probes)}]", "--trainer.max_time=null", "--trainer.profiler=null"]
    arguments += ["--eval.record_raw=true"] if metrics.get("averaging") else []  # the weights that the probes see
    arguments += [f"--threads={environment['threads']}"] if "threads" in environment else []  # rounding depends on it
    if str(environment.get("device")).startswith("cpu") or not torch.cuda.is_available():
        arguments += ["--trainer.accelerator=cpu", "--trainer.devices=1"]
    experiment = Experiment("fit", arguments, for_any_torch(config), headless=True)
    check_fit(experiment)
    repeat = store / digest([experiment.settings, experiment.setting, metrics["run_id"]])
    if not repeat.exists():
        partial = repeat.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        print(f"Repeating {for_shell(folder)} with {', '.join(probes)}.", flush=True)
        experiment.evaluation.options.dirpath = partial
        train(experiment)
        partial.rename(repeat)
    return repeat
