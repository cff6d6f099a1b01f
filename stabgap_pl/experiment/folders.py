"""The `version_N` folder of a `stabgap fit`."""

import shutil
from pathlib import Path

import yaml
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from stabgap_pl.experiment.checkpoints import LAST_CHECKPOINT
from stabgap_pl.experiment.cli import Experiment
from stabgap_pl.storage.claims import claim_numbered, local_path
from stabgap_pl.storage.files import CONFIG_FILE, LOGS_FOLDER, replacing


def open_folder(experiment: Experiment) -> Path:
    """Give the run its folder. A resumed run gets a new one too, so nothing is ever overwritten."""
    trainer = experiment.trainer
    folder = logs = local_path(trainer.default_root_dir, "trainer.default_root_dir") / LOGS_FOLDER
    if getattr(rank_zero_only, "rank", 0) == 0:  # the Trainer does not know its rank yet
        experiment.evaluation.options.dirpath = claim = claim_numbered(logs, "version", first=0)
        folder = claim.path
        (folder / CONFIG_FILE).write_text(yaml.safe_dump(experiment.settings, sort_keys=False))
        if experiment.saved_run is not None and trainer.checkpoint_callbacks:
            (folder / LAST_CHECKPOINT).parent.mkdir()
            with replacing(folder / LAST_CHECKPOINT) as partial:
                shutil.copyfile(experiment.saved_run.path, partial)
    experiment.last_checkpoint.save_to(folder / LAST_CHECKPOINT, experiment.evaluation)
    if experiment.uses_default_logger:
        trainer.loggers = [TensorBoardLogger(logs.parent, LOGS_FOLDER, folder.name, default_hp_metric=False)]
    return folder
