"""Making a run of `stabgap fit` again, with all the probes."""

import shutil
from pathlib import Path
from typing import Any

import torch

from stabgap_pl.errors import InputError
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.fit import train
from stabgap_pl.experiment.preflight import check_fit
from stabgap_pl.storage.escaping import for_shell
from stabgap_pl.storage.files import CONFIG_FILE
from stabgap_pl.storage.identity import digest, for_any_torch


def repeat_with_probes(folder: Path, config: dict[str, Any], metrics: dict[str, Any], store: Path) -> Path:
    """The folder of the repeat, within `store`. One that is there already is used, unless the code has been edited."""
    environment = metrics.get("environment") or {}
    if environment.get("processes", 1) > 1:
        raise InputError(
            f"{folder} was trained in several processes. Repeat it yourself, and explain the result: "
            f"stabgap fit --config {for_shell(folder / CONFIG_FILE)} --eval.probes all"
        )
    arguments = ["--eval.probes=all", "--trainer.max_time=null", "--trainer.profiler=null"]
    arguments += [f"--threads={environment['threads']}"] if "threads" in environment else []  # rounding depends on it
    if str(environment.get("device")).startswith("cpu") or not torch.cuda.is_available():
        arguments += ["--trainer.accelerator=cpu", "--trainer.devices=1"]
    experiment = Experiment("fit", arguments, for_any_torch(config), headless=True)
    check_fit(experiment)
    repeat = store / digest([experiment.settings, experiment.setting, metrics["run_id"]])
    if not repeat.exists():
        partial = repeat.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        print(f"Repeating {for_shell(folder)} with all five probes.", flush=True)
        experiment.evaluation.options.dirpath = partial
        train(experiment)
        partial.rename(repeat)
    return repeat
