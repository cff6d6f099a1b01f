"""`GapMonitor` as a plugin for Avalanche's strategies. It needs the extra [avalanche]."""

from collections.abc import Mapping
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.models import avalanche_forward
from torch import nn
from torch.utils.data import DataLoader

from stabgap_pl.core.eval_sets import DATASET_BATCH_SIZE
from stabgap_pl.core.host import Host
from stabgap_pl.integrations.adapter import Adapter


class GapPlugin(Adapter, SupervisedPlugin):  # type: ignore[misc]
    """Evaluate every experience seen so far before the first update and after each one. An experience is a task.

    Args:
        eval_sets: A stream of experiences, such as `benchmark.test_stream`. Each stands for the training experience
            with its number. Or Datasets or DataLoaders, in the order of training.
        **options: `GapMonitor`'s. Here `seen_only` is true by default, since Avalanche's models grow their heads.

    Raises:
        InputError: For anything that would make a curve wrong. The message names the remedy.

    Example::

        gaps = GapPlugin(benchmark.test_stream, dirpath="runs/naive")
        Naive(model=model, optimizer=optimizer, plugins=[gaps]).train(benchmark.train_stream)
        print(gaps.summary["mean_height"])
    """

    def __init__(self, eval_sets: Any, **options: Any) -> None:
        super().__init__(None, {"seen_only": True} | options)
        self._given = eval_sets
        self._model: nn.Module | None = None
        self._clock: object = None  # which tells the strategy from others, and can be pickled
        self._loss: Any = None

    def before_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        # Last, so that an update is scored as the other plugins leave it.
        strategy.plugins = [*(plugin for plugin in strategy.plugins if plugin is not self), self]
        self.note_new_training()

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self._monitor is None or not self._monitor.output.is_open or strategy.model is not self._model:
            is_copy = strategy.clock is self._clock  # a strategy may replace its own model, as GDumb does
            self.attach(strategy.model, _StrategyHost(self._given, strategy.eval_mb_size), is_copy=is_copy)
            self._model, self._clock = strategy.model, strategy.clock
        self.monitor.begin_task(_name_of(strategy.experience))

    def before_training_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._lr, self._loss = float(strategy.optimizer.param_groups[0]["lr"]), None

    def after_update(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._loss = strategy.loss.detach()  # now, since a periodic evaluation overwrites it

    def after_training_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.monitor.step(self._loss, self._lr)
        if self.monitor.diverged:
            strategy.stop_training()

    def after_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self._monitor is not None:
            self.detach()


class _StrategyHost(Host):
    def __init__(self, eval_sets: Any, batch_size: int) -> None:
        self._given, self._batch_size = eval_sets, batch_size

    def default_eval_sets(self) -> Any:
        given = [self._given] if _is_experience(self._given) else self._given
        is_stream = not isinstance(given, Mapping | DataLoader) and all(map(_is_experience, given))
        return {_name_of(experience): experience for experience in given} if is_stream else given

    def as_eval_set(self, source: Any) -> Any:
        dataset = source.dataset if _is_experience(source) else source
        if not hasattr(dataset, "eval"):
            return dataset
        # An evaluation batch of 1, Avalanche's default, is no choice of the user's, and would be very slow.
        size = self._batch_size if self._batch_size > 1 else DATASET_BATCH_SIZE
        return DataLoader(dataset.eval(), size, collate_fn=getattr(dataset, "collate_fn", None))

    def predict(self, model: nn.Module, batch: Any) -> tuple[Any, ...]:
        if isinstance(batch, list | tuple) and len(batch) > 2:
            return avalanche_forward(model, batch[0], batch[-1]), batch[1]
        return super().predict(model, batch)


def _is_experience(value: Any) -> bool:
    return hasattr(type(value), "current_experience")


def _name_of(experience: Any) -> str:
    """An online stream cuts an experience into parts, which are still one task."""
    experience = experience.logging()
    whole = getattr(experience, "origin_experience", None)
    return f"experience_{(experience if whole is None else whole.logging()).current_experience}"
