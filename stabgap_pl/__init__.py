"""See and measure the stability gap of continual learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stabgap_pl.core.monitor import GapMonitor as GapMonitor
    from stabgap_pl.core.options import Options as Options
    from stabgap_pl.core.probes.base import Probe as Probe
    from stabgap_pl.core.probes.classes import ClassesProbe as ClassesProbe
    from stabgap_pl.core.probes.gradients import GradientsProbe as GradientsProbe
    from stabgap_pl.core.probes.head import HeadProbe as HeadProbe
    from stabgap_pl.core.probes.moment import Moment as Moment
    from stabgap_pl.core.probes.path import PathProbe as PathProbe
    from stabgap_pl.core.probes.sharpness import SharpnessProbe as SharpnessProbe
    from stabgap_pl.data.batch import Batch as Batch
    from stabgap_pl.data.batch import Task as Task
    from stabgap_pl.data.datamodule import TaskStreamDataModule as TaskStreamDataModule
    from stabgap_pl.integrations.lightning.evaluation import PerIterationEvalCallback as PerIterationEvalCallback
    from stabgap_pl.integrations.lightning.gap_metrics import GapMetricsCallback as GapMetricsCallback
    from stabgap_pl.integrations.lightning.scheduler_reset import SchedulerResetCallback as SchedulerResetCallback
    from stabgap_pl.integrations.lightning.weight_average import WeightAverageCallback as WeightAverageCallback
    from stabgap_pl.methods.base import Method as Method
    from stabgap_pl.recipes.classifier import Classifier as Classifier
    from stabgap_pl.recipes.networks import MLP as MLP
    from stabgap_pl.recipes.networks import SlimResNet18 as SlimResNet18
    from stabgap_pl.recipes.networks import SmallCNN as SmallCNN
    from stabgap_pl.recipes.schedulers import ChainedSchedule as ChainedSchedule
    from stabgap_pl.recipes.schedulers import IncreaseLROnPlateau as IncreaseLROnPlateau
    from stabgap_pl.recipes.schedulers import SequentialSchedule as SequentialSchedule
    from stabgap_pl.report.frames import load as load

# Imported on first use, so that commands which only read results never load torch.
_HOMES = {
    "Batch": "data.batch",
    "ChainedSchedule": "recipes.schedulers",
    "ClassesProbe": "core.probes.classes",
    "Classifier": "recipes.classifier",
    "GapMetricsCallback": "integrations.lightning.gap_metrics",
    "GapMonitor": "core.monitor",
    "GradientsProbe": "core.probes.gradients",
    "HeadProbe": "core.probes.head",
    "IncreaseLROnPlateau": "recipes.schedulers",
    "MLP": "recipes.networks",
    "Method": "methods.base",
    "Moment": "core.probes.moment",
    "Options": "core.options",
    "PathProbe": "core.probes.path",
    "PerIterationEvalCallback": "integrations.lightning.evaluation",
    "Probe": "core.probes.base",
    "SchedulerResetCallback": "integrations.lightning.scheduler_reset",
    "SequentialSchedule": "recipes.schedulers",
    "SharpnessProbe": "core.probes.sharpness",
    "SlimResNet18": "recipes.networks",
    "SmallCNN": "recipes.networks",
    "Task": "data.batch",
    "TaskStreamDataModule": "data.datamodule",
    "WeightAverageCallback": "integrations.lightning.weight_average",
    "load": "report.frames",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"stabgap_pl has no {name!r}; it has {', '.join(_HOMES)}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
