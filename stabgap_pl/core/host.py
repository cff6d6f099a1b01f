"""What the measurement asks of the training around it. These answers are plain PyTorch's; adapters override them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn

from stabgap_pl.core.observers import PREDICT_FN_HINT
from stabgap_pl.core.sharing import Team
from stabgap_pl.errors import InputError
from stabgap_pl.storage.schemas import Averaging


class Average(Protocol):
    """Weights that are scored in place of the live ones."""

    @property
    def description(self) -> Averaging: ...

    def applied(self, model: Any) -> AbstractContextManager[None]: ...

    def start_from(self, model: Any) -> None:
        """The weights are pretrained, so the average begins with them."""


@dataclass(frozen=True)
class ScalarLog:
    """A logger. `write(values, step)` takes numbers by tag; with `has_charts`, also dicts of curves for one chart."""

    identity: str
    write: Callable[[dict[str, Any], int], None]
    has_charts: bool = False
    logs_training: bool = True


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: torch.device) -> Any: ...


class Host:
    """
    Attributes:
        is_writer: Whether this process writes the run's files.
        precision: Kept batches are prepared anew when it changes.
        gives_loss: Whether `predict` gives the model's own loss.
        offers_scores: Whether anything reads what `offer` is given.
        knows_task_ends: Whether a task can end only on an update that was said to be perhaps its last.
        device: Where training runs, if the model may be elsewhere at times.
        team: The processes that can share an evaluation out, if there are several.
        state_holders: What predictions depend on, beside the model.
    """

    is_writer = True
    processes = 1
    precision = "32-true"
    changes_batches_in_transfer = False
    changes_batches_on_device = False
    gives_loss = False
    offers_scores = False
    knows_task_ends = False
    device: torch.device | None = None
    state_holders: tuple[Any, ...] = ()
    average: Average | None = None
    team: Team | None = None

    def default_eval_sets(self) -> Any:
        raise InputError("There is nothing to evaluate: pass eval_sets.")

    def task_classes(self) -> Sequence[Sequence[int]]:
        raise InputError("Give task_incremental each set's classes, such as [[0, 1], [2, 3]].")

    def as_eval_set(self, source: Any) -> Any:
        """A Dataset or DataLoader for one of the things that the user gave."""
        return source

    def transfer_batch(self, batch: Any, device: torch.device, task_index: int) -> Any:
        """Called once for a batch that is kept."""
        return apply_to_collection(batch, _Movable, lambda part: part.to(device))

    def finish_batch(self, batch: Any, task_index: int) -> Any:
        """Called at every evaluation, so it may use the model."""
        return batch

    def predict(self, model: nn.Module, batch: Any) -> tuple[Any, ...]:
        """The default for `predict_fn`: predictions, targets and perhaps the model's own loss."""
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise InputError(
                f"An evaluation batch is a {type(batch).__name__}, not (inputs, targets). {PREDICT_FN_HINT}."
            )
        try:
            return model(batch[0]), batch[1]
        except (NotImplementedError, TypeError) as error:
            raise InputError(f"model(batch[0]) failed: {error}. {PREDICT_FN_HINT}.") from error

    @contextmanager
    def evaluating(self, device: torch.device) -> Iterator[None]:
        """Around a whole evaluation, which must not depend on whether it was called inside the user's autocast."""
        is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        with torch.autocast(device.type, enabled=False) if is_cast else nullcontext():
            yield

    def predicting(self) -> AbstractContextManager[Any]:
        """Around each forward pass."""
        return nullcontext()

    def agreed[Value](self, value: Value) -> Value:
        """The writer's value, in every process."""
        return value

    def default_folder(self) -> str | None:
        """None for a new `version_N` in `lightning_logs`."""
        return None

    def loggers(self, directory: Path) -> list[ScalarLog] | None:
        """None for TensorBoard files in the run's folder."""
        return None

    def offer(self, scores: dict[str, float]) -> None:
        """The latest scores by tag, for whatever monitors them."""
