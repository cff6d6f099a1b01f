"""Finding what is wrong with a config before the run has a folder."""

from itertools import pairwise

import torch
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from stabgap_pl.core.model_state import eval_mode
from stabgap_pl.errors import InputError, as_input_error
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.integrations.lightning.internals import overrides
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
    classifier, stream = experiment.classifier, experiment.stream
    (_check_stream if stream else _check_own_data)(experiment)
    experiment.evaluation.prepare_fit(experiment.trainer)
    if classifier is not None:
        if classifier.method_hooks is not None:
            classifier.method_hooks.check(experiment.trainer, experiment.datamodule)
        check_network(experiment)
        check_schedule(experiment, classifier)


def check_network(experiment: Experiment) -> None:
    classifier, stream = experiment.classifier, experiment.stream
    if classifier is None or stream is None:
        return
    if classifier.method_hooks is not None:
        with as_input_error("model.method"):
            classifier.method_hooks.set_up_method()
    network, images = classifier.network, torch.zeros(2, *stream.image_shape)
    subject = f"model.network cannot take images of shape {tuple(images.shape[1:])}"
    with as_input_error(subject), eval_mode(network), torch.no_grad():
        logits = network(images)
    if not isinstance(logits, torch.Tensor) or logits.ndim != 2 or logits.shape[1] < stream.num_classes:
        got = tuple(logits.shape[1:]) if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise InputError(f"model.network must return {stream.num_classes} logits for each image, but returns {got}.")


def _check_stream(experiment: Experiment) -> None:
    stream, given = experiment.stream, experiment.settings["trainer"]
    assert stream is not None
    for key, harmless in _EPOCH_SETTINGS.items():
        if given[key] not in harmless:
            raise InputError(
                f"trainer.{key} does not apply: each task lasts for data.steps_per_task or data.epochs_per_task. "
                "trainer.max_steps and trainer.max_time stop a run early, to be resumed."
            )
    if overrides(experiment.model, "train_dataloader"):
        raise InputError("The module's own loaders would go unused. Put them in a datamodule, under data.class_path.")
    stream.check_batches(experiment.trainer)
    done, limit = experiment.saved_run.step if experiment.saved_run else 0, experiment.trainer.max_steps
    if given["max_time"] and not Timer(experiment.config_init["trainer"]["max_time"]).time_remaining():
        raise InputError(f"trainer.max_time is {given['max_time']}, which leaves no time to train.")
    if limit <= done and limit < stream.planned_updates:
        raise InputError(f"trainer.max_steps is {limit}, and {done} steps are done. Set it to -1 to finish the run.")


def _check_own_data(experiment: Experiment) -> None:
    data, given = experiment.datamodule, experiment.settings["trainer"]
    if given["max_epochs"] is None and given["max_steps"] == -1:
        raise InputError(
            "With your own datamodule, trainer.max_epochs or trainer.max_steps must say when the run ends."
        )
    if experiment.saved_run and experiment.saved_run.is_mid_epoch:
        raise InputError(
            f"{experiment.saved_run.path} is from the middle of an epoch, whose loader Lightning would start again. "
            "Resume from the run's checkpoints/last.ckpt."
        )
    if given["max_time"]:
        raise InputError("With your own datamodule, a run that trainer.max_time cut short would pass for finished.")
    if not (
        hasattr(data, "eval_dataloader") or overrides(data, "test_dataloader") or overrides(data, "val_dataloader")
    ):
        raise InputError(f"{type(data).__name__} needs a test_dataloader() that returns a loader for each task.")


def check_schedule(experiment: Experiment, model: Classifier) -> None:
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
    if (stream := experiment.stream) is None:
        return
    ends = stream.planned_task_ends if experiment.settings["scheduler_reset"]["enabled"] else [stream.planned_updates]
    steps = max(end - start for start, end in pairwise([0, *ends]))
    if isinstance(scheduler, OneCycleLR) and scheduler.total_steps < steps:
        raise InputError(f"model.lr_scheduler ends after {scheduler.total_steps} steps, but has to last for {steps}.")
    if isinstance(scheduler, ReduceLROnPlateau):
        _check_monitor(experiment, model.monitor, scheduler.mode, stream.num_tasks)


def _check_monitor(experiment: Experiment, monitor: str, mode: str, num_tasks: int) -> None:
    options = experiment.evaluation.options
    modes = {TRAIN_LOSS: "min"} | {
        f"{observer.measure.name}/{name}": "max" if observer.measure.higher_is_better else "min"
        for observer in options.observers().values()
        for name in ("current_task", "seen_tasks", *default_task_names(1 if options.seen_only else num_tasks))
    }
    if monitor not in modes and not experiment.settings["trainer"]["callbacks"]:  # those may log more
        raise InputError(f"model.monitor is {monitor!r}; the logged metrics are {', '.join(list(modes)[:8])}.")
    if modes.get(monitor, mode) != mode:
        raise InputError(f"model.monitor is {monitor}, so model.lr_scheduler.init_args.mode must be {modes[monitor]}.")
