"""`stabgap fit`: one run, from its folder to its figure."""

import re
import shlex
import shutil
import signal
import warnings
from itertools import count
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from stabgap_pl.config_files import result_settings
from stabgap_pl.errors import InputError
from stabgap_pl.experiment.checkpoints import LAST_CHECKPOINT
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.preflight import check_fit
from stabgap_pl.metrics.summary import RUN_METRICS
from stabgap_pl.run_files import CONFIG_FILE, replacing
from stabgap_pl.tables import summary_text

_LOGS = "lightning_logs"
_MOST_GAPS_PRINTED = 10
_say = rank_zero_only(print)


def fit(args: list[str]) -> int:
    experiment = Experiment("fit", args)
    check_fit(experiment)
    folder = _open_folder(experiment)
    _say(f"Run folder: {_for_shell(folder)}\nLive curves: stabgap board {_for_shell(folder.parent)}", flush=True)
    try:
        train(experiment)
    except SystemExit:  # how Lightning leaves after a signal, with code 0 for SIGTERM
        _say(f"Interrupted. {_how_to_resume(folder)}")
        return 128 + (signal.SIGTERM if experiment.trainer.received_sigterm else signal.SIGINT)
    if experiment.trainer.is_global_zero:
        _present(experiment, folder)
    return 0


def train(experiment: Experiment) -> None:
    ckpt_path = experiment.saved_run.path if experiment.saved_run else None
    with warnings.catch_warnings():
        # Lightning cannot see that the stream resumes exactly, that every step is logged, or its own use of torch.
        for message in ("You're resuming from a checkpoint", "The number of training batches", ".*LeafSpec"):
            warnings.filterwarnings("ignore", message)
        experiment.trainer.fit(
            experiment.model, datamodule=experiment.datamodule, ckpt_path=ckpt_path, weights_only=True
        )


def _open_folder(experiment: Experiment) -> Path:
    """Give the run its folder. A resumed run gets a new one too, so nothing is ever overwritten."""
    trainer = experiment.trainer
    if "://" in trainer.default_root_dir:
        raise InputError(f"trainer.default_root_dir must be a local folder, got {trainer.default_root_dir}.")
    folder = logs = Path(trainer.default_root_dir, _LOGS).absolute()
    if getattr(rank_zero_only, "rank", 0) == 0:  # the Trainer does not know its rank yet
        folder = _new_version(logs)
        (folder / CONFIG_FILE).write_text(yaml.safe_dump(experiment.settings, sort_keys=False))
        if experiment.saved_run is not None and trainer.checkpoint_callbacks:
            (folder / LAST_CHECKPOINT).parent.mkdir()
            with replacing(folder / LAST_CHECKPOINT) as partial:
                shutil.copyfile(experiment.saved_run.path, partial)
    experiment.evaluation.dirpath = folder
    experiment.last_checkpoint.save_to(folder / LAST_CHECKPOINT, experiment.evaluation)
    if experiment.uses_default_logger:
        trainer.loggers = [TensorBoardLogger(logs.parent, _LOGS, folder.name, default_hp_metric=False)]
    return folder


def _new_version(logs: Path) -> Path:
    try:
        logs.mkdir(parents=True, exist_ok=True)
        taken = [int(found[1]) for path in logs.iterdir() if (found := re.fullmatch(r"version_(\d+)", path.name))]
        versions = (logs / f"version_{number}" for number in count(max(taken, default=-1) + 1))
        return next(filter(_created, versions))
    except OSError as error:
        raise InputError(f"Cannot write to {logs}: {error.strerror}. Set trainer.default_root_dir.") from error


def _created(folder: Path) -> bool:
    """Only one of several runs that start together can create a folder."""
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _present(experiment: Experiment, folder: Path) -> None:
    from stabgap_pl.plots.run import save_run_figure  # late, so that errors and --help do not wait for it

    summary = experiment.gaps.summary
    _log_hyperparameters(experiment, summary)
    save_run_figure(experiment.evaluation.curves, summary["gaps"], folder / "curves.png")
    if experiment.average.decay is not None and summary["status"] != "diverged":
        with experiment.average.applied(experiment.model):
            torch.save(experiment.model.network.state_dict(), folder / "averaged_network.pt")
    print(f"\n{summary_text(summary, _MOST_GAPS_PRINTED)}")
    if summary["status"] == "running":
        print(_how_to_resume(folder))
    print(f"\ncurves.png, curves.csv, metrics.json and config.yaml are in {_for_shell(folder)}")


def _log_hyperparameters(experiment: Experiment, summary: dict[str, Any]) -> None:
    settings = result_settings(experiment.settings)
    parameters = {key.replace(".init_args", ""): value for key, value in settings.items() if value is not None}
    parameters |= {  # the tab opens with the first five columns, and capitals sort first
        "LR": settings.get("model.optimizer.init_args.lr"),
        "Optimizer": settings.get("model.optimizer.class_path", "").rpartition(".")[2],
        "Schedule": settings.get("model.lr_scheduler.class_path", "constant").rpartition(".")[2],
        "Seed": parameters.pop("seed_everything"),
    }
    metrics = {f"hparams/{name}": summary[name] for name in RUN_METRICS if summary[name] is not None}
    for logger in experiment.trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.log_hyperparams(parameters, metrics, experiment.evaluation.record.step)
            # The logger wrote this file while it had nothing to put in it; finalising writes it anew.
            Path(logger.log_dir, logger.NAME_HPARAMS_FILE).unlink(missing_ok=True)
        else:
            logger.log_hyperparams(parameters)
        logger.finalize("success")


def _how_to_resume(folder: Path) -> str:
    if not (folder / LAST_CHECKPOINT).exists():
        return "There is no checkpoint to resume from."
    return f"To go on: stabgap fit --ckpt_path {_for_shell(folder / LAST_CHECKPOINT)}"


def _for_shell(path: Path) -> str:
    short = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return shlex.quote(str(path if str(short).startswith("-") else short))
