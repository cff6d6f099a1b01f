"""Bringing a sweep's folder up to date with its settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tqdm import tqdm

from stabgap_pl.errors import InputError
from stabgap_pl.report.groups import Group, Run, sweep_run
from stabgap_pl.storage.identity import CONTENT_OF, differing_keys, digest, identity_of, with_setting
from stabgap_pl.storage.runs import with_results
from stabgap_pl.storage.schemas import Identity, Manifest, Stage, SweepSetting, ValidSetting
from stabgap_pl.storage.sweeps import ResultsWriter, SweepFolder, column_of_key
from stabgap_pl.sweep import jobs
from stabgap_pl.sweep.checking import Checker, grouped_by_shared_part
from stabgap_pl.sweep.effects import without_unused_keys
from stabgap_pl.sweep.executors import Workers
from stabgap_pl.sweep.settings import Job, Setting


@dataclass(frozen=True)
class Engine:
    name: Literal["single", "stacked"] = "single"
    stack_size: int = 32


@dataclass(frozen=True)
class Missing:
    """A run that the folder lacks, and where it belongs."""

    job: Job
    valid: ValidSetting
    group: Group
    position: int


class Runner:
    """Lists settings, trains the runs that the folder lacks, and records them. Only this process writes.

    Attributes:
        earlier: The settings that the folder listed before.
        trials: The points that each search has tried, kept so that it resumes.
    """

    def __init__(
        self, folder: SweepFolder, workers: Workers, engine: Engine, rank_by: str, progress: tqdm[Any]
    ) -> None:
        self.workers, self.folder, self._engine, self._rank_by = workers, folder, engine, rank_by
        self._progress, self._stored = progress, folder.run_names()
        manifest = folder.read_manifest() or Manifest(rank_by=rank_by, settings=[])
        self.earlier, self.trials = manifest["settings"], manifest.get("trials", {})
        self.checker = Checker(workers, manifest.get("checked", {}))
        self._groups: dict[tuple[Stage, str], Group] = {}
        self._errors: dict[str, str] = {}

    @property
    def groups(self) -> list[Group]:
        return [*self._groups.values()]

    def enlist(
        self, settings: Sequence[Setting], seeds: Sequence[int], stage: Stage
    ) -> tuple[list[Group], list[Missing]]:
        """Each setting's group, and the runs that are yet to be made. Nothing is written."""
        settings, groups, missing = without_unused_keys(settings, self.checker), [], list[Missing]()
        for setting, answer in zip(settings, self.checker.check(settings), strict=True):
            valid = answer.valid
            names = (
                [self._name(one) for one in self.checker.identities(valid)] if valid else [self.checker.key(setting)]
            )
            group = self._groups.setdefault((stage, min(names)), Group("base config", setting.values, stage, []))
            listed = {run.seed for run in group.runs}  # joined grids may overlap
            for seed in (seed for seed in seeds if seed not in listed):
                name = self._stored_run(names, seed) or _run_name(names[0], seed)
                group.runs.append(self._read(name, seed))
                if valid is None:
                    self._errors[name] = str(answer.error)
                    group.runs[-1].status = "failed"
                elif group.runs[-1].status not in ("finished", "diverged"):
                    self._stored.discard(name)
                    job = Job(setting, seed, name, valid["identity"]["setting"])
                    missing.append(Missing(job, valid, group, len(group.runs) - 1))
            groups.append(group)
        return groups, missing

    def run(self, settings: Sequence[Setting], seeds: Sequence[int], stage: Stage) -> list[Group]:
        """Each setting's group, once all its runs have ended."""
        groups, missing = self.enlist(settings, seeds, stage)
        self._progress.total = (self._progress.total or 0) - (len(settings) * len(seeds) - len(missing))
        while self._errors:
            self.folder.save_error(*self._errors.popitem())
        results = self._write()
        if missing:
            self._progress.refresh()
            self._train({one.job.name: one for one in missing}, results)
            self._write()  # in the order of the grid, not of finishing
        return groups

    def _train(self, missing: dict[str, Missing], results: ResultsWriter) -> None:
        wanted = [one.job for one in missing.values()]
        if self._engine.name == "stacked":
            size = min(self._engine.stack_size, -(-len(wanted) // self.workers.size))
            function, batches = jobs.run_stacked, grouped_by_shared_part(wanted, lambda job: job.setting, size)
        else:
            function, batches = jobs.run_singly, [[job] for job in wanted]
        for batch, future in self.workers.completed(function, batches):
            error = future.exception()
            outcomes = [jobs.Outcome(error=repr(error))] * len(batch) if error else future.result()
            for job, outcome in zip(batch, outcomes, strict=True):
                self._record(missing[job.name], outcome, results)
                self._progress.update()

    def _record(self, missing: Missing, outcome: jobs.Outcome, results: ResultsWriter) -> None:
        job, name = missing.job, missing.job.name
        if outcome.found_contents is not None:
            changed = [*differing_keys(missing.valid["contents"], outcome.found_contents), "A file of its config"][0]
            raise InputError(
                f"{changed.removeprefix(CONTENT_OF)} was edited while the sweep ran, or differs between workers. The "
                "finished runs are kept. Run the sweep again: it continues if that is undone, and else starts anew."
            )
        if outcome.identity is None:
            self.folder.save_error(name, str(outcome.error))
        elif (name := _run_name(self._name(outcome.identity), job.seed)) not in self._stored:
            self.folder.save_run(name, outcome.files)
            self._stored.add(name)
        missing.group.runs[missing.position] = run = self._read(name, job.seed)
        if name != job.name:  # another kind of machine took it
            self._write_manifest()
        if run.status == "finished":
            results.append(_result_row(missing.group, run))

    def _name(self, identity: Identity, engine: str | None = None) -> str:
        return digest([identity, engine or self._engine.name])

    def _stored_run(self, names: list[str], seed: int) -> str | None:
        for name in names:
            if (run := _run_name(name, seed)) in self._stored:
                return run
        others = (_run_name(other, seed) for name in names for other in self._other_names.get(name, ()))
        return next((run for run in others if run in self._stored), None)

    @cached_property
    def _other_names(self) -> dict[str, list[str]]:
        """Earlier releases named runs by another rule, so these are found by what their files say that they are."""
        examples, names = {run.partition("-")[0]: run for run in sorted(self._stored)}, dict[str, list[str]]()
        for name, example in examples.items():
            run = Run.read(self.folder.run_folder(example))
            if run and run.metrics and not run.metrics.get("setting"):
                metrics = with_setting(run.folder, run.metrics)
                if metrics.get("setting"):
                    names.setdefault(self._name(identity_of(metrics), metrics["engine"]), []).append(name)
        return names

    def _read(self, name: str, seed: int) -> Run:
        run = sweep_run(self.folder, name, seed)
        if run.status == "finished":
            run.metrics = with_results(run.folder, run.metrics)
        return run

    def _write_manifest(self) -> None:
        settings: list[SweepSetting] = [
            {"values": one.values, "stage": one.stage, "runs": {run.folder.name: run.seed or 0 for run in one.runs}}
            for one in self.groups
        ]
        stored = self.checker.stored
        self.folder.write_manifest(
            Manifest(rank_by=self._rank_by, settings=settings, trials=self.trials, checked=stored)
        )

    def _write(self) -> ResultsWriter:
        self._write_manifest()
        keys = list(dict.fromkeys(key for group in self.groups for key in group.values))
        rows = (_result_row(group, run) for group in self.groups for run in group.finished)
        return ResultsWriter(self.folder, keys, rows)


def _run_name(name: str, seed: int) -> str:
    return f"{name}-seed{seed}"


def _result_row(group: Group, run: Run) -> dict[str, Any]:
    own = {"seed": run.seed, "stage": group.stage, "max_spacing": run.max_spacing, "run": f"runs/{run.folder.name}"}
    return run.metrics | {column_of_key(key): value for key, value in group.values.items()} | own
