"""The arguments that `GapMonitor`, the Lightning callback and the adapters share."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stabgap_pl.core.assignment import assigned_options
from stabgap_pl.core.observers import Accuracy, AccuracyOfLogits, Observer, make_observer
from stabgap_pl.core.probes.base import Probe
from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_EVAL_SAMPLES, MAX_TASKS, check_count
from stabgap_pl.storage.files import RAW
from stabgap_pl.storage.schemas import Setting

PredictFn = Callable[[Any, Any, int], tuple[Any, Any]]


@dataclass(kw_only=True)
class Options:
    """What to measure, and where to write it.

    Args:
        num_samples: Size of the random subset of each set that is scored; null for all of it.
        resample: Draw a new subset at every step, as the thesis did. The noise deepens gaps a little.
        every_n_steps: Evaluate this often, and always where a task ends. Above 1, heights are lower bounds.
        dense_steps: Evaluate each of this many steps after a switch, whatever every_n_steps is.
        seen_only: Evaluate a task only from the step at which it arrives.
        seed: Decides which samples are drawn. Default: the global seed, else 0.
        batch_size: Samples in a forward pass. Default: a DataLoader's own, or 250 for a Dataset.
        adaptive: Estimate accuracies from the samples whose answer is in doubt. Minima and ends are scored in full.
        probes: Measurements for `stabgap explain`: "all", or any of "classes", "gradients", "head", "path",
            "sharpness" and objects of a `Probe` class.
        record_raw: With weight averaging, also score the weights being trained, as raw_task_1, ...
        predict_fn: `predict_fn(model, batch, task_index)` returns `(predictions, targets)`. The index counts from 0.
        metric: "accuracy" (the default), "loss", or a torchmetrics metric that gives one number. Or a mapping of
            names to those, all fed by one forward pass, of which the first is the main one.
        name: A single metric's name, which is the prefix of its logged tags.
        higher_is_better: Which way the main metric is better, or a mapping by name. Default: what the metric says.
        percent: Whether to multiply the main metric by 100, or a mapping by name. Default: true for shares.
        task_incremental: Let only a task's own classes compete in its score. A list of each set's classes, or true for
            the datamodule's `task_classes`.
        ignore_index: Targets with this value do not count.
        pretrained_tasks: This many of the first sets were learned before step 0, which is their first reference.
        num_tasks: How many tasks there will be, pretrained ones and returns included. The run is finished only
            then, and one more is refused.
        setting: A flat mapping that says what this run is, for metrics.json.
        run_seed: The run's seed, for metrics.json. Default: the global seed, else none.
        dirpath: Folder for curves.csv and metrics.json.
        allow_new_module: Go on with a model that shares no parameter with the last one, such as a copy.
    """

    num_samples: int | None = 2000
    resample: bool = False
    every_n_steps: int = 1
    dense_steps: int = 0
    seen_only: bool = False
    seed: int | None = None
    batch_size: int | None = None
    adaptive: bool = False
    probes: Sequence[Probe | str] | Probe | str | None = None
    record_raw: bool = False
    predict_fn: PredictFn | None = None
    metric: Any = None
    name: str | None = None
    higher_is_better: bool | Mapping[str, bool] | None = None
    percent: bool | Mapping[str, bool] | None = None
    task_incremental: bool | Sequence[Sequence[int]] = False
    ignore_index: int = -100
    pretrained_tasks: int = 0
    num_tasks: int | None = None
    setting: Mapping[str, Any] | None = None
    run_seed: int | None = None
    dirpath: str | os.PathLike[str] | None = None
    allow_new_module: bool = False

    def __post_init__(self) -> None:
        vars(self).update({name: value for name, value in assigned_options().items() if getattr(self, name) is None})
        self._take_count("every_n_steps")
        self._take_count("dense_steps", least=0)
        self._take_count("pretrained_tasks", least=0, most=MAX_TASKS)
        self._take_count("ignore_index", least=-(2**63))
        for name, least, most in (
            ("num_samples", 1, MAX_EVAL_SAMPLES),
            ("batch_size", 1, MAX_EVAL_SAMPLES),
            ("num_tasks", self.pretrained_tasks + 1, None),
            ("seed", 0, None),
            ("run_seed", 0, None),
        ):
            if getattr(self, name) is not None:
                self._take_count(name, least, most)
        self.resample, self.record_raw, self.adaptive = map(bool, (self.resample, self.record_raw, self.adaptive))
        if self.adaptive and self.resample:
            raise InputError("adaptive follows the same samples from step to step, so it cannot go with resample.")
        if not isinstance(self.task_incremental, bool):
            self.task_incremental = [[*map(int, classes)] for classes in self.task_incremental]
        self.setting = None if self.setting is None else _plain_setting(self.setting)
        self.observers()
        self.probes = [*self.probes_by_name().values()] or None

    def probes_by_name(self) -> dict[str, Probe]:
        from stabgap_pl.core.probes.choices import probes_by_name  # late, as the shipped probes need this module

        return probes_by_name(self.probes)

    def observers(self) -> dict[str, Observer]:
        """New observers, by the channel that each fills. The main one's is ""."""
        if isinstance(self.metric, Mapping) and (self.name is not None or not self.metric):
            raise InputError("A mapping of metrics needs at least one, and its keys take the place of name=.")
        named: Mapping[Any, Any] = self.metric if isinstance(self.metric, Mapping) else {self.name: self.metric}
        main = next(iter(named))
        higher_is_better, percent = (
            given if isinstance(given, Mapping) else {main: given} for given in (self.higher_is_better, self.percent)
        )
        if unknown := (higher_is_better.keys() | percent.keys()) - named.keys():
            raise InputError(f"higher_is_better or percent names {unknown.pop()!r}, which is not a key of metric.")
        observers = {}
        for name, metric in named.items():
            is_plain = isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name) and (name == main or name != RAW)
            if not is_plain and (name is not None or named is self.metric):
                raise InputError(
                    f"A metric's name may hold letters, digits, _ and - only, and not be {RAW!r}: {name!r}."
                )
            observer = make_observer(metric, name, higher_is_better.get(name), percent.get(name), self.ignore_index)
            observers["" if name == main else name] = observer
        return {"": _for_adaptive(observers, self.ignore_index)} if self.adaptive else observers

    def _take_count(self, name: str, least: int = 1, most: int | None = None) -> None:
        check_count(name, getattr(self, name), least=least, most=most)
        setattr(self, name, int(getattr(self, name)))  # a NumPy integer would make a checkpoint unloadable


def _for_adaptive(observers: dict[str, Observer], ignore_index: int) -> Observer:
    for observer in observers.values():
        if type(observer) is not Accuracy or len(observers) > 1 or not observer.measure.higher_is_better:
            found = ", ".join(one.measure.name for one in observers.values())
            raise InputError(f'adaptive can estimate only metric="accuracy", alone, but the metric is {found}.')
    return AccuracyOfLogits(observers[""].measure, ignore_index)


def _plain_setting(setting: Mapping[str, Any]) -> Setting:
    """A copy as JSON would give it back, so that equal settings stay equal once stored."""
    if not isinstance(setting, Mapping):
        raise InputError(f"setting must be a mapping such as {{'method': 'er'}}, got a {type(setting).__name__}.")
    plain: Setting = {}
    for key, value in setting.items():
        try:
            plain[key] = json.loads(json.dumps(value, allow_nan=False, default=_plain_value))
            is_flat = isinstance(key, str) and not isinstance(plain[key], dict)
        except TypeError, ValueError:
            is_flat = False
        if not is_flat:
            raise InputError(
                f"setting maps names to finite numbers, text or lists of them, but {key!r} is {value!r:.60}."
            )
    return plain


def _plain_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)
