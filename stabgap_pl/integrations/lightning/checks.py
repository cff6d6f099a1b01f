"""Trainers under which the curves would be wrong or lost, refused before training."""

from lightning.pytorch import Trainer

from stabgap_pl.errors import InputError
from stabgap_pl.integrations.lightning.internals import is_a


def check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if is_a(strategy, "DeepSpeedStrategy") or not is_a(strategy, "SingleDeviceStrategy", "DDPStrategy"):
        raise InputError(
            f"Evaluating at each step needs the whole model in every process, which {type(strategy).__name__} "
            'does not give. Use strategy="ddp" or one device.'
        )
    if is_a(strategy.launcher, "_MultiProcessingLauncher"):
        raise InputError(
            'ddp_spawn, ddp_fork and ddp_notebook discard the callbacks\' state after each fit. Use strategy="ddp".'
        )


def check_trainer_can_train(trainer: Trainer) -> None:
    """For a fit that is not a resume."""
    for limit, reached in (("max_epochs", trainer.current_epoch), ("max_steps", trainer.global_step)):
        allowed = getattr(trainer, limit)
        if allowed is not None and reached > 0 and 0 <= allowed <= reached:
            owner = "trainer.fit_loop" if limit == "max_epochs" else "trainer.fit_loop.epoch_loop"
            raise InputError(
                f"This Trainer has reached {limit}={allowed}, so another fit would train nothing. "
                f"Raise {owner}.{limit} first, or use a new Trainer."
            )
