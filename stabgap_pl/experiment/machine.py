"""Where a run trains: its device, and its place in a cluster's job."""

import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from stabgap_pl.integrations.lightning.internals import ignore_requeue_checkpoints


def automatic_accelerator() -> str:
    """Lightning's `auto` would also take Apple's GPUs, whose results do not repeat."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def trainer_arguments(given: Mapping[str, Any], is_alone: bool) -> dict[str, Any]:
    """What replaces the `given` arguments. A run that `is_alone`, or has one device, is no rank of a larger job."""
    arguments: dict[str, Any] = {}
    if given["accelerator"] == "auto":
        arguments["accelerator"] = automatic_accelerator()
    if given["deterministic"] is None and not given["benchmark"]:
        arguments["deterministic"] = "warn"
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    plugins = given["plugins"] if isinstance(given["plugins"], list) else [*filter(None, [given["plugins"]])]
    others = [plugin for plugin in plugins if not isinstance(plugin, ClusterEnvironment)]
    devices = len(given["devices"]) if isinstance(given["devices"], list) else given["devices"]
    if is_alone or (str(devices) == "1" and given["num_nodes"] == 1):
        arguments["plugins"] = [*others, LightningEnvironment()]
    elif others == plugins and SLURMEnvironment.detect():
        arguments["plugins"] = [*others, SLURMEnvironment(auto_requeue=False)]
    return arguments


def settle(trainer: Trainer) -> None:
    ignore_requeue_checkpoints(trainer)
    if trainer.world_size == 1:  # Lightning takes the rank from the job's variables on import
        rank_zero_only.rank = 0  # type: ignore[attr-defined]


@contextmanager
def stopping_on_slurms_warning() -> Iterator[None]:
    """Slurm announces a job's end with SIGUSR1. As after SIGTERM, the run saves its checkpoint and stops."""
    if not SLURMEnvironment.detect():
        yield
        return
    earlier = signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, earlier)
