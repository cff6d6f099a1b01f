"""A run as its files describe it: the record, where it stands, and its metrics."""

import uuid
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import numpy as np

from stabgap_pl.core.eval_sets import Sampling
from stabgap_pl.core.options import Options
from stabgap_pl.core.probes.prober import Prober
from stabgap_pl.core.record import Record
from stabgap_pl.metrics.curves import MissingRowError
from stabgap_pl.metrics.summary import Summarizer
from stabgap_pl.seeding import given_seed
from stabgap_pl.storage.files import ESTIMATE, RAW, SHARE
from stabgap_pl.storage.runs import describe_measure, describe_run
from stabgap_pl.storage.schemas import Averaging, Environment, MonitorState, Status

_FIXED_OPTIONS = ("adaptive", "record_raw", "ignore_index", "pretrained_tasks")


class Run:
    """
    Attributes:
        is_closed: Whether training came to a regular end, and has not been taken up again.
        is_interrupted: Whether an exception cut the open task short, and it has not gone on since.
    """

    def __init__(
        self,
        record: Record,
        options: Options,
        sampling: Sampling,
        averaging: Averaging | None,
        environment: Environment,
        prober: Prober,
    ) -> None:
        self.prober = prober
        self.record, self.sampling, self.averaging, self.environment = record, sampling, averaging, environment
        self._options = options
        self.set_sizes: list[int] = []
        self.run_id = uuid.uuid4().hex
        self.setting, self.run_seed = options.setting, given_seed() if options.run_seed is None else options.run_seed
        self.has_diverged = self.is_closed = self.is_interrupted = False
        self._summarizers: dict[str, Summarizer] = {}

    @property
    def expected_tasks(self) -> int:
        return self._options.num_tasks or len(self.record.task_names)

    @property
    def status(self) -> Status:
        return "diverged" if self.has_diverged else "running" if self._what_is_missing() else "finished"

    def conditions(self) -> dict[str, Any]:
        """What must stay the same along a curve, or a change of it would look like a change of the model."""
        main, *others = (measure for channel, measure in self.record.measures.items() if channel != RAW)
        return {
            **asdict(self.sampling),
            **asdict(main),
            **{name: getattr(self._options, name) for name in _FIXED_OPTIONS},
            "task_incremental": bool(self._options.task_incremental),
            "other_metrics": [asdict(measure) for measure in others],
            "averaging": self.averaging,
            "probes": self.prober.descriptions,
        }

    def measure_with(self, window: int | None, smoothing: float) -> None:
        if not any((one.window, one.smoothing) == (window, smoothing) for one in self._summarizers.values()):
            channels = (channel for channel in self.record.measures if channel != RAW)
            self._summarizers = {channel: Summarizer(window, smoothing) for channel in channels}

    def restore(self, state: MonitorState) -> None:
        """Become a saved run. Its setting and seed stay, unless others were given."""
        saved, given = state["conditions"], self._options
        self.record.load_state_dict(state["record"])
        self.run_id, self.environment, self.set_sizes = state["run_id"], state["environment"], list(state["set_sizes"])
        self.has_diverged, self.is_closed = state["diverged"], state["closed"]
        self.setting = saved.get("setting") if given.setting is None else given.setting
        self.run_seed = saved.get("run_seed", self.run_seed) if given.run_seed is None else given.run_seed
        self._summarizers = {name: Summarizer(one.window, one.smoothing) for name, one in self._summarizers.items()}

    def summary(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        status, stretches = self.status, len(self.record.task_ends)
        results = {channel: self.results(channel, stretches, status == "finished") for channel in self._summarizers}
        main = results.pop("")
        missing = main.pop("unfinished_because", None) or self._what_is_missing()
        status = "running" if status == "finished" and missing else status
        return {
            **describe_run(self.record.curves(), self.run_id, status),
            "unfinished_because": missing if status == "running" else None,
            "setting": self.setting,
            "run_seed": self.run_seed,
            "sampling": asdict(self.sampling),
            "averaging": self.averaging,
            **self._cost_and_error(),
            "environment": self.environment,
            **main,
            "other_metrics": {
                name: {**describe_measure(self.record.curves(name)), **own} for name, own in results.items()
            },
        }

    def results(self, channel: str, stretches: int, finished: bool) -> dict[str, Any]:
        """A channel's metrics over the first `stretches`, or over as many of them as have the scores they need."""
        curves, summarizer, reason = self.record.curves(channel), self._summarizers[channel], dict[str, str]()
        while True:
            try:
                known = replace(curves, task_ends=curves.task_ends[:stretches])
                return summarizer.summarize(known, finished and not reason) | reason
            except MissingRowError as error:
                reason = {"unfinished_because": f"The {curves.measure.name} is undefined for its predictions: {error}"}
                stretches -= 1

    def _cost_and_error(self) -> dict[str, Any]:
        record = self.record
        if not record.is_adaptive:
            return {"forward_share": 1.0, "adaptive": None}
        shares = record.channel(SHARE)
        samples = np.minimum(self.set_sizes[: shares.shape[1]], self.sampling.num_samples or np.inf)
        made, of_exact = np.nansum(shares * samples), (~np.isnan(shares) * samples).sum()
        errors = np.abs(record.channel(ESTIMATE) - record.channel(""))
        known = errors[errors >= 0].tolist()
        # Where an estimate called for its own check, it was made with more caution, and would flatter the mean.
        planned = errors[(errors >= 0) & (shares == 1)].tolist() or known
        found = {
            "checks": len(known),
            "mean_error": fmean(planned) if known else None,
            "max_error": max(known, default=None),
        }
        return {"forward_share": float(made / of_exact) if of_exact else 1.0, "adaptive": found}

    def _what_is_missing(self) -> str | None:
        record, planned = self.record, self._options.num_tasks
        if record.task_is_open or not self.is_closed:
            return "Training has not come to its end."
        if planned is not None:
            ended = len(record.task_ends)
            return f"Only {ended} of num_tasks={planned} tasks were trained." if ended < planned else None
        untrained = [name for task, name in enumerate(record.task_names, 1) if task not in record.task_order]
        if untrained:
            trained = len(record.task_names) - len(untrained)
            return f"Only {trained} of {len(record.task_names)} tasks were trained; the next would be {untrained[0]!r}."
        return None
