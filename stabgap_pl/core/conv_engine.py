"""A faster route for convolutional networks on the CPU: batches that fit the cache, with the channels last.

The model runs its own code and is not changed. Only the size and the memory layout of its inputs are.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stabgap_pl.core import trials
from stabgap_pl.core.engines import PlainEngine
from stabgap_pl.core.eval_batches import EvalBatches, is_stacked, rows_of, split
from stabgap_pl.core.eval_sets import Positions
from stabgap_pl.core.host import Host
from stabgap_pl.core.observers import Predicted, joined
from stabgap_pl.core.options import PredictFn
from stabgap_pl.core.torch_internals import is_compiled

_ACTIVATION_BYTES = 4 * 2**20  # of the largest layer's output in one pass
_FEWEST_ROWS = 8
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Route:
    """
    Attributes:
        rows: The most samples in a pass; None for whole batches.
        copies_views: Whether the model flattens with `view`, which channels-last memory cannot do without a copy.
    """

    rows: int | None
    channels_last: bool
    copies_views: bool = False


class ConvEngine(PlainEngine):
    def __init__(
        self, model: nn.Module, host: Host, predict_fn: PredictFn | None, route: Route, may_fall_back: bool = True
    ) -> None:
        super().__init__(model, host, predict_fn)
        self._route, self._may_fall_back = route, may_fall_back

    def _predicted(self, positions: Positions, batch: Any, task_index: int) -> Predicted:
        if is_stacked(batch, len(positions)):
            with suppress(Exception) if self._may_fall_back else nullcontext():  # the model may be changed by now
                return self._by_route(positions, batch, task_index)
        return super()._predicted(positions, batch, task_index)

    def _by_route(self, positions: Positions, batch: Any, task_index: int) -> Predicted:
        count, route = len(positions), self._route
        parts = []
        for rows in split(count, route.rows or count):
            part = rows_of(batch, rows)
            part = apply_to_collection(part, Tensor, _with_channels_last) if route.channels_last else part
            with _CopyingViews() if route.copies_views else nullcontext():
                parts.append(super()._predicted(positions[rows], part, task_index))
        return joined(parts)  # a metric may depend on its batches


def find_route(
    model: nn.Module, host: Host, predict_fn: PredictFn | None, batches: EvalBatches, may_split: bool
) -> Route | None:
    """By rule and not by timing, so that runs repeat. None for the plain route."""
    positions = trials.spread_samples(batches)
    with _Layers() as layers:
        expected = trials.answers_of(partial(PlainEngine(model, host, predict_fn).select, batches), positions)
    if (
        expected is None
        or not trials.fractions_in(expected[0])
        or not layers.largest_output
        or layers.types != {torch.float32}
    ):
        return None
    may_split &= not host.gives_loss  # the means of a batch's parts need not add up to its own
    rows = max(_FEWEST_ROWS, _ACTIVATION_BYTES * len(positions) // layers.largest_output) if may_split else None
    # Without pooling or normalisation, the change of layout costs as much as it saves.
    routes = [Route(rows, True), Route(rows, True, True)] if layers.pools_or_normalises else []
    routes += [Route(rows, False)] if rows and rows < batches.largest_batch else []
    for route in routes:
        predict = partial(ConvEngine(model, host, predict_fn, route, may_fall_back=False).select, batches)
        if trials.gives_the_same(expected, predict, positions, _TOLERANCE):
            return route
    return None


def may_have_a_route(model: nn.Module, device: torch.device) -> bool:
    """A compiled model chooses its own layout, and would be compiled again for each new shape."""
    parts = list(model.modules())
    return (
        device.type == "cpu" and any(isinstance(part, nn.Conv2d) for part in parts) and not any(map(is_compiled, parts))
    )


def _with_channels_last(tensor: Tensor) -> Tensor:
    if tensor.ndim != 4:
        return tensor
    return torch.empty_like(tensor, memory_format=torch.channels_last).copy_(tensor)  # also with a single channel


class _Layers(TorchFunctionMode):
    """Notes what a forward pass computes."""

    def __init__(self) -> None:
        super().__init__()
        self.largest_output, self.types, self.pools_or_normalises = 0, set[torch.dtype](), False

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.conv2d:
            self.largest_output = max(self.largest_output, result.nbytes)
            self.types.add(result.dtype)
        self.pools_or_normalises |= any(word in getattr(function, "__name__", "") for word in ("pool2d", "batch_norm"))
        return result


class _CopyingViews(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.view and args[0].ndim == 4 and not kwargs and not isinstance(args[1], torch.dtype):
            return args[0].reshape(*args[1:])
        return function(*args, **(kwargs or {}))
