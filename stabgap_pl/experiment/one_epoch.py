"""What goes wrong in a module that was written for many epochs, when it trains on our stream."""

from lightning.pytorch import Callback, LightningModule, Trainer

from stabgap_pl.errors import InputError


class OneEpochCheck(Callback):
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.automatic_optimization and any(one.interval == "epoch" for one in trainer.lr_scheduler_configs):
            raise InputError(
                "stabgap's stream is one epoch, so this LR scheduler would never step. Have configure_optimizers give "
                'it "interval": "step".'
            )
