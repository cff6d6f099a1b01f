"""`stabgap fit`: one run, from its folder to its figure."""

import signal
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from stabgap_pl.core.checks import describe_device
from stabgap_pl.errors import InputError
from stabgap_pl.experiment.checkpoints import LAST_CHECKPOINT
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.experiment.folders import open_folder
from stabgap_pl.experiment.machine import stopping_on_slurms_warning
from stabgap_pl.experiment.preflight import check_fit
from stabgap_pl.integrations.lightning.host import is_smoke_test
from stabgap_pl.metrics.registry import RUN_METRICS
from stabgap_pl.report.run_text import summary_text
from stabgap_pl.storage.escaping import for_shell
from stabgap_pl.storage.identity import setting_of_config

_MOST_GAPS_PRINTED = 10
_say = rank_zero_only(print)


def fit(args: list[str]) -> int:
    experiment = Experiment("fit", args)
    check_fit(experiment)
    folder = open_folder(experiment)
    _say(f"Device: {describe_device(experiment.trainer.strategy.root_device)}")
    _say(f"Run folder: {for_shell(folder)}\nLive curves: stabgap board {for_shell(folder.parent)}", flush=True)
    try:
        with stopping_on_slurms_warning():
            train(experiment)
    except SystemExit:  # how Lightning leaves after a signal, with code 0 for SIGTERM
        _say(f"Interrupted. {_how_to_resume(folder)}")
        return 128 + (signal.SIGTERM if experiment.trainer.received_sigterm else signal.SIGINT)
    if is_smoke_test(experiment.trainer):
        _say("The fast_dev_run went through. It records nothing.")
    elif experiment.evaluation.directory is None and experiment.trainer.is_global_zero:
        _say("Training was stopped before its first step, so there are no curves.")
    elif experiment.trainer.is_global_zero:
        _present(experiment, folder)
    return 0


def train(experiment: Experiment) -> None:
    ckpt_path = experiment.saved_run.path if experiment.saved_run else None
    if ckpt_path:  # Lightning would load float64 weights into float32 ones, and only then convert those
        experiment.trainer.precision_plugin.convert_module(experiment.model)
    with warnings.catch_warnings():
        # Lightning cannot see that the stream resumes exactly, that every step is logged, or its own use of torch.
        for message in ("You're resuming from a checkpoint", "The number of training batches", ".*LeafSpec"):
            warnings.filterwarnings("ignore", message)
        try:
            experiment.trainer.fit(experiment.model, datamodule=experiment.datamodule, ckpt_path=ckpt_path)
        except RuntimeError as error:
            if ckpt_path and not experiment.trainer.global_step and "in loading state_dict" in str(error):
                raise InputError(f"{ckpt_path} does not fit the model: {' '.join(str(error).split()):.300}") from error
            raise


def _present(experiment: Experiment, folder: Path) -> None:
    from stabgap_pl.report.plots.run import save_run_figure  # late, so that errors and --help do not wait for it

    summary = experiment.gaps.summary
    _log_hyperparameters(experiment, summary)
    save_run_figure(experiment.evaluation.curves, summary["gaps"], folder / "curves.png")
    if experiment.average.decay is not None and summary["status"] != "diverged":
        with experiment.average.applied(experiment.model):
            network = experiment.classifier.network if experiment.classifier else experiment.model
            torch.save(network.state_dict(), folder / "averaged_network.pt")
    print(f"\n{summary_text(summary, _MOST_GAPS_PRINTED)}")
    if summary["status"] == "running" and experiment.stream:
        print(_how_to_resume(folder))
    print(f"\ncurves.png, curves.csv, metrics.json and config.yaml are in {for_shell(folder)}")


def _log_hyperparameters(experiment: Experiment, summary: dict[str, Any]) -> None:
    settings: dict[str, Any] = setting_of_config(experiment.settings)
    parameters = {key.replace(".init_args", ""): value for key, value in settings.items()}
    parameters["Seed"] = experiment.settings["seed_everything"]  # the tab opens with five columns; capitals sort first
    if "model.optimizer.class_path" in settings:
        parameters |= {
            "LR": settings.get("model.optimizer.init_args.lr"),
            "Optimizer": settings["model.optimizer.class_path"].rpartition(".")[2],
            "Schedule": settings.get("model.lr_scheduler.class_path", "constant").rpartition(".")[2],
        }
    metrics = {f"hparams/{name}": summary[name] for name in RUN_METRICS if summary[name] is not None}
    for logger in experiment.trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.log_hyperparams(parameters, metrics, experiment.evaluation.monitor.record.step)
            # The logger wrote this file while it had nothing to put in it; finalising writes it anew.
            Path(logger.log_dir, logger.NAME_HPARAMS_FILE).unlink(missing_ok=True)
        else:
            logger.log_hyperparams(parameters)
        logger.finalize("success")


def _how_to_resume(folder: Path) -> str:
    if not (folder / LAST_CHECKPOINT).exists():
        return "There is no checkpoint to resume from."
    return f"To go on: stabgap fit --ckpt_path {for_shell(folder / LAST_CHECKPOINT)}"
