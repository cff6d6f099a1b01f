"""Bringing a sweep's folder up to date with its settings."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from tqdm import tqdm

from stabgap_pl.errors import InputError
from stabgap_pl.report.groups import Group, Run, sweep_group, sweep_run
from stabgap_pl.report.labels import describe_values
from stabgap_pl.storage.schemas import Manifest, Stage
from stabgap_pl.storage.sweeps import ResultsWriter, SweepFolder
from stabgap_pl.sweep import jobs
from stabgap_pl.sweep.executors import Workers
from stabgap_pl.sweep.settings import Job, Setting

Item = TypeVar("Item")

_SETTINGS_CHECKED_AT_ONCE = 200


@dataclass(frozen=True)
class Engine:
    name: Literal["single", "stacked"] = "single"
    stack_size: int = 32


class Runner:
    """Checks settings, trains the runs that the folder lacks, and records them. Only this process writes."""

    def __init__(
        self, folder: SweepFolder, workers: Workers, engine: Engine, rank_by: str, progress: "tqdm[Any]"
    ) -> None:
        self.workers = workers
        self.groups: list[Group] = []
        self._folder, self._engine, self._progress = folder, engine, progress
        earlier = folder.read_manifest() or Manifest(rank_by=rank_by, settings=[])
        self._checked: dict[str, list[int]] = earlier.get("checked", {})
        #: The points that each search has tried, kept so that it resumes.
        self.trials: dict[str, list[dict[str, Any]]] = earlier.get("trials", {})
        self._manifest: Manifest = {
            "rank_by": rank_by,
            "settings": [],
            "trials": self.trials,
            "checked": self._checked,
        }
        self._environment: dict[str, Any] = {}
        self._fingerprints: dict[str, str] = {}
        self._known: dict[str, Group] = {}

    def identities(self, settings: Sequence[Setting]) -> list[str]:
        """What names a setting's runs: its config, the code and data it names, and the workers' environment."""
        unknown = sorted(
            {name for setting in settings for name in setting.outside_inputs()} - self._fingerprints.keys()
        )
        if unknown or not self._environment:
            # Asking them all starts them all, so that they import torch side by side.
            answers = [
                done.result() for _, done in self.workers.completed(jobs.describe, [unknown] * self.workers.size)
            ]
            environment, fingerprints = min(answers, key=str)  # the same choice each time on a mixed cluster
            self._environment = self._environment or environment | {"engine": self._engine.name}
            self._fingerprints |= fingerprints
        return [setting.identity(self._environment, self._fingerprints) for setting in settings]

    def check(self, settings: Sequence[Setting]) -> list[str | None]:
        """For each setting, why it cannot run."""
        identities = self.identities(settings)
        unchecked = {id(s): name for s, name in zip(settings, identities, strict=True) if name not in self._checked}
        groups = _grouped_by_shared_part(
            (s for s in settings if id(s) in unchecked), lambda s: s, _SETTINGS_CHECKED_AT_ONCE
        )
        if len(unchecked) > _SETTINGS_CHECKED_AT_ONCE:
            print(f"Checking {len(unchecked):,} settings ...", file=sys.stderr)
        errors, messages = {}, set()
        for alike, future in self.workers.completed(jobs.check, groups):
            for setting, result in zip(alike, future.result(), strict=True):
                messages |= set(result.warnings)
                errors[id(setting)] = result.error
                if result.error is None:
                    self._checked[unchecked[id(setting)]] = [result.steps, result.tasks]
        for message in sorted(messages):
            warnings.warn(message, stacklevel=1)
        return [errors.get(id(setting)) for setting in settings]

    def require_valid(self, settings: Sequence[Setting]) -> None:
        invalid = [(setting, error) for setting, error in zip(settings, self.check(settings), strict=True) if error]
        if invalid:
            setting, error = invalid[0]
            more = f" ({len(invalid) - 1} more settings are invalid.)" if invalid[1:] else ""
            raise InputError(f"With {describe_values(setting.values) or 'the base config'}: {error}{more}")

    def missing(self, settings: Sequence[Setting], seeds: Sequence[int]) -> list[Job]:
        by_identity = dict(zip(self.identities(settings), settings, strict=True))
        wanted = (Job(setting, seed, _run_name(name, seed)) for name, setting in by_identity.items() for seed in seeds)
        return [job for job in wanted if not self._folder.run_folder(job.name).is_dir()]

    def sizes(self, settings: Sequence[Setting]) -> list[list[int]]:
        """The steps and tasks of settings that passed the check."""
        return [self._checked[identity] for identity in self.identities(settings)]

    def run(self, settings: Sequence[Setting], seeds: Sequence[int], stage: Stage) -> list[Group]:
        """Each setting's group, once all its runs have ended."""
        identities, listed = self.identities(settings), len(self.groups)
        for identity, setting in zip(identities, settings, strict=True):
            if f"{stage} {identity}" not in self._known:  # joined grids may overlap
                runs = {_run_name(identity, seed): seed for seed in seeds}
                self._manifest["settings"].append({"values": setting.values, "stage": stage, "runs": runs})
                self.groups.append(sweep_group(self._folder, self._manifest["settings"][-1], "base config"))
                self._known[f"{stage} {identity}"] = self.groups[-1]
        self._folder.write_manifest(self._manifest | {"environment": self._environment})
        owners = {run.folder.name: (group, run) for group in self.groups[listed:] for run in group.runs}
        missing = [job for job in self.missing(settings, seeds) if job.name in owners]
        self._progress.total = (self._progress.total or 0) - (len(settings) * len(seeds) - len(missing))
        self._train(missing, owners)
        return [self._known[f"{stage} {identity}"] for identity in identities]

    def _train(self, missing: list[Job], owners: dict[str, tuple[Group, Run]]) -> None:
        results = self._write_results()
        if missing:
            self._progress.refresh()
        if self._engine.name == "stacked":
            size = min(self._engine.stack_size, -(-len(missing) // self.workers.size))
            function, batches = jobs.run_stacked, _grouped_by_shared_part(missing, lambda job: job.setting, size)
        else:
            function, batches = jobs.run_singly, [[job] for job in missing]
        for batch, future in self.workers.completed(function, batches):
            error = future.exception()
            outcomes = [jobs.Outcome(error=repr(error))] * len(batch) if error else future.result()
            for job, outcome in zip(batch, outcomes, strict=True):
                if outcome.error is None:
                    self._folder.save_run(job.name, outcome.files)
                else:
                    self._folder.save_error(job.name, outcome.error)
                group, run = owners[job.name]
                run.metrics = sweep_run(self._folder, job.name, job.seed).metrics
                if run.status == "finished":
                    results.append(_result_row(group, run))
                self._progress.update()
        if missing:
            self._write_results()  # in the order of the grid, not of finishing

    def _write_results(self) -> ResultsWriter:
        keys = list(dict.fromkeys(key for group in self.groups for key in group.values))
        rows = (_result_row(group, run) for group in self.groups for run in group.finished)
        return ResultsWriter(self._folder, keys, rows)


def _run_name(identity: str, seed: int) -> str:
    return f"{identity}-seed{seed}"


def _result_row(group: Group, run: Run) -> dict[str, Any]:
    return run.metrics | group.values | {"seed": run.seed, "stage": group.stage, "run": f"runs/{run.folder.name}"}


def _grouped_by_shared_part(
    items: Iterable[Item], setting_of: Callable[[Item], Setting], size: int
) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[setting_of(item).shared_part].append(item)
    return [alike[start : start + size] for alike in groups.values() for start in range(0, len(alike), size)]
