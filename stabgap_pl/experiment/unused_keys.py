"""The keys that a config's other values leave without effect."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stabgap_pl.data.sources import image_folder
from stabgap_pl.recipes.classifier import Classifier
from stabgap_pl.storage.configs import flatten


def unused_keys(config: Mapping[str, Any], model: Classifier | None) -> dict[str, str]:
    """Why each has no effect, by its name without `init_args`. Nothing is known of the user's own classes."""
    flat = {key.replace(".init_args", ""): value for key, value in flatten(config).items()}
    is_unused = {
        ("eval.dense_steps", "eval.every_n_steps is 1"): flat["eval.every_n_steps"] == 1,
        ("eval.resample", "eval.num_samples is null"): flat["eval.num_samples"] is None,
        **({} if "data.class_path" in flat else _of_the_stream(flat)),
        **({} if model is None else _of_the_schedule(flat, model)),
    }
    return dict(pair for pair, holds in is_unused.items() if holds)


def _of_the_stream(flat: Mapping[str, Any]) -> dict[tuple[str, str], bool]:
    replay, splits_classes = flat["data.replay"], flat["data.task_type"] == "class_split"
    return {
        ("data.buffer_size", "data.replay is not buffer"): replay != "buffer",
        ("data.buffer_type", "data.replay is not buffer"): replay != "buffer",
        ("data.replay_ratio", "data.replay is none"): replay == "none",
        ("data.grow_batch", "data.replay is none"): replay == "none",
        ("data.grow_batch", "data.replay_ratio is given"): flat["data.replay_ratio"] is not None,
        ("data.steps_per_task", "data.epochs_per_task is given"): flat["data.epochs_per_task"] is not None,
        ("data.shuffle_classes", "data.task_type is not class_split"): not splits_classes,
        ("eval.task_incremental", "every task has all classes"): not splits_classes,
        ("data.image_size", "data.dataset is no folder"): not image_folder(flat["data.dataset"], Path.cwd()),
        ("data.rotations", "data.num_tasks is given, and the tasks are not rotated"): (
            flat["data.task_type"] != "rotated" and flat["data.num_tasks"] is not None
        ),
    }


def _of_the_schedule(flat: Mapping[str, Any], model: Classifier) -> dict[tuple[str, str], bool]:
    replaced, watches = _what_the_scheduler_does(model)
    is_cyclic = str(flat.get("model.lr_scheduler.class_path")).endswith(".CyclicLR")
    return {
        ("model.monitor", "the scheduler watches nothing"): not watches,
        ("model.lr_scheduler.gamma", "CyclicLR's mode is not exp_range"): (
            is_cyclic and flat["model.lr_scheduler.mode"] != "exp_range"
        ),
        ("scheduler_reset.enabled", "there is no scheduler"): model.make_scheduler is None,
        **{(f"model.optimizer.{key}", "model.lr_scheduler replaces it with its own"): True for key in replaced},
    }


def _what_the_scheduler_does(model: Classifier) -> tuple[list[str], bool]:
    """The optimizer's values that it overwrites, and whether it watches a metric."""
    if model.make_scheduler is not None:
        with suppress(Exception):  # a scheduler may not take NaN, or an optimizer a stand-in for the weights
            optimizer = model.make_optimizer([torch.zeros(1, 1, requires_grad=True)])
            group = optimizer.param_groups[0]
            keys = group.keys() & {"lr", "momentum"}
            group.update(dict.fromkeys(keys, math.nan))  # whatever is computed from them stays NaN
            scheduler = model.make_scheduler(optimizer)
            kept = {key for key in keys if math.isnan(group[key] + group.get(f"initial_{key}", 0))}
            return sorted(keys - kept), isinstance(scheduler, ReduceLROnPlateau)
    return [], model.make_scheduler is not None
