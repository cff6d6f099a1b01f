"""Checkpoints from which a run goes on exactly as if it had not stopped."""

import warnings
from argparse import Namespace
from collections import deque
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from stabgap_pl.core import random_state
from stabgap_pl.errors import InputError
from stabgap_pl.integrations.lightning.evaluation import PerIterationEvalCallback
from stabgap_pl.integrations.lightning.internals import after_epoch_schedulers, after_step_schedulers
from stabgap_pl.limits import check_count
from stabgap_pl.storage import formats
from stabgap_pl.storage.files import current, replacing
from stabgap_pl.storage.identity import CONTENT_OF, contents_of, differing_keys, for_any_torch, setting_of_config
from stabgap_pl.storage.schemas import FitState, Setting

LAST_CHECKPOINT = Path("checkpoints", "last.ckpt")
_KEY = "stabgap"
_SEED = "seed_everything"


@dataclass(frozen=True)
class SavedRun:
    """What a checkpoint says of the run it is from."""

    path: Path
    config: dict[str, Any]
    contents: dict[str, str]
    step: int
    is_mid_epoch: bool

    @classmethod
    def read(cls, path: Path) -> SavedRun:
        path = current(path)
        if not path.is_file():
            raise InputError(f"There is no checkpoint file {path}. A run keeps one in <folder>/{LAST_CHECKPOINT}.")
        try:
            obstacle = _what_cannot_be_loaded(path)
            checkpoint = obstacle or torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises many kinds for a damaged file
            raise InputError(f"Cannot read {path}: it is truncated, damaged or not a checkpoint.") from error
        if obstacle:
            raise InputError(obstacle)
        if not isinstance(checkpoint, dict) or _KEY not in checkpoint:
            raise InputError(f"{path} is not a checkpoint of `stabgap fit`.")
        state = formats.FIT.read(checkpoint[_KEY], path)
        return cls(
            path, for_any_torch(state["config"]), state["contents"], checkpoint["global_step"], state["is_mid_epoch"]
        )

    def defaults(self, keep_callbacks: bool) -> dict[str, Any]:
        """The config, less what only told the last process when to stop, and what only another Lightning has."""
        dropped = {"max_time"} | (set() if keep_callbacks else {"callbacks"})
        dropped |= set() if "class_path" in self.config["data"] else {"max_steps"}
        kept = signature(Trainer).parameters.keys() - dropped
        trainer = {key: value for key, value in self.config["trainer"].items() if key in kept}
        return self.config | {"trainer": trainer, "checkpoint": self.config["checkpoint"] | {"allow_edits": False}}

    def continued_as(self, setting: Setting, allow_edits: bool) -> Setting:
        """The setting of the whole run. After an edit it has both digests, so it is no run of either version."""
        now = contents_of(setting)
        edited = [key for key, saved in self.contents.items() if now.get(key) != saved.rpartition("+")[2]]
        if edited and not allow_edits:
            raise InputError(
                f"{edited[0].removeprefix(CONTENT_OF)} has been edited since {self.path} was trained. Undo that, or "
                "pass --checkpoint.allow_edits true to go on as a run of both versions."
            )
        return {**setting, **self.contents, **{key: f"{self.contents[key]}+{now.get(key)}" for key in edited}}

    def refuse_changes(self, config: dict[str, Any], keys: tuple[str, ...] = ("",), but: tuple[str, ...] = ()) -> None:
        """Of the keys that start with one of `keys`, and with none of `but`."""
        saved, now = (setting_of_config(one) | {_SEED: one[_SEED]} for one in (self.config, config))
        changed = [key for key in differing_keys(saved, now) if key.startswith(keys) and not key.startswith(but)]
        if changed:
            key = changed[0]
            more = f" ({len(changed) - 1} more keys differ)" if changed[1:] else ""
            raise InputError(
                f"{key} is {now.get(key)!s:.200}, but {self.path} was trained with {saved.get(key)!s:.200}{more}. "
                "With --ckpt_path alone, the checkpoint's own config is used."
            )


class ExactResume(Callback):
    """Adds to every checkpoint the config, the global random state that dropout draws from, and what is frozen."""

    def __init__(self, config: dict[str, Any], setting: Setting) -> None:
        self._config, self._contents = config, contents_of(setting)
        self._loaded: FitState | None = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        in_eval_mode = [name for name, module in pl_module.named_modules() if not module.training]
        state: FitState = {
            "config": self._config,
            "contents": self._contents,
            "random_state": random_state.capture(pl_module.device),
            "frozen": [name for name, weights in pl_module.named_parameters() if not weights.requires_grad],
            "in_eval_mode": in_eval_mode if trainer.training else None,
            "is_mid_epoch": not trainer.is_last_batch and trainer.global_step != trainer.max_steps,
        }
        checkpoint[_KEY] = formats.FIT.stamped(state)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._loaded = formats.FIT.read(checkpoint[_KEY], "The checkpoint")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (state := self._loaded) is None:
            return
        random_state.restore(state["random_state"], pl_module.device)
        if state["frozen"] is not None:
            for name, weights in pl_module.named_parameters():
                weights.requires_grad_(name not in state["frozen"])
        if state["in_eval_mode"] is not None:
            for name, module in pl_module.named_modules():
                module.training = name not in state["in_eval_mode"]


class LastCheckpoint(Checkpoint):
    """Keep checkpoints/last.ckpt up to date, from which --ckpt_path resumes exactly.

    Args:
        every_n_steps: The most steps that a kill can cost.
        allow_edits: Resume although code or data that the config names has been edited since the checkpoint.
    """

    def __init__(self, every_n_steps: int = 100, allow_edits: bool = False) -> None:
        check_count("checkpoint.every_n_steps", every_n_steps)
        self.every_n_steps, self.allow_edits = every_n_steps, allow_edits
        #: Lightning cannot take up an ordinary loader in the middle of an epoch.
        self.waits_for_epoch_end = False
        self._step_before_batch, self._has_saved = 0, False

    def save_to(self, path: Path, evaluation: PerIterationEvalCallback) -> None:
        self._path, self._evaluation = path, evaluation

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self.waits_for_epoch_end:
            after_step_schedulers(trainer, lambda: self._save_if_due(trainer))

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.waits_for_epoch_end and not self._evaluation.monitor.diverged:
            after_epoch_schedulers(trainer, lambda: self._save(trainer))

    def _save_if_due(self, trainer: Trainer) -> None:
        # Only here is the state whole: an exception may fall between the optimizer and the scheduler.
        step = trainer.global_step
        # Saving is collective, and a signal reaches the processes at different steps.
        stopping = trainer.should_stop or (trainer.received_sigterm and trainer.world_size == 1)
        is_due = stopping or step in (1, trainer.max_steps) or step % self.every_n_steps == 0
        if is_due and step > self._step_before_batch and not self._evaluation.monitor.diverged:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            with replacing(self._path) as partial:
                trainer.save_checkpoint(partial, weights_only=False)
            if not self._has_saved and (obstacle := _what_cannot_be_loaded(current(self._path))):
                warnings.warn(f"This run will not be able to resume. {obstacle}", stacklevel=1)
            self._has_saved = True
        else:
            trainer.save_checkpoint(self._path, weights_only=False)  # takes part, but writes nothing


def _what_cannot_be_loaded(path: Path) -> str | None:
    """Only plain data is loaded. That takes in what schedulers, callbacks and hyperparameters commonly hold."""
    numbers = [type(np.dtype(code)) for code in np.typecodes["AllFloat"] + np.typecodes["AllInteger"] + "?"]
    arrays: list[Any] = [np.dtype, np.ndarray, np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    torch.serialization.add_safe_globals([*numbers, *arrays, type(Path()), Namespace, deque, range])
    if found := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        return (
            f"{path} holds a {min(found)}, which is not safe to load. Keep to tensors, numbers, text, lists and dicts "
            "in state_dict() and in save_hyperparameters()."
        )
    return None
