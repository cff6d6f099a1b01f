import os

from lightning.pytorch import Callback


class SignalOnce(Callback):
    """Sends this process a real signal in the middle of an update, if the environment asks for one."""

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == 17 and "TEST_SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ["TEST_SIGNAL"]))
