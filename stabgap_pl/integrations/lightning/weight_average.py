"""A moving average of the weights as a Lightning callback, and Lightning's own averaging beside it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from stabgap_pl.core.averaging import WeightAverage
from stabgap_pl.core.checks import check_model, check_same_model
from stabgap_pl.core.host import Average
from stabgap_pl.errors import InputError
from stabgap_pl.integrations.lightning import checks, internals
from stabgap_pl.integrations.lightning.base import ContinuingCallback, callbacks_of
from stabgap_pl.integrations.lightning.host import is_smoke_test
from stabgap_pl.storage import formats
from stabgap_pl.storage.schemas import Averaging


class WeightAverageCallback(ContinuingCallback):
    """Keep an exponential moving average of the weights, across tasks and fits. Training is not changed.

    The average is what PerIterationEvalCallback, `test` and `predict` see. Buffers are the live model's.

    Args:
        decay: The share of the average that each update keeps, such as 0.99; null for no averaging.
        allow_new_module: Go on with a module that shares no parameter with the last one, such as a copy.

    Raises:
        InputError: If it is fitted on another module, or on weights stored in 16 bits.

    Example::

        average = WeightAverageCallback(decay=0.99)
        Trainer(callbacks=[average, PerIterationEvalCallback()]).fit(model, datamodule)
        torch.save(average.averaged_state_dict(model), "averaged.pt")
    """

    def __init__(self, decay: float | None = 0.99, *, allow_new_module: bool = False) -> None:
        super().__init__()
        self.decay = decay
        self.allow_new_module = allow_new_module
        self._in_use = ExitStack()
        self._saved_states: dict[str, Any] | None = None
        self._counts_updates = False
        self.reset()

    @property
    def description(self) -> Averaging:
        return self._average.description

    def reset(self) -> None:
        """Forget the average, to start another task sequence."""
        self._average = WeightAverage(self.decay or 0)
        self._module: nn.Module | None = None
        self._parameters: list[nn.Parameter] = []

    def averaged_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """`module.state_dict()` with the averaged weights, to save or to load into another instance."""
        if not self._belongs_to(module):
            raise InputError("This average is of another module. Pass the one that was fitted, then load the result.")
        return self._average.averaged_state_dict(module)

    def applied(self, module: nn.Module) -> AbstractContextManager[None]:
        """Within the block, the module computes with the average. No live value is copied or written."""
        return nullcontext() if self.decay is None else self._average.applied(module)

    def carry_on(self, earlier: WeightAverageCallback | None) -> None:
        """Take the place of the callback that has averaged this run so far."""
        if not self._average.updates:
            if earlier is None or not earlier._average.updates:
                raise InputError(
                    "This run's weights have been averaged so far, but this WeightAverageCallback starts anew. "
                    "Call its continue_from() with the same checkpoint."
                )
            self._average = earlier._average

    def start_from(self, module: nn.Module) -> None:
        if self._counts_updates:
            self._average.start_from(module)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        checks.check_strategy(trainer)
        self._saved_states = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        check_model(pl_module)
        self._counts_updates = self.decay is not None and not is_smoke_test(trainer)
        if self._counts_updates:
            if not self.allow_new_module:
                check_same_model(self._parameters, pl_module)
            self._module, self._parameters = pl_module, list(pl_module.parameters())
            self._average.catch_up(pl_module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self._counts_updates and self.update_lr is not None:
            self._average.note_update()
            internals.after_batch_end(trainer, lambda: self._average.catch_up(pl_module), first=True)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if self.decay is None:
            return
        if trainer.ckpt_path is None:
            average = self._average if self._belongs_to(pl_module) else None
        else:  # the weights are the checkpoint's now, so only its average fits them
            average = self._average_in_checkpoint()
            if average is not None and (self._module is pl_module or self._module is None):
                self._average, self._module = average, pl_module
        if average is not None:
            self._in_use.enter_context(average.applied(pl_module))

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._in_use.close()

    on_predict_start = on_test_start
    on_predict_end = on_test_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._in_use.close()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self._saved_states = None if self._is_fitting else checkpoint["callbacks"]

    def state_dict(self) -> dict[str, Any]:
        state = self._average.state_dict(self._module)
        return formats.AVERAGE.stamped(state) if state["updates"] else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self._average = self._read(state)

    def _average_in_checkpoint(self) -> WeightAverage | None:
        states, self._saved_states = self._saved_states, None
        if states is None and self._average.updates:
            raise InputError(
                "A checkpoint saved with save_weights_only has no average. Save whole checkpoints, or use a Trainer "
                "without the WeightAverageCallback for the weights that were being trained."
            )
        return self._read(states[self.state_key]) if states and self.state_key in states else None

    def _read(self, state: Mapping[str, Any]) -> WeightAverage:
        average = WeightAverage(self.decay or 0)
        average.load_state_dict(formats.AVERAGE.read(state, "The checkpoint"))
        return average

    def _belongs_to(self, module: nn.Module) -> bool:
        """Whether this is the module that was averaged, or a copy of it."""
        if self._module is None or self._module is module:
            return True
        own, given = list(self._module.parameters()), list(module.parameters())
        return len(own) == len(given) and all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(own, given, strict=True))


class _AsInValidation:
    """Lightning's `WeightAveraging`, which swaps its average in around validation."""

    def __init__(self, trainer: Trainer, callback: Callback) -> None:
        self._trainer, self.callback = trainer, callback

    @property
    def description(self) -> Averaging:
        return {"by": type(self.callback).__name__, "decay": None}

    def start_from(self, model: Any) -> None:
        """What its validation would score is for it to decide."""

    @contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        self.callback.on_validation_epoch_start(self._trainer, model)
        try:
            yield
        finally:
            self.callback.on_validation_epoch_end(self._trainer, model)


def average_of(trainer: Trainer) -> Average | None:
    ours: list[Average] = [cb for cb in callbacks_of(trainer, WeightAverageCallback) if cb.decay is not None]
    theirs = [cb for cb in callbacks_of(trainer, object) if internals.is_a(cb, "WeightAveraging")]
    averages = ours + [_AsInValidation(trainer, callback) for callback in theirs]  # type: ignore[arg-type]
    if len(averages) > 1:
        raise InputError("Two callbacks average the weights, so it is not clear which average to score. Keep one.")
    return next(iter(averages), None)
