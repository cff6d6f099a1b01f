"""Finding runs and sweeps in folders, and grouping runs by setting."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stabgap_pl.errors import InputError
from stabgap_pl.metrics.registry import DEFAULT_RANKING
from stabgap_pl.report.groups import Group, Run, sweep_group
from stabgap_pl.storage.configs import flatten, read_config, result_settings
from stabgap_pl.storage.files import CONFIG_FILE, CURVES_FILE, METRICS_FILE
from stabgap_pl.storage.runs import read_metrics
from stabgap_pl.storage.sweeps import MANIFEST_FILE, SweepFolder

_SEARCH_DEPTH = 4
_UNSWEPT_SOURCE = "runs"


def collect(paths: list[Path]) -> tuple[list[Group], str]:
    """Every setting found, and the metric that the first sweep ranks by."""
    folders: list[Path] = []
    for path in paths:
        found = list(_result_folders(path.resolve(), _SEARCH_DEPTH)) if path.is_dir() else []
        if not found:
            raise InputError(f"{path} holds no run ({METRICS_FILE} and {CURVES_FILE}) and no sweep ({MANIFEST_FILE}).")
        folders += found
    groups: list[Group] = []
    runs, rankings = [], []
    for folder in dict.fromkeys(folders):
        if manifest := SweepFolder(folder).read_manifest():
            name_is_taken = any(group.source == folder.name for group in groups)
            source = f"{folder.parent.name}/{folder.name}" if name_is_taken else folder.name
            groups += [sweep_group(SweepFolder(folder), entry, source) for entry in manifest["settings"]]
            rankings.append(manifest["rank_by"])
        elif metrics := read_metrics(folder):
            runs.append(Run(folder, None, metrics))
    in_sweeps = {run.folder for group in groups for run in group.runs}
    return groups + _by_config([run for run in runs if run.folder not in in_sweeps]), [*rankings, DEFAULT_RANKING][0]


def config_of(run: Run) -> dict[str, Any]:
    """The run's config with dotted keys; empty if the callbacks ran in the user's own program."""
    path = run.folder / CONFIG_FILE
    config = flatten(read_config(path)) if path.is_file() else {}
    return config if "eval.num_samples" in config and "data.steps_per_task" in config else {}


def _result_folders(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / MANIFEST_FILE).is_file():
        yield folder
        return
    if (folder / METRICS_FILE).is_file() and (folder / CURVES_FILE).is_file():
        yield folder
    for child in sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name)) if depth else ():
        if child.is_dir() and not child.name.startswith("."):
            yield from _result_folders(child, depth - 1)


def _by_config(runs: list[Run]) -> list[Group]:
    """A resumed run counts once, and so does a seed that was run twice."""
    runs = sorted(runs, key=lambda run: (run.status != "running", len(run.metrics["task_ends"])))
    groups = []
    by_config: defaultdict[str, dict[int | None, Run]] = defaultdict(dict)
    for run in _without_earlier_parts(runs):
        config = result_settings(config_of(run))
        if not config:
            groups.append(Group(_UNSWEPT_SOURCE, {"run": f"{run.folder.parent.name}/{run.folder.name}"}, "runs", [run]))
            continue
        run.seed = config.pop("seed_everything")
        seeds = by_config[json.dumps(config, sort_keys=True)]
        if run.seed not in seeds or seeds[run.seed].status == "running":
            seeds[run.seed] = run
    configs = [json.loads(text) for text in by_config]
    for config, seeds in zip(configs, by_config.values(), strict=True):
        groups.append(Group(_UNSWEPT_SOURCE, _distinguishing_values(config, configs), "runs", list(seeds.values())))
    return groups


def _without_earlier_parts(runs: list[Run]) -> list[Run]:
    """Of runs sorted by progress. Those that branch from one checkpoint share its id, but differ in how they go on."""

    def is_part_of(run: Run, later: Run) -> bool:
        own, other = (one.metrics.get("final_accuracy", []) for one in (run, later))
        is_over = run.status != "running" and run.metrics["task_ends"] != later.metrics["task_ends"]
        return run.metrics.get("setting") == later.metrics.get("setting") and own == other[: len(own)] and not is_over

    kept: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        same_id = kept[run.metrics["run_id"]]
        same_id[:] = [*(earlier for earlier in same_id if not is_part_of(earlier, run)), run]
    return [run for same_id in kept.values() for run in same_id]


def _distinguishing_values(config: dict[str, Any], configs: list[dict[str, Any]]) -> dict[str, Any]:
    """The values in which it differs from another config. A class's arguments count only within that class."""

    def differs(key: str, other: dict[str, Any]) -> bool:
        owner, is_argument, _ = key.partition(".init_args.")
        comparable = not is_argument or other.get(f"{owner}.class_path") == config.get(f"{owner}.class_path")
        return comparable and other.get(key) != config[key]

    differing = (key for key in config if any(differs(key, other) for other in configs))
    return {key: config[key] for key in differing if (key, config[key]) != ("model.lr_scheduler", None)}
