"""Evaluating as a Trainer's validation would, and logging to its loggers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from stabgap_pl.core.host import Average, Host, ScalarLog
from stabgap_pl.core.sharing import Team
from stabgap_pl.errors import InputError
from stabgap_pl.integrations.lightning.internals import epoch_counter, is_a, overrides


class LightningHost(Host):
    """Rows go straight to `log_metrics`: `self.log` keeps one point in 50, and labels update n as step n - 1."""

    offers_scores = True

    def __init__(self, trainer: Trainer, average: Average | None, logs_training: bool) -> None:
        self._trainer, self.average, self._logs_training = trainer, average, logs_training
        self._datamodule: Any = getattr(trainer, "datamodule", None)
        self.is_writer = trainer.is_global_zero and not is_smoke_test(trainer)
        self.processes, self.precision = trainer.world_size, trainer.precision
        self.team = Team.of_all(self.processes)
        self.changes_batches_in_transfer = self._is_overridden("on_before_batch_transfer")
        self.changes_batches_on_device = self._is_overridden("on_after_batch_transfer")
        self.device = trainer.strategy.root_device
        self.knows_task_ends = hasattr(self._datamodule, "planned_task_ends")
        self.state_holders = (self._datamodule, getattr(average, "callback", None), epoch_counter(trainer))
        self._after_transfer = self._hook("on_after_batch_transfer")
        log_dir = trainer.log_dir  # every process has to ask
        # MLflow's folder is its file store, where it would take any folder of ours for an experiment.
        self._log_dir = trainer.default_root_dir if not log_dir or is_a(trainer.logger, "MLFlowLogger") else log_dir

    def default_eval_sets(self) -> Any:
        if hasattr(self._datamodule, "eval_dataloader"):
            return self._datamodule.eval_dataloader()
        for hook in ("test_dataloader", "val_dataloader"):
            if overrides(self._datamodule, hook):
                try:
                    return getattr(self._datamodule, hook)()
                except AttributeError as error:
                    raise InputError(
                        f"The datamodule's {hook}() is not ready during fit ({error}). "
                        "Prepare it in setup('fit') too, or pass eval_sets."
                    ) from error
        raise InputError("There is nothing to evaluate: pass eval_sets, or fit a datamodule with a test_dataloader().")

    def task_classes(self) -> Sequence[Sequence[int]]:
        return getattr(self._datamodule, "task_classes", None) or super().task_classes()

    def transfer_batch(self, batch: Any, device: torch.device, task_index: int) -> Any:
        batch = self._hook("on_before_batch_transfer")(self._trainer.precision_plugin.convert_input(batch), task_index)
        return self._hook("transfer_batch_to_device")(batch, device, task_index)

    def finish_batch(self, batch: Any, task_index: int) -> Any:
        return self._after_transfer(batch, task_index)

    @contextmanager
    def evaluating(self, device: torch.device) -> Iterator[None]:
        stage, own = self._trainer.state.stage, vars(self._trainer.lightning_module)
        log = own.get("log")
        try:
            self._trainer.validating = True  # transfer hooks ask this before they augment
            own["log"] = _log_nothing  # a step that training shares may log, and only training's values belong there
            with super().evaluating(device):
                yield
        finally:
            self._trainer.state.stage, own["log"] = stage, log
            if log is None:
                del own["log"]

    def predicting(self) -> AbstractContextManager[Any]:
        return self._trainer.precision_plugin.val_step_context()

    def agreed[Value](self, value: Value) -> Value:
        return self._trainer.strategy.broadcast(value)

    def default_folder(self) -> str:
        return self._log_dir

    def loggers(self, directory: Path) -> list[ScalarLog]:
        return [
            ScalarLog(
                f"{type(logger).__name__} {logger.log_dir or logger.save_dir} {logger.name} {logger.version}",
                lambda values, step, logger=logger: logger.log_metrics(values, step=step),  # type: ignore[misc]
                has_charts=is_a(logger, "TensorBoardLogger"),
                logs_training=self._logs_training,
            )
            for logger in self._trainer.loggers
        ]

    def offer(self, scores: dict[str, float]) -> None:
        self._trainer.callback_metrics.update({tag: torch.tensor(v, dtype=torch.float32) for tag, v in scores.items()})

    def _is_overridden(self, hook: str) -> bool:
        return overrides(self._datamodule, hook) or overrides(self._trainer.lightning_module, hook)

    def _hook(self, name: str) -> Any:
        """As in Lightning's own loops, the datamodule's hook wins over the module's."""
        return getattr(self._datamodule if overrides(self._datamodule, name) else self._trainer.lightning_module, name)


def _log_nothing(*_: Any, **__: Any) -> None:
    pass


def is_smoke_test(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
