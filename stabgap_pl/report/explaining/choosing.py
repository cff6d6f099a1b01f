"""Which runs and which gap a page is about, and whether their repeats can stand for them."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from stabgap_pl.errors import InputError
from stabgap_pl.report.collect import collect
from stabgap_pl.report.explaining.subject import GapKey, gaps_of, shared_gaps, switch_numbers
from stabgap_pl.report.grouping import GroupBy
from stabgap_pl.report.groups import Run, full_names, left_out
from stabgap_pl.report.labels import find_by_label, listed
from stabgap_pl.storage.configs import read_run_config
from stabgap_pl.storage.identity import CONTENT_OF, contents_of, differing_keys
from stabgap_pl.storage.probes import read_probes


def runs_of_one_setting(paths: Sequence[Path], group_by: GroupBy, label: str | None) -> tuple[list[Run], list[str]]:
    """The finished ones, or else the first that has curves. Also notes on the others."""
    found = collect(paths, group_by)
    names = full_names([group for group in found.groups if any(run.metrics for run in group.runs)])
    if not names:
        raise InputError(f"There is no run to explain. {found.runs[0].folder}: {found.runs[0].reason}")
    if label is None and len(names) > 1:
        raise InputError(
            f"There are {len(names)} settings: {listed(names.values())}. Choose one with --setting, or name one run. "
            "If they are seeds without a setting, pass --group-by parent."
        )
    group = next(iter(names)) if label is None else find_by_label("--setting", label, names)
    runs = group.finished or [next(run for run in group.runs if run.metrics)]
    others = left_out(run for run in (*group.runs, *(found.strays if label is None else ())) if run not in runs)
    return runs, [] if others == "none" else [f"Runs that are left out: {others}."]


def highest_gap(runs: list[Run], task: int | None, switch: int | None) -> GapKey:
    """Among those of that task and switch."""
    gaps = [gaps_of(run.curves()) for run in runs]
    if not (shared := shared_gaps(gaps)):
        raise InputError("There is no gap to explain: no switch is followed by an earlier task's scores in every run.")
    numbers = switch_numbers(shared)
    fitting = [key for key in shared if task in (None, key.task) and switch in (None, numbers[key.stretch])]
    if not fitting:
        options = listed(f"--task {key.task} --switch {numbers[key.stretch]}" for key in shared)
        raise InputError(f"There is no such gap. There are {options}.")
    return max(fitting, key=lambda key: fmean(own[key]["height"] for own in gaps))


def configs_to_repeat(runs: list[Run]) -> list[dict[str, Any]]:
    """Each run's, or none if they have probes."""
    probes = [listing and listing["probes"] for listing in (read_probes(run.folder) for run in runs)]
    if other := next((run for run, own in zip(runs, probes, strict=True) if own != probes[0]), None):
        raise InputError(f"{runs[0].folder} and {other.folder} have different probes. Name runs that have the same.")
    configs = [] if probes[0] else [read_run_config(run.folder) for run in runs]
    if not all(configs):
        raise InputError(
            f"{runs[configs.index({})].folder} has no probes, and no config of `stabgap fit` to repeat it from. "
            'Train it again with probes="all" in GapMonitor or the callback.'
        )
    return configs


def in_place_of(runs: list[Run], folders: list[Path]) -> tuple[list[Run], str]:
    """The repeats in these folders, and what is known of them."""
    repeats = [*filter(None, map(Run.read, folders))]
    if differences := [*filter(None, map(_difference, runs, repeats, strict=True))]:
        count = f" in {len(differences)} of {len(runs)} runs" if runs[1:] else ""
        found = f"The curves did not repeat{count}, so this page is about the repeat and not about the stored run."
        return repeats, f"{found} {differences[0]}"
    found = f"The probes are from a repeat of {'each' if runs[1:] else 'the'} run, with the same curves"
    stored, again = (one[0].curves().steps[-1] for one in (runs, repeats))
    if again != stored:
        found += f" as far as both go. The run stopped at step {stored}, but this page has the repeat's {again} steps"
    return repeats, f"{found}."


def _difference(run: Run, repeat: Run) -> str | None:
    """A run that was cut short is compared as far as it went."""
    stored, again = run.curves(), repeat.curves()
    steps, rows, other_rows = np.intersect1d(stored.steps, again.steps, return_indices=True)
    if stored.scores.shape[1] != again.scores.shape[1] or (
        run.status != "unfinished" and stored.steps[-1] != again.steps[-1]
    ):
        found = f"{run.folder.name} has {stored.steps[-1]} steps and its repeat {again.steps[-1]}, or other tasks."
    elif (apart := np.nan_to_num(np.abs(stored.scores[rows] - again.scores[other_rows])).max(1)).any():
        first, most = steps[apart > 0][0], apart.max()
        found = f"{run.folder.name} and its repeat part at step {first}, and differ by up to {most:.3g}."
    else:
        return None
    changed = [key.removeprefix(CONTENT_OF) for key in differing_keys(*(_origin(one) for one in (run, repeat)))]
    return found + (f" These have changed since: {', '.join(changed)}." if changed else "")


def _origin(run: Run) -> dict[str, Any]:
    return contents_of(run.metrics.get("setting") or {}) | (run.metrics.get("environment") or {})
