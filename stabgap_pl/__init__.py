"""See and measure the stability gap of continual learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stabgap_pl.callbacks.evaluation import PerIterationEvalCallback as PerIterationEvalCallback
    from stabgap_pl.callbacks.gap_metrics import GapMetricsCallback as GapMetricsCallback
    from stabgap_pl.callbacks.scheduler_reset import SchedulerResetCallback as SchedulerResetCallback
    from stabgap_pl.callbacks.weight_average import WeightAverageCallback as WeightAverageCallback
    from stabgap_pl.data.datamodule import TaskStreamDataModule as TaskStreamDataModule
    from stabgap_pl.module import Classifier as Classifier
    from stabgap_pl.networks import MLP as MLP
    from stabgap_pl.networks import SmallCNN as SmallCNN
    from stabgap_pl.schedulers import ChainedSchedule as ChainedSchedule
    from stabgap_pl.schedulers import IncreaseLROnPlateau as IncreaseLROnPlateau
    from stabgap_pl.schedulers import SequentialSchedule as SequentialSchedule

# Imported on first use, so that commands which only read results never load torch.
_HOMES = {
    "ChainedSchedule": "schedulers",
    "Classifier": "module",
    "GapMetricsCallback": "callbacks.gap_metrics",
    "IncreaseLROnPlateau": "schedulers",
    "MLP": "networks",
    "PerIterationEvalCallback": "callbacks.evaluation",
    "SchedulerResetCallback": "callbacks.scheduler_reset",
    "SequentialSchedule": "schedulers",
    "SmallCNN": "networks",
    "TaskStreamDataModule": "data.datamodule",
    "WeightAverageCallback": "callbacks.weight_average",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"stabgap_pl has no {name!r}; it has {', '.join(_HOMES)}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
