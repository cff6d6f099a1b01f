"""Building a run's objects from its config. Nothing here writes to disk."""

import logging
import math
from typing import Any, Literal

import lightning
import torch
import yaml
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    DeviceStatsMonitor,
    LearningRateMonitor,
    ModelCheckpoint,
    ProgressBar,
)
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from stabgap_pl.data.datamodule import TaskStreamDataModule
from stabgap_pl.errors import as_input_error
from stabgap_pl.experiment import machine, mappings
from stabgap_pl.experiment.checkpoints import ExactResume, LastCheckpoint
from stabgap_pl.experiment.fingerprints import identify
from stabgap_pl.experiment.loading import loading_afresh
from stabgap_pl.experiment.look_ahead import Argument, Arguments
from stabgap_pl.experiment.one_epoch import OneEpochCheck
from stabgap_pl.experiment.parser import ShortErrorParser, add_callback_arguments, set_classifier_defaults
from stabgap_pl.experiment.progress import RunProgressBar
from stabgap_pl.integrations.lightning.evaluation import PerIterationEvalCallback
from stabgap_pl.integrations.lightning.gap_metrics import GapMetricsCallback
from stabgap_pl.integrations.lightning.weight_average import WeightAverageCallback
from stabgap_pl.limits import check_count
from stabgap_pl.recipes.classifier import Classifier

_QUIET: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
_SAVE_OR_SHOW = (Checkpoint, ProgressBar, LearningRateMonitor, DeviceStatsMonitor)
_DESCRIPTIONS = {
    "fit": (
        "Train on rotated MNIST and measure the stability gap. With no arguments this is the thesis's baseline. "
        "Example: stabgap fit --config configs/constant.yaml --model.optimizer.lr 0.4 --seed_everything 1"
    ),
    "test": (
        "Score a checkpoint on every task's whole test set. "
        "Example: stabgap test --ckpt_path lightning_logs/version_0/checkpoints/last.ckpt"
    ),
}


class Experiment(LightningCLI):
    """A parsed config and the module, datamodule, callbacks and Trainer made from it."""

    model: LightningModule
    datamodule: LightningDataModule
    evaluation: PerIterationEvalCallback
    gaps: GapMetricsCallback
    average: WeightAverageCallback
    last_checkpoint: LastCheckpoint

    def __init__(
        self,
        command: Literal["fit", "test"],
        args: list[str],
        base: dict[str, Any] | None = None,
        headless: bool = False,
    ) -> None:
        """`args` are command-line arguments; `base` is a config that comes before them.

        A `headless` run has no logger, checkpoint or progress bar, and ignores the cluster it may be on.
        """
        for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):  # device lists and advertisements
            logging.getLogger(name).setLevel(logging.WARNING)
        self.command, self._headless = command, headless
        self._arguments = Arguments(args, base or {})
        self.saved_run = self._arguments.saved_run
        own_module, own_data = map(self._arguments.names_class, ("model", "data"))
        super().__init__(
            None if own_module else Classifier,
            None if own_data else TaskStreamDataModule,
            args=args,
            run=False,
            save_config_callback=None,
            auto_configure_optimizers=own_module,
            parser_kwargs={
                "prog": f"stabgap {command}",
                "description": _DESCRIPTIONS[command],
                "allow_abbrev": False,
                "usage": "%(prog)s [--config FILE] [--ckpt_path FILE] [--KEY VALUE ...] [--print_config]",
            },
            trainer_defaults={"devices": 1, "enable_model_summary": False},
        )

    @property
    def classifier(self) -> Classifier | None:
        """The module, if it is stabgap's or a subclass of it."""
        return self.model if isinstance(self.model, Classifier) else None

    @property
    def stream(self) -> TaskStreamDataModule | None:
        """The datamodule, if it is stabgap's or a subclass of it."""
        return self.datamodule if isinstance(self.datamodule, TaskStreamDataModule) else None

    @property
    def uses_default_logger(self) -> bool:
        return self.settings["trainer"]["logger"] in (None, True)

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = ShortErrorParser(dump_header=[f"lightning.pytorch=={lightning.__version__}"], **kwargs)
        parser.add_argument("-c", "--config", action="config", help="A YAML file of these keys.")
        return parser

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--seed_everything", type=int, default=0, help="Fixes the initialisation, batches and evaluation samples."
        )

        parser.add_argument("--threads", type=int | None, help="CPU threads; rounding depends on it. Default: torch's.")

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # In this order so that --help opens with the experiment's keys, not with the Trainer's forty.
        parser.add_lightning_class_args(self.model_class or LightningModule, "model", self.subclass_mode_model)
        parser.add_lightning_class_args(self.datamodule_class or LightningDataModule, "data", self.subclass_mode_data)
        add_callback_arguments(parser)
        if not self.subclass_mode_model:
            set_classifier_defaults(parser, self._arguments.names_other_optimizer())
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in self.trainer_defaults.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        arguments = self._arguments.in_order
        if self.saved_run is not None:
            defaults = self.saved_run.defaults(keep_callbacks="trainer.callbacks+" not in self._arguments.given)
            arguments = [Argument.of("config", defaults), *arguments]
        with loading_afresh(), as_input_error("Cannot read the config"):
            self.config = mappings.parse(parser, arguments)
            #: The config as plain data; it repeats the run from its start.
            self.settings: dict[str, Any] = yaml.safe_load(parser.dump(self.config, skip_none=False))
            del self.settings["ckpt_path"]
            #: What this run is, apart from its seed and where it is made.
            self.setting = identify(self.settings)
        check_count("seed_everything", self.config.seed_everything, least=0, most=2**32 - 1)

    def before_instantiate_classes(self) -> None:
        if self.config.threads is not None:
            check_count("threads", self.config.threads, most=4096)
            torch.set_num_threads(self.config.threads)

    def instantiate_classes(self) -> None:
        with as_input_error("Invalid config"):
            self._fill_in_data_sizes()
            super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        built = self.config_init
        self.evaluation, self.gaps = built["eval"], built["gap"]
        self.average, self.last_checkpoint = built["ema"], built["checkpoint"]
        given = dict(built["trainer"])
        own = self._test_arguments() if self.command == "test" else self._fit_arguments(given)
        trainer = super().instantiate_trainer(**own, **machine.trainer_arguments(given | own, self._headless))
        machine.settle(trainer)
        return trainer

    def _test_arguments(self) -> dict[str, Any]:
        devices = self.settings["trainer"]["devices"]
        one_device = {"devices": devices[:1] if isinstance(devices, list) else 1, "num_nodes": 1, "strategy": "auto"}
        return _QUIET | one_device | {"callbacks": [self.average]}

    def _fit_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        if self.saved_run is not None:
            self.saved_run.refuse_changes(self.settings, but=("trainer.max_",) if self.stream else ())
            self.setting = self.saved_run.continued_as(self.setting, self.last_checkpoint.allow_edits)
        self.evaluation.options.setting = self.setting
        shown = {"logger": False if self.uses_default_logger else given["logger"]}  # ours needs the run's folder
        arguments = (_QUIET if self._headless else shown) | {"callbacks": self._fit_callbacks()}
        if self.stream is None:
            self.last_checkpoint.waits_for_epoch_end = True
            return arguments
        planned = self.stream.planned_updates
        # No epoch limit: a run stopped early has ended its epoch, and its resume would train nothing.
        steps = planned if given["max_steps"] == -1 else min(given["max_steps"], planned)
        return arguments | {"max_epochs": -1, "max_steps": steps}

    def _fill_in_data_sizes(self) -> None:
        """A model's `input_size`, `input_shape` and `num_classes` follow from our data, if left null."""
        if self.subclass_mode_data:
            return
        data = TaskStreamDataModule(**self.settings["data"])
        sizes = {
            "input_shape": data.image_shape,
            "input_size": math.prod(data.image_shape),
            "num_classes": data.num_classes,
        }
        model = self.config.model
        for key in model.keys():  # noqa: SIM118  # a Namespace, whose keys are dotted
            if model[key] is None and key.rpartition(".")[2] in sizes and not key.startswith(("optimizer", "lr_sch")):
                model[key] = sizes[key.rpartition(".")[2]]

    def _fit_callbacks(self) -> list[Callback]:
        given = self.config_init["trainer"]
        extra = given["callbacks"] or []
        resume = ExactResume(self.settings, self.setting)
        callbacks = [self.evaluation, self.gaps, self.config_init["scheduler_reset"], resume]
        callbacks += [] if self.average.decay is None else [self.average]
        callbacks += [OneEpochCheck()] if self.stream and not self.classifier else []
        callbacks += extra if isinstance(extra, list) else [extra]
        if self._headless:
            return [callback for callback in callbacks if not isinstance(callback, _SAVE_OR_SHOW)]
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:  # it writes beside our last.ckpt
                callback.CHECKPOINT_NAME_LAST = "last_of_model_checkpoint"
        if given["enable_checkpointing"] is not False:
            callbacks.append(self.last_checkpoint)
        if given["enable_progress_bar"] is not False and not any(isinstance(cb, ProgressBar) for cb in callbacks):
            callbacks.append(RunProgressBar(self.evaluation))
        return callbacks
