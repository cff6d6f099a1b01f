"""The `version_N` folder of a `stabgap fit`."""

import re
import shutil
from itertools import count
from pathlib import Path

import yaml
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from stabgap_pl.errors import InputError
from stabgap_pl.experiment.checkpoints import LAST_CHECKPOINT
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.run_files import CONFIG_FILE, replacing

_LOGS = "lightning_logs"


def open_folder(experiment: Experiment) -> Path:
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
