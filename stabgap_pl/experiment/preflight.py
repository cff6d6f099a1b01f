"""Finding what is wrong with a config before the run has a folder."""

import torch
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from stabgap_pl.core.model_state import eval_mode
from stabgap_pl.errors import InputError
from stabgap_pl.experiment.cli import Experiment, as_input_error
from stabgap_pl.metrics.curves import default_task_names
from stabgap_pl.recipes.classifier import TRAIN_LOSS, Classifier

# Trainer settings that mean nothing for one stream of steps, with the values that say so.
_EPOCH_SETTINGS = {
    "max_epochs": (None, 1, -1),
    "min_epochs": (None, 0),
    "min_steps": (None, 0),
    "limit_train_batches": (None,),
    "overfit_batches": (0,),
}


def check_fit(experiment: Experiment) -> None:
    for key, harmless in _EPOCH_SETTINGS.items():
        if experiment.settings["trainer"][key] not in harmless:
            raise InputError(
                f"trainer.{key} does not apply: a run's length is data.steps_per_task for each task. "
                "trainer.max_steps and trainer.max_time stop it early, to be resumed."
            )
    experiment.datamodule.check_batches(experiment.trainer)
    experiment.evaluation.prepare_fit(experiment.trainer)
    _check_limits(experiment)
    check_network(experiment)
    check_schedule(experiment, experiment.model)


def check_network(experiment: Experiment) -> None:
    network, images = experiment.model.network, torch.zeros(2, *experiment.datamodule.image_shape)
    subject = f"model.network cannot take images of shape {tuple(images.shape[1:])}"
    with as_input_error(subject), eval_mode(network), torch.no_grad():
        logits = network(images)
    classes = experiment.datamodule.num_classes
    if not isinstance(logits, torch.Tensor) or logits.ndim != 2 or logits.shape[1] < classes:
        got = tuple(logits.shape[1:]) if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise InputError(f"model.network must return {classes} logits for each image, but returns {got}.")


def _check_limits(experiment: Experiment) -> None:
    saved, limit = experiment.saved_run, experiment.trainer.max_steps
    done, time_limit = saved.step if saved else 0, experiment.settings["trainer"]["max_time"]
    if time_limit and not Timer(experiment.config_init["trainer"]["max_time"]).time_remaining():
        raise InputError(f"trainer.max_time is {time_limit}, which leaves no time to train.")
    if limit <= done and limit < experiment.datamodule.planned_updates:
        raise InputError(f"trainer.max_steps is {limit}, and {done} steps are done. Set it to -1 to finish the run.")


def check_schedule(experiment: Experiment, model: Classifier) -> None:
    data = experiment.datamodule
    with as_input_error("model.optimizer"):
        optimizer = model.make_optimizer(model.parameters())
        momentum = optimizer.param_groups[0].get("momentum")
    if model.make_scheduler is None:
        return
    with as_input_error("model.lr_scheduler"):
        scheduler = model.make_scheduler(optimizer)
    if momentum == 0 and optimizer.param_groups[0]["momentum"] != 0:
        rank_zero_warn(
            f"{type(scheduler).__name__} adds momentum to this optimizer. "
            "For plain SGD, as in the thesis, set model.lr_scheduler.init_args.cycle_momentum to false."
        )
    steps = data.steps_per_task if experiment.settings["scheduler_reset"]["enabled"] else data.planned_updates
    if isinstance(scheduler, OneCycleLR) and scheduler.total_steps < steps:
        raise InputError(f"model.lr_scheduler ends after {scheduler.total_steps} steps, but has to last for {steps}.")
    if isinstance(scheduler, ReduceLROnPlateau):
        _check_monitor(experiment, scheduler.mode)


def _check_monitor(experiment: Experiment, mode: str) -> None:
    tasks = default_task_names(1 if experiment.evaluation.options.seen_only else experiment.datamodule.num_tasks)
    modes = {TRAIN_LOSS: "min"} | {f"accuracy/{name}": "max" for name in ("current_task", "seen_tasks", *tasks)}
    monitor = experiment.model.monitor
    if monitor not in modes and not experiment.settings["trainer"]["callbacks"]:  # those may log more
        raise InputError(f"model.monitor is {monitor!r}; the logged metrics are {', '.join(list(modes)[:8])}.")
    if modes.get(monitor, mode) != mode:
        raise InputError(f"model.monitor is {monitor}, so model.lr_scheduler.init_args.mode must be {modes[monitor]}.")
