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


def unused_keys(config: Mapping[str, Any], model: Classifier) -> dict[str, str]:
    """Why each has no effect, by its name without `init_args`."""
    flat = {key.replace(".init_args", ""): value for key, value in flatten(config).items()}
    replaced, watches = _what_the_scheduler_does(model)
    is_cyclic = str(flat.get("model.lr_scheduler.class_path")).endswith(".CyclicLR")
    is_unused = {
        ("data.buffer_size", "data.replay is not buffer"): flat["data.replay"] != "buffer",
        ("data.grow_batch", "data.replay is none"): flat["data.replay"] == "none",
        ("data.image_size", "data.dataset is no folder"): not image_folder(flat["data.dataset"], Path.cwd()),
        ("data.rotations", "data.num_tasks is given, and the tasks are not rotated"): (
            flat["data.task_type"] != "rotated" and flat["data.num_tasks"] is not None
        ),
        ("eval.dense_steps", "eval.every_n_steps is 1"): flat["eval.every_n_steps"] == 1,
        ("eval.resample", "eval.num_samples is null"): flat["eval.num_samples"] is None,
        ("model.monitor", "the scheduler watches nothing"): not watches,
        ("model.lr_scheduler.gamma", "CyclicLR's mode is not exp_range"): (
            is_cyclic and flat["model.lr_scheduler.mode"] != "exp_range"
        ),
        ("scheduler_reset.enabled", "there is no scheduler"): model.make_scheduler is None,
    }
    return dict(pair for pair, holds in is_unused.items() if holds) | {
        f"model.optimizer.{key}": "model.lr_scheduler replaces it with values of its own" for key in replaced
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
