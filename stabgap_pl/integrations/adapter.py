"""What the adapters share: one `GapMonitor` that lasts over the framework's calls to train."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from stabgap_pl.core.eval_sets import EvalSets
from stabgap_pl.core.host import Host
from stabgap_pl.core.monitor import GapMonitor
from stabgap_pl.core.options import Options
from stabgap_pl.errors import InputError
from stabgap_pl.metrics.curves import Curves

_MONITORS_OWN = ("window", "smoothing", "ema_decay")


class Adapter:
    def __init__(self, eval_sets: EvalSets | None, options: dict[str, Any]) -> None:
        super().__init__()
        Options(**{name: value for name, value in options.items() if name not in _MONITORS_OWN})  # refuses early
        self._eval_sets, self._options = eval_sets, options
        self._monitor: GapMonitor | None = None
        self._may_move = False

    @property
    def monitor(self) -> GapMonitor:
        if self._monitor is None:
            raise InputError("Nothing has been evaluated yet: train with this callback first.")
        return self._monitor

    @property
    def summary(self) -> dict[str, Any]:
        """The content of metrics.json."""
        self.monitor.warn_if_one_task("Each call to train is one task, unless something marks the tasks.")
        return self.monitor.summary

    @property
    def curves(self) -> Curves:
        return self.monitor.curves

    @property
    def directory(self) -> Path | None:
        return None if self._monitor is None else self._monitor.directory

    def reset(self) -> None:
        """Start another task sequence. The files of this one stay."""
        self._monitor, self._may_move = None, True

    def attach(
        self, model: nn.Module, host: Host, saved: Mapping[str, Any] | None = None, is_copy: bool = False
    ) -> None:
        """Training starts, perhaps from a `saved` monitor."""
        monitor = self._monitor
        if monitor is None or saved is not None or not len(monitor.record):
            monitor = GapMonitor(model, self._eval_sets, host=host, **self._options)
            if saved is not None:
                monitor.load_state_dict(saved)
            monitor.output.may_move = self._may_move
        monitor.follow(model, host, is_copy=is_copy)
        self._monitor = monitor

    def note_new_training(self) -> None:
        """Training that came to a regular end has left no task open."""
        if self._monitor is not None:
            self._monitor.run.is_interrupted = self._monitor.record.task_is_open

    def detach(self) -> None:
        """Training has come to a regular end."""
        self.monitor.pause()
        self.monitor.output.close()
