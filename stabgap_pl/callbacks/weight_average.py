"""Closing the gap by evaluating a moving average of the weights.

The method is from Soutif-Cormerais, Carta and van de Weijer, "Improving Online Continual Learning
Performance and Stability with Temporal Ensembles", CoLLAs 2023.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from stabgap_pl.callbacks import checks
from stabgap_pl.callbacks.boundaries import callbacks_of
from stabgap_pl.callbacks.handover import ContinuingCallback
from stabgap_pl.callbacks.updates import StepWatcher
from stabgap_pl.errors import InputError


class WeightAverageCallback(ContinuingCallback):
    """Keep an exponential moving average of the weights, across tasks and fits. Training is not changed.

    The average is what PerIterationEvalCallback, `test` and `predict` see. Buffers are the live model's.

    Args:
        decay: The share of the average that each update keeps, such as 0.99; null for no averaging.
        allow_new_module: Go on with a module that shares no parameter with the last one, such as a copy.
    """

    def __init__(self, decay: float | None = 0.99, *, allow_new_module: bool = False) -> None:
        if decay is not None and not 0 <= decay < 1:
            raise InputError(f"decay must be at least 0 and below 1, got {decay}.")
        self.decay = decay
        self.allow_new_module = allow_new_module
        self._steps = StepWatcher()
        self._in_use = ExitStack()
        self.reset()

    def reset(self) -> None:
        """Forget the average, to start another task sequence."""
        self._model: AveragedModel | None = None
        self._live: dict[str, nn.Parameter] = {}
        self._layout: list[Any] = []
        self._averages: dict[str, Tensor] = {}
        self._updates = 0

    def averaged_state_dict(self, module: LightningModule) -> dict[str, Any]:
        """`module.state_dict()` with the averaged weights, to save or to load into another instance."""
        with self.applied(module):
            return {k: v.clone() if isinstance(v, Tensor) else v for k, v in module.state_dict().items()}

    @contextmanager
    def applied(self, module: LightningModule) -> Iterator[None]:
        """Within the block, the module computes with the average. No live value is copied or written."""
        self._catch_up(module)
        swapped = [(p, p.data, self._averages[name]) for name, p in self._live.items()] if self._updates else []
        try:
            for parameter, _, average in swapped:
                parameter.data = average
            yield
        finally:
            for parameter, live, _ in swapped:
                parameter.data = live

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        checks.check_strategy(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checks.check_initialised(pl_module)
        if not self.allow_new_module:
            checks.check_same_module(list(self._live.values()), pl_module)
        self._steps = StepWatcher()
        self._catch_up(pl_module)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._steps.start_batch(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._steps.note_step(optimizer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._catch_up(pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_use.enter_context(self.applied(pl_module))

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_use.close()

    on_predict_start = on_test_start
    on_predict_end = on_test_end

    def on_exception(self, *_: Any) -> None:
        self._in_use.close()
        self._steps.end_batch()

    def state_dict(self) -> dict[str, Any]:
        return {"averages": dict(self._averages), "updates": self._updates} if self._updates else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.reset()
        self._averages, self._updates = dict(state_dict["averages"]), state_dict["updates"]

    def _catch_up(self, module: LightningModule) -> None:
        """Take in the last update, once. Whoever asks first triggers it, so the order of callbacks cannot matter."""
        has_stepped = self._steps.end_batch() is not None
        if self.decay is None:
            return
        model = self._follow(module, self.decay)
        if has_stepped:
            model.update_parameters(self._live_list)
            self._updates += 1

    def _follow(self, module: LightningModule, decay: float) -> AveragedModel:
        """The AveragedModel, made anew if parameters were added, replaced or moved."""
        live = {name: p for name, p in module.named_parameters() if p.is_floating_point()}
        layout = [(name, id(p), p.shape, p.device, p.dtype) for name, p in live.items()]
        if self._model is not None and layout == self._layout:
            return self._model
        if any(p.element_size() < 4 for p in live.values()):
            raise InputError("An average of 16-bit weights would round its updates away. Use a mixed precision.")
        # Of the parameters alone: a copy of the whole module would miss new heads and changed attributes.
        with torch.inference_mode(False):
            self._live_list = nn.ParameterList(live.values())
            model = AveragedModel(self._live_list, multi_avg_fn=get_ema_multi_avg_fn(decay))
            model.n_averaged.fill_(self._updates)
            averages = {name: p.data for name, p in zip(live, model.module.parameters(), strict=True)}
            for name, earlier in self._averages.items():
                if name in averages and earlier.ndim == averages[name].ndim:  # a widened head keeps its old rows
                    shared = tuple(slice(min(sizes)) for sizes in zip(earlier.shape, averages[name].shape, strict=True))
                    averages[name][shared] = earlier[shared]
        self._model, self._layout, self._live, self._averages = model, layout, live, averages
        return model


def weight_average_of(trainer: Trainer) -> WeightAverageCallback | None:
    averaging = (cb for cb in callbacks_of(trainer) if isinstance(cb, WeightAverageCallback) and cb.decay is not None)
    return next(averaging, None)
